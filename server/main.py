"""A server process, from taking its locks to its last checkpoint."""

import asyncio
import contextlib
import ctypes
import dataclasses
import gc
import logging
import mmap
import os
import resource
import shutil
import signal
import time
from typing import Any

import uvloop

from hogwild.engine import layout as at
from hogwild.protocol import run_record
from hogwild.protocol.errors import HogwildError, InUseError
from hogwild.protocol.folders import saved_shards
from hogwild.protocol.keys import Keys
from hogwild.protocol.payload import keep_freed_frames
from hogwild.protocol.shortage import memory_limit
from hogwild.server.background import started_pool, stopped_within
from hogwild.server.lifecycle import Run, lock_folder
from hogwild.server.monitoring.tensorboard import EventFiles
from hogwild.server.net import access, endpoint
from hogwild.server.net.inbox import Inbox
from hogwild.server.periodic_saves import save_periodically
from hogwild.server.service import Service
from hogwild.server.settings import Settings
from hogwild.server.storage.arena import check_arena_is_free

log = logging.getLogger("hogwild")

_TICK_SECONDS = 0.5
_M_ARENA_MAX, _OTHER_THREADS, _STACK_BYTES = -8, 12, 8 << 20
# After a run ends, its server stays until requests have stopped for a few seconds, but a minute at most.
_QUIET_SECONDS, _MOST_EXTRA_SECONDS = 4, 60


def serve(settings: Settings, keys: Keys | None) -> None:
    settings = dataclasses.replace(settings, dir=settings.dir.resolve())
    if shards := saved_shards(settings.dir):
        raise HogwildError(
            f"{settings.dir} holds a run on {shards[-1] + 1} shard(s), so one server would start it from nothing. Run"
            " it as before, as with --shards or HOGWILD_SHARDS, or copy it with `hogwild reshard`"
        )
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if memory_limit():
        _check_address_space(settings.threads)
    while address := uvloop.run(_serve(settings, keys)):
        settings = dataclasses.replace(settings, bind=address)
        gc.unfreeze()
        gc.collect()  # or the old models would stay mapped
    if settings.scratch:
        shutil.rmtree(settings.scratch, ignore_errors=True)


def _check_address_space(threads: int) -> None:
    """Libraries abort without a word if they run short of it while they start their threads."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # or malloc would take 64 MiB of it for each thread
    mmap.mmap(-1, (threads + _OTHER_THREADS) * _STACK_BYTES).close()


async def _serve(settings: Settings, keys: Keys | None) -> str | None:
    """Returns its address if it must be started again there, or None to exit."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup, go on ignoring it
            loop.add_signal_handler(number, stop.set)
    bind = access.resolve(settings.bind, secured=bool(keys) or settings.insecure)
    with contextlib.ExitStack() as cleanup:
        server_socket, address = await _take_over(settings, bind, keys, cleanup, stop)

        async def status() -> dict[str, Any]:
            return service.status()

        if settings.metrics:
            from hogwild.server.monitoring import prometheus

            http = prometheus.serve(
                settings.metrics, settings.insecure, lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(5)
            )
            cleanup.callback(http.server_close)
            cleanup.callback(http.shutdown)
            log.info("metrics at %s/metrics", http.url)
        loop.set_default_executor(started_pool(2, "hogwild-slow"))  # a save, and a registration
        run = Run.open(settings)
        cleanup.callback(run.presence.close)
        with contextlib.suppress(OSError):  # where there are no such locks, workers use another transport
            run.presence.claim(at.SERVING)
        events = EventFiles(run.directory, run.failures)
        events.start_over(run.models.values())
        service = Service(run, events, server_socket.connected)
        memory = settings.max_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        requests = endpoint.Endpoint(server_socket, Inbox(memory), service.handle)
        keep_freed_frames()
        gc.freeze()  # else full collections walk every module, in the middle of a push
        gc.enable()
        if run.directory:
            log.info("saving in %s", run.directory)
            if not settings.parent:  # which records its own command
                run_record.add_start(run.directory, run_record.start_of_this_process())
        print(f"hogwild: ready at {address}", flush=True)

        saver_stop = asyncio.Event()
        saver = loop.create_task(save_periodically(run, service, saver_stop))
        await _run_housekeeping(run, service, requests, events, stop)
        saver_stop.set()
        await saver
        await service.drain()
        requests.close()
        events.close(run.models.values())
        if path := run.close():
            log.info("saved %s", path)
        return None if await stopped_within(stop, 0.01) else address


async def _take_over(
    settings: Settings, bind: str, keys: Keys | None, cleanup: contextlib.ExitStack, stop: asyncio.Event
) -> tuple[endpoint.ServerSocket, str]:
    """Locks the folder and binds the address, waiting for an earlier server to release them."""
    deadline, said = time.monotonic() + settings.handover, False
    while True:
        try:
            with contextlib.ExitStack() as attempt:
                attempt.callback(lock_folder(settings.dir).release)
                check_arena_is_free(settings.dir)
                listening = access.listen(bind, keys, settings.insecure, attempt)
                cleanup.push(attempt.pop_all())
                return listening
        except InUseError as error:
            if time.monotonic() >= deadline or _is_orphan(settings) or await stopped_within(stop, _TICK_SECONDS):
                raise
            if not said:
                log.warning("%s; waiting up to %g s, in case an earlier server is saving", error, settings.handover)
            said = True


def _is_orphan(settings: Settings) -> bool:
    return settings.parent not in (None, os.getppid())


def _tick(run: Run, requests: endpoint.Endpoint, events: EventFiles) -> None:
    """A function of its own, so that no variable keeps a model in memory after it has been deleted."""
    with run.failures.noted("tending workers"):
        for model in list(run.models.values()):
            model.tick(_TICK_SECONDS, requests.connected)
        run.note_finished()
    with run.failures.noted("tending connections"):
        requests.tick()
    with run.failures.noted("sampling for TensorBoard"):
        events.tick(list(run.models.values()))


async def _run_housekeeping(
    run: Run, service: Service, requests: endpoint.Endpoint, events: EventFiles, stop: asyncio.Event
) -> None:
    settings, models, messages = run.settings, run.models.values(), 0
    busy_at = asked_at = time.monotonic()
    while not await stopped_within(stop, _TICK_SECONDS):
        _tick(run, requests, events)
        service.readers.tick()
        with run.failures.noted("checking shared memory"):
            if run.arena.is_wiped:
                problem = f"this server's shared memory, {run.arena.path}, has been deleted"
                if not run.directory:
                    raise HogwildError(f"{problem}, so no worker can join. Start it again, with a folder")
                return log.warning("%s; saving what it held, and starting again", problem)
        if not any(model.stopped for model in models) or any(model.workers.sessions for model in models):
            busy_at = time.monotonic()
        if requests.messages != messages:
            messages, asked_at = requests.messages, time.monotonic()
        leave_at = min(max(busy_at, asked_at) + _QUIET_SECONDS, busy_at + _MOST_EXTRA_SECONDS)
        if (settings.until_stopped and time.monotonic() > leave_at) or _is_orphan(settings):
            stop.set()
