"""Keeps slow work off the event loop, and records the failures of work that no request waits for."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hogwild.engine.calls import loader
from hogwild.engine.calls.cache import Unit
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.shortage import memory_limit

log = logging.getLogger("hogwild")

Result = TypeVar("Result")

_loading: dict[Unit, asyncio.Task[object]] = {}


class Failures:
    """The last failure of each periodic task, for the log and for status."""

    def __init__(self) -> None:
        self.by_task: dict[str, str] = {}  # each stays until its task succeeds

    @contextlib.contextmanager
    def noted(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            foreseen = isinstance(error, HogwildError | OSError)
            text = str(error) if isinstance(error, HogwildError) else f"{task} failed, and will be retried: {error!r}"
            if self.by_task.get(task) != text:
                log.error("%s", text, exc_info=not foreseen)
            self.by_task[task] = text
        else:
            self.by_task.pop(task, None)


def started_pool(threads: int, name: str) -> concurrent.futures.ThreadPoolExecutor:
    """Starts every thread now. If one failed to start later, `submit` would raise and yet still run the job."""
    pool, all_up = concurrent.futures.ThreadPoolExecutor(threads, name), threading.Barrier(threads)
    try:
        for _ in range(threads):
            pool.submit(all_up.wait)
    except RuntimeError as error:
        all_up.abort()
        limit = memory_limit() or "`ulimit -u`"
        raise HogwildError(f"cannot start {threads} threads: {error}. The likely cause is the {limit}") from None
    return pool


class OwnThread:
    """For slow work that must not take a thread from pushes or from saves. It starts when it is first needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _thread(self) -> concurrent.futures.ThreadPoolExecutor:
        return started_pool(1, self._name)

    async def call(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


async def stopped_within(stop: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)
    return stop.is_set()


async def loaded(unit: Unit) -> None:
    """Waits for a unit's kernels. All who wait for one unit share a thread, which leaves the others free for saves."""
    if unit not in _loading:
        _loading[unit] = asyncio.create_task(asyncio.to_thread(loader.load, unit))
        _loading[unit].add_done_callback(lambda _: _loading.pop(unit))
    await asyncio.shield(_loading[unit])


def free_in_thread(owner: list[Any]) -> None:
    """Empties a list that holds the last references to a large block of memory, since freeing that takes time."""
    try:
        threading.Thread(target=owner.clear, name="hogwild-free", daemon=True).start()
    except RuntimeError:  # there is no memory for a thread, so free it now
        owner.clear()
