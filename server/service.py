"""What the server does with each request."""

import asyncio
import concurrent.futures
import functools
import itertools
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.llvm.lanes import ALONE, split_for
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol import messages as m
from hogwild.protocol.errors import (
    AbsentError,
    BusyError,
    LimitError,
    MismatchError,
    ProtocolError,
    RestoredError,
)
from hogwild.protocol.payload import as_bytes
from hogwild.protocol.staleness import Policy
from hogwild.server import arrays
from hogwild.server.model import ServedModel
from hogwild.server.monitoring.tensorboard import EventFiles
from hogwild.server.net.endpoint import Request
from hogwild.server.push import ServedTransfer
from hogwild.server.run import Run
from hogwild.server.workers import Session

log = logging.getLogger("hogwild")

_INLINE_BYTES = 256 << 10  # a push this small is done sooner than a thread wakes
_INLINE_ALONE_BYTES = 8 << 20


class Service:
    def __init__(self, run: Run, events: EventFiles) -> None:
        self._run, self._events = run, events
        self._loop = asyncio.get_running_loop()
        self._threads = run.settings.threads
        self._pool = concurrent.futures.ThreadPoolExecutor(max(self._threads, 2), "hogwild-push")
        self._in_pool = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._registering, self._saving = asyncio.Lock(), asyncio.Lock()
        self._buffer_ids = itertools.count(secrets.randbits(48) + 1)
        self._started_at = time.time()
        self._stopping = False
        self._server_handlers: dict[type, Callable[[Request, Any], None]] = {
            m.Status: lambda request, _: request.reply(m.Info(info=self.status())),
            m.Checkpoint: lambda request, _: self._spawn(request, self._checkpoint(request)),
            m.Register: lambda request, message: self._spawn(request, self._register(request, message)),
            m.Describe: self._describe,
            m.Join: self._join,
        }
        self._read_handlers: dict[type, Callable[[Request, Any, ServedModel, Session | None], None]] = {
            m.Pull: self._pull, m.Fetch: self._fetch, m.Report: self._report,
        }  # fmt: skip
        self._worker_handlers: dict[type, Callable[[Request, Any, ServedModel, Session], None]] = {
            m.Push: self._push, m.Prepare: self._prepare, m.Store: self._store, m.Attach: self._attach,
            m.Leave: self._leave, **self._read_handlers,
        }  # fmt: skip

    def handle(self, request: Request) -> None:
        message = request.message
        if self._stopping:
            raise BusyError("the server is stopping")
        if not isinstance(message, m.ModelRequest):
            return self._server_handlers[type(message)](request, message)
        model = self._model(message.model)
        if not message.worker and type(message) in self._read_handlers:
            return self._read_handlers[type(message)](request, message, model, None)
        if message.epoch != model.shared.words[at.EPOCH]:
            raise RestoredError(f"field 'epoch': model {model.name!r} has been restored; nothing was applied")
        session = model.workers.session(message.worker)
        if message.seq < max(session.seq, 1):
            raise ProtocolError(f"field 'seq': {message.seq} is stale; this worker has reached {session.seq}")
        session.peer, session.seq = request.peer, message.seq
        if session.busy:  # a duplicate waits for the original
            if session.queued:
                session.queued.forget()
            session.queued = request
            return None
        if session.held:
            session.held[0].forget()
            session.held = None
        return self._worker_handlers[type(message)](request, message, model, session)

    def _model(self, name: str) -> ServedModel:
        if name not in self._run.models:
            raise AbsentError(f"the server has no model {name!r}; it has {sorted(self._run.models) or 'none'}")
        return self._run.models[name]

    def _spawn(self, request: Request, work: Coroutine[Any, Any, None]) -> None:
        async def answer() -> None:
            try:
                await work
            except Exception as error:
                request.fail(error)

        task = self._loop.create_task(answer())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _in_thread(
        self, request: Request, session: Session, work: Callable[[], Any], then: Callable[[Any], None]
    ) -> None:
        """Runs `work` in the pool and `then` back on the loop, with the worker's other requests held off."""

        def run() -> None:
            try:
                self._loop.call_soon_threadsafe(finish, functools.partial(then, work()))
            except Exception as error:
                self._loop.call_soon_threadsafe(finish, functools.partial(request.fail, error))

        def finish(answer: Callable[[], None]) -> None:
            self._in_pool -= 1
            session.busy, queued, session.queued = False, session.queued, None
            request.guard(answer)
            if queued:
                queued.guard(functools.partial(self.handle, queued))

        session.busy = True
        self._in_pool += 1
        self._pool.submit(run)

    async def settle(self) -> None:
        """Takes no more requests, and finishes those under way."""
        self._stopping = True
        while self._in_pool or self._tasks:
            await asyncio.sleep(0.005)
        async with self._saving:
            self._pool.shutdown()

    def status(self) -> dict[str, Any]:
        run = self._run
        return {
            "server": {
                "id": run.server,
                "pid": os.getpid(),
                "uptime": time.time() - self._started_at,
                "dir": str(run.directory) if run.directory else None,
                "shared_memory": str(run.arena.path),
                "checkpoint_age": max(time.time() - run.saved_at, 0.0) if run.saved_at else None,
                "checkpoint_error": run.save_error,
            },
            "models": {name: model.status() for name, model in run.models.items()},
        }

    async def save(self) -> str:
        async with self._saving:
            return str(await asyncio.to_thread(self._run.prepare_save()))

    async def _checkpoint(self, request: Request) -> None:
        request.reply(m.Info(info={"path": await self.save()}))

    def _describe(self, request: Request, message: m.Describe | m.Register) -> None:
        model, server = self._run.models.get(message.model), self._run.server
        request.reply(model.description(server) if model else m.Description(server=server))

    async def _register(self, request: Request, message: m.Register) -> None:
        """The first to come wins. Everyone gets the winner's description, and checks it against its own."""
        run, spec, first = self._run, message.spec, message.first
        async with self._registering:
            model = run.models.get(message.model)
            if model is None and first == 0:
                await self._create(message, request.content)
            elif model and first == len(model.shared.spec.tensors) < len(spec.tensors):
                old, new = model.shared.spec, spec.tensors[first:]
                try:
                    spec = msgspec.structs.replace(old, tensors=old.tensors + new, added=old.added + len(new))
                    spec.__post_init__()
                except ValueError as error:
                    raise ProtocolError(str(error)) from None
                await asyncio.to_thread(arrays.append, run.allocator, model.shared, spec, first, request.content)
        self._describe(request, message)

    async def _create(self, message: m.Register, payload: np.ndarray) -> None:
        run, spec = self._run, message.spec
        if len(run.models) >= limits.MODELS:
            raise LimitError(f"the server already has its limit of {limits.MODELS} models")
        if spec.shards and run.server not in spec.shards:
            raise ProtocolError("field 'shards' does not list this server")
        folder, shard = run.arena.new_model_folder(), spec.shards.index(run.server) if spec.shards else 0
        try:
            shared = SharedModel.create(run.allocator, folder, message.model, spec, shard, message.temporary)
            await asyncio.to_thread(arrays.append, run.allocator, shared, spec, 0, payload)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        run.host(shared)
        log.info("registered model %r: %d tensors, %s", message.model, len(spec.tensors), spec.rule)

    def _join(self, request: Request, message: m.Join) -> None:
        model = self._model(message.model)
        try:
            policy = Policy.parse(message.staleness) if message.staleness else model.policy
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if conflict := policy.conflict(sharded=bool(model.shared.spec.shards)):
            raise MismatchError(conflict)
        if policy != model.policy and model.workers.sessions:
            raise MismatchError(
                f"model {model.name!r} has staleness={str(model.policy)!r}, but this worker asks for"
                f" {str(policy)!r}; it can change only while no other worker is there"
            )
        model.policy = policy
        session = model.workers.join(message.token, message.label)
        session.peer, slot = request.peer, session.slot
        epoch = model.shared.words[at.EPOCH]
        request.reply(m.Joined(worker=slot.worker, epoch=epoch, number=slot.record[at.NUMBER], staleness=str(policy)))

    def _leave(self, request: Request, message: m.Leave, model: ServedModel, session: Session) -> None:
        model.workers.leave(session.slot)
        model.workers.release(model.lead)
        if model.shared.temporary and not model.workers.slots:
            self._run.forget(model)
        request.reply(model.done())

    def _attach(self, request: Request, message: m.Attach, model: ServedModel, session: Session) -> None:
        slot, allocator = session.slot, self._run.allocator
        session.drop_buffer()
        reply = m.Attached()
        if message.transport == "direct":
            if conflict := model.policy.conflict(transport="direct"):
                raise MismatchError(conflict)
            slot.journal = None
            slot.journal_path.unlink(missing_ok=True)
            reply = m.Attached(path=str(model.shared.folder), slot=slot.index)
        else:
            slot.open_journal(allocator)
        if message.transport == "shm":
            buffer_id = next(self._buffer_ids)  # a new file each time: a live process may still map the old
            path = model.shared.folder / f"buffer-{buffer_id}"
            session.buffer = allocator.allocate(path, 2 * ((message.bytes + 64) & ~63), "a worker's buffer")
            session.buffer_id = buffer_id
            reply = m.Attached(path=str(path), buffer=buffer_id)
        slot.record[at.TRANSPORT] = at.TRANSPORTS.index(message.transport)
        request.reply(reply)

    def _pull(self, request: Request, message: m.Pull, model: ServedModel, session: Session | None) -> None:
        transfer = ServedTransfer(request, message, model, session)
        if not transfer.layout.only_reads:
            raise ProtocolError("field 'table': a pull may only read")
        transfer.answer_afresh()

    def _prepare(self, request: Request, message: m.Prepare, model: ServedModel, session: Session) -> None:
        layout = model.shared.share.layout(message.table, False)
        arrays.prepare(self._run.allocator, model.shared, layout, message.groups)
        request.reply(model.done())

    def _push(self, request: Request, message: m.Push, model: ServedModel, session: Session) -> None:
        if session.refusal and session.refusal[0] == message.seq:
            raise session.refusal[1]
        slot, allocator = session.slot, self._run.allocator
        try:
            transfer = ServedTransfer(request, message, model, session)
            layout = transfer.layout
            arrays.prepare(allocator, model.shared, layout, message.groups)
        except ProtocolError as error:
            slot.count_rejection()
            session.refusal = message.seq, error
            raise
        slot.open_journal(allocator)
        model.workers.note_push(session)
        size = layout.reply_size
        split = (
            ALONE
            if size <= _INLINE_BYTES
            else split_for(layout.gradient_elements, self._threads // (self._in_pool + 1))
        )
        alone = len(model.workers.sessions) == 1  # so no other push of this model could overlap
        if size <= (_INLINE_ALONE_BYTES if alone else _INLINE_BYTES):
            transfer.answer_push(session, transfer.apply(message, session, split))
        else:
            apply = functools.partial(transfer.apply, message, session, split)
            self._in_thread(request, session, apply, functools.partial(transfer.answer_push, session))

    def _fetch(self, request: Request, message: m.Fetch, model: ServedModel, session: Session | None) -> None:
        shared = model.shared
        if missing := [key for key in message.arrays if key not in shared.arrays]:
            raise ProtocolError(f"field 'arrays': the model has no array {missing[0]}")
        reply = model.done(size=arrays.payload_size(shared.share, message.arrays))
        reply.steps = tuple(shared.steps())
        request.reply(reply, (as_bytes(shared.arrays[key]) for key in message.arrays))

    def _store(self, request: Request, message: m.Store, model: ServedModel, session: Session) -> None:
        slot = session.slot

        def answer(_: object = None) -> None:
            request.reply(model.done(dropped=slot.phase == at.PHASE_DROPPED))

        def store() -> None:
            arrays.store(self._run.allocator, model.shared, message, request.content)
            slot.settle(message.seq)

        if message.seq <= slot.seq:
            answer()
        elif not message.initial:
            self._in_thread(request, session, store, answer)
        elif model.shared.version or model.workers.pushing():
            slot.settle(message.seq, at.PHASE_DROPPED)
            answer()
        else:
            store()  # on this thread, so that no push can slip in after the check
            answer()

    def _report(self, request: Request, message: m.Report, model: ServedModel, session: Session | None) -> None:
        if message.counts or message.metrics or message.notes or message.rejected:
            if session is None:
                raise ProtocolError("field 'worker': only a worker that has joined can report")
            if message.seq > session.slot.seq:
                model.record(message, session.slot)
                self._events.note(model, message.metrics)
                if message.rejected:
                    session.slot.count_rejection()
        if message.stop:
            model.shared.words[at.STOPPED] = 1
            model.workers.release(None)
        reports, done = model.reports, model.done()
        request.reply(
            m.Progress(
                version=done.version, revision=done.revision, stopped=done.stopped,
                counters=reports.counters, metrics=reports.summary(), notes=reports.notes,
            )
        )  # fmt: skip
