"""What the server does with each request."""

import asyncio
import functools
import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import bags, copies, loader, merging, reading
from hogwild.engine.calls.cache import Unit
from hogwild.engine.memory import Mapping
from hogwild.protocol import messages as m
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import (
    BusyError,
    MismatchError,
    ProtocolError,
    RestoredError,
)
from hogwild.protocol.outline import Outline
from hogwild.protocol.payload import as_bytes, padded
from hogwild.protocol.staleness import AUTO, Policy
from hogwild.server import arrays
from hogwild.server.arrivals import Arrivals
from hogwild.server.background import free_in_thread, loaded
from hogwild.server.claims import Claims
from hogwild.server.gathers import Gathers
from hogwild.server.lifecycle import Run
from hogwild.server.model import ServedModel
from hogwild.server.monitoring.tensorboard import EventFiles
from hogwild.server.net.endpoint import Peer, Request
from hogwild.server.new_ids import NewIdsSocket
from hogwild.server.offload import Pool, is_small
from hogwild.server.push import PushHandler
from hogwild.server.readers.readers import Readers
from hogwild.server.registry import Registry
from hogwild.server.storage.manifest import NO_LABEL, Label, Tag
from hogwild.server.tables import search
from hogwild.server.workers import Session
from hogwild.server.writes import WriteHandler

log = logging.getLogger("hogwild")


def _units_for(message: m.ModelRequest, model: ServedModel) -> Iterator[Unit]:
    """The kernels that it needs."""
    if isinstance(message, m.Pull):
        yield model.shared.unit if type(message) is m.Push else reading.UNIT
        if message.lookups:
            yield bags.UNIT
        if type(message) is m.Push and message.look_ahead and not message.buffer:
            yield copies.UNIT
    elif type(message) is m.Edit and any(edit.method for edit in message.edits):
        yield merging.UNIT


def _needs_initialized_table(message: m.ModelRequest, model: ServedModel) -> bool:
    """Whether a request may reach a table that is still being initialized, other than by a lookup."""
    unfinished, named = model.tables.table_init.unfinished(), list[int]()
    match message:
        case m.Attach():
            named = list(unfinished) if message.transport in ("direct", "journaled") and not message.lookups else []
        case m.Pull():
            named = [
                entry.tensor for entry in model.shared.shard_spec.layout(message.table, False).entries if entry.elements
            ]
        case m.Fetch():
            named = [index for index, _ in message.arrays]
        case m.Store():
            named = [index for index, _ in (*message.arrays, *message.steps)] + [each.tensor for each in message.rows]
        case m.Edit():
            named = [edit.tensor for edit in message.edits]
        case m.TopK():
            named = [message.tensor]
    return not unfinished.isdisjoint(named)


class Service:
    def __init__(self, run: Run, events: EventFiles, connected: Callable[[Peer], bool]) -> None:
        self._run, self._events, self._connected = run, events, connected
        registry = Registry(run, events, connected, self.save, self._save_again)
        self._loop = asyncio.get_running_loop()
        self._pool = Pool(max(run.settings.threads, 2), self.handle)
        pushes = PushHandler(run.allocator, self._pool, run.settings.threads)
        self._writes = writes = WriteHandler(run.allocator, run.settings.dir, self._pool, self.handle)
        self._tasks: set[asyncio.Task[None]] = set()
        self._saving = asyncio.Lock()
        self._buffer_ids = itertools.count(secrets.randbits(48) + 1)
        self._started_at = time.time()
        self._stopping = False
        self._claims = Claims(connected, run.directory, run.models_in_use())
        self.readers = Readers(run, self.handle, connected)
        self._new_ids = NewIdsSocket(run.arena.path, run.models)
        gathers = Gathers(run.arena.path, connected)
        self._server_handlers: dict[type, Callable[[Request, Any], None]] = {
            m.Status: lambda request, _: request.reply(m.Info(info=self.status())),
            m.Checkpoint: lambda request, message: self._spawn(request, self._checkpoint(request, message)),
            m.Group: lambda request, message: self._spawn(request, self._group(request, message)),
            m.Delete: lambda request, message: self._spawn(request, registry.delete(request, message)),
            m.Register: lambda request, message: self._spawn(request, registry.register(request, message)),
            m.Offer: lambda request, message: self._spawn(request, registry.offer(request, message)),
            m.Configure: lambda request, message: self._spawn(request, registry.configure(request, message)),
            m.Describe: registry.describe,
            m.Attendance: registry.attendance,
            m.Claim: self._claims.claim,
            m.Arrive: Arrivals(run.arena.path, connected).arrive,
            m.SetValue: gathers.set_value,
            m.GetValue: gathers.get_value,
            m.Read: lambda request, message: self._spawn(request, self.readers.read(request, message)),
            m.Join: self._join,
        }
        self._read_handlers: dict[type, Callable[[Request, Any, ServedModel, Session | None], None]] = {
            m.Pull: pushes.pull, m.Fetch: self._fetch, m.Report: self._report, m.Inspect: self._inspect,
            m.TopK: self._top_k, m.ListRows: self._list_rows, m.FindRows: self._find_rows,
        }  # fmt: skip
        self._worker_handlers: dict[type, Callable[[Request, Any, ServedModel, Session], None]] = {
            m.Push: pushes.push, m.Prepare: pushes.prepare, m.Store: writes.store, m.Attach: self._attach,
            m.Edit: writes.edit, m.Arrange: self._arrange, m.Leave: self._leave, m.Census: self._census,
            m.Share: self._share, m.Level: self._level, m.Loops: self._loops, **self._read_handlers,
        }  # fmt: skip

    def handle(self, request: Request) -> None:
        message = request.message
        if self._stopping:
            raise BusyError("the server is stopping")
        if not isinstance(message, m.ModelRequest):
            return self._server_handlers[type(message)](request, message)
        model = self._run.model(message.model)
        if model.deferred is not None:
            return model.deferred.append(request)
        if model.journaled.exist and type(message) is not m.Report and not model.journaled.finish_dead_pushes():
            return self._spawn(request, self._handle_once_compiled(request, model.shared.unit))
        for unit in _units_for(message, model):
            if not loader.is_loaded(unit):
                return self._spawn(request, self._handle_once_compiled(request, unit))
        if model.tables.table_init.is_under_way and _needs_initialized_table(message, model):
            return self._spawn(request, self._handle_once_initialized(request, model))
        if not message.worker and type(message) in self._read_handlers:
            if message.epoch and lineage_of(message.epoch) != lineage_of(model.shared.words[at.EPOCH]):
                raise MismatchError(
                    f"model {model.name!r} has been rolled back or started afresh since this process read it, and its"
                    " old weights must not be used with the new rows. Call hogwild.pull(model) again"
                )
            return self._read_handlers[type(message)](request, message, model, None)
        if message.epoch != model.shared.words[at.EPOCH]:
            raise RestoredError(f"field 'epoch': model {model.name!r} has been restored; nothing was applied")
        session = model.workers.session(message.worker)
        if message.seq < max(session.seq, 1):
            raise ProtocolError(f"field 'seq': {message.seq} is stale; this worker has reached {session.seq}")
        session.peer, session.seq = request.peer, message.seq
        if message.reached and len(message.reached) == len(model.shared.spec.shards):
            model.shared.reached[:] = message.reached
        if session.busy:  # a duplicate waits for the original
            if session.queued:
                session.queued.forget()
            session.queued = request
            return None
        if session.held:
            session.held[0].forget()
            session.held = None
        return self._worker_handlers[type(message)](request, message, model, session)

    async def _handle_once_compiled(self, request: Request, unit: Unit) -> None:
        await loaded(unit)
        self.handle(request)

    async def _handle_once_initialized(self, request: Request, model: ServedModel) -> None:
        await model.tables.table_init.wait()
        self.handle(request)

    def _spawn(self, request: Request, work: Coroutine[Any, Any, None]) -> None:
        async def answer() -> None:
            try:
                await work
            except Exception as error:
                request.fail(error)

        task = self._loop.create_task(answer())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def drain(self) -> None:
        """Takes no more requests, and finishes those under way."""
        self._stopping = True
        self._new_ids.close()
        while self._pool.jobs or self._tasks:
            await asyncio.sleep(0.005)
        async with self._saving:
            self._pool.shutdown()

    def status(self) -> dict[str, Any]:
        run = self._run
        tables = [model.tables for model in run.models.values()]
        problems = [str(error) for each in tables for error in (each.table_init.error, *each.shortages) if error]
        readers = self.readers.status()
        return {
            "server": {
                "id": run.server,
                "pid": os.getpid(),
                "job": run.settings.job,
                "parent": run.settings.parent,
                "uptime": time.time() - self._started_at,
                "dir": str(run.directory) if run.directory else None,
                "shared_memory": str(run.arena.path),
                "checkpoint_age": max(time.time() - run.saved_at, 0.0) if run.saved_at else None,
                "checkpoint_error": run.save_error,
                "errors": [*run.failures.by_task.copy().values(), *run.overflows, *problems],
            },
            "models": {
                name: model.status() | {"jobs": self._claims.jobs(name), "readers": readers[name]}
                for name, model in run.models.items()
            },
        }

    async def save(self, label: Label = NO_LABEL) -> str:
        async with self._saving:
            for model in list(self._run.models.values()):
                await model.journaled.compile_and_finish_dead_pushes()
            return str(await asyncio.to_thread(self._run.prepare_save(label)))

    async def _save_again(self) -> None:
        if self._run.saved_at or self._saving.locked():
            await self.save()

    async def _checkpoint(self, request: Request, message: m.Checkpoint) -> None:
        tag = Tag(message.tag, message.model) if message.tag else None
        request.reply(m.Info(info={"path": await self.save(Label(tag, group=message.group))}))

    async def _group(self, request: Request, message: m.Group) -> None:
        group = message.group
        async with self._saving:
            if self._run.directory and group:
                self._run.catalog.settle(group, message.is_whole)
            elif self._run.directory:
                group = await asyncio.to_thread(self._run.catalog.new_group)
        request.reply(m.Info(info={"group": group}))

    def _join(self, request: Request, message: m.Join) -> None:
        model = self._run.model(message.model)
        if model.recovery.is_gathering:
            raise BusyError("the model is being moved forward to its workers' copies")
        try:
            usual = model.policy if model.shared.words[at.JOINS] else AUTO
            policy = Policy.parse(message.staleness) if message.staleness else usual
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if conflict := policy.conflict(sharded=bool(model.shared.spec.shards)):
            raise MismatchError(conflict)
        if policy != model.policy and model.workers.sessions:
            raise MismatchError(
                f"model {model.name!r} has staleness={str(model.policy)!r}, but this worker asks for"
                f" {str(policy)!r}; it can change only while no other worker is there"
            )
        if not model.workers.sessions:
            model.set_policy(policy)
        session = model.workers.join(message.token, message.label)
        session.peer, slot = request.peer, session.slot
        epoch = model.shared.words[at.EPOCH]
        joined = m.Joined(worker=slot.worker, epoch=epoch, number=slot.record[at.NUMBER], staleness=str(policy))
        joined.losses = model.sharing.lost.own_losses(adds_one=message.has_lost_rows)
        request.reply(joined)

    def _leave(self, request: Request, message: m.Leave, model: ServedModel, session: Session) -> None:
        # The first shard decides for all, since after a restart they may not agree on who is connected.
        is_last = message.is_last if model.shared.shard else not model.workers.has_others(session, self._connected)

        def leave() -> None:
            model.sharing.leave(session.slot.worker)
            model.workers.leave(session.slot)
            model.workers.release(model.lead)
            if model.shared.temporary and not model.workers.slots:
                self._run.forget(model)
                self._loop.call_soon(free_in_thread, [model])  # by then this request no longer refers to it
            self._run.note_finished()
            request.reply(msgspec.structs.replace(model.done(), alone=is_last))

        return self._writes.before_leaving(request, model, session, leave) if is_last else leave()

    def _attach(self, request: Request, message: m.Attach, model: ServedModel, session: Session) -> None:
        slot, allocator, reply = session.slot, self._run.allocator, m.Attached()
        if conflict := model.policy.conflict(transport=message.transport):
            raise MismatchError(conflict)
        old_buffer, journaled = session.take_buffer(), message.transport == "journaled"
        if message.transport == "direct" or (slot.is_journaled and not journaled):
            model.workers.free_files(slot)
        if journaled:
            slot.record[at.TRANSPORT], model.journaled.exist = at.JOURNALED, True  # so that its files are freed
        if message.transport == "direct" or journaled:
            reply = m.Attached(path=str(model.shared.folder), slot=slot.index)
        elif message.transport == "shm":
            buffer_id = next(self._buffer_ids)  # a new file each time, since a live process may still map the old
            reply = m.Attached(path=str(model.shared.folder / f"buffer-{buffer_id}"), buffer=buffer_id)
        size = 2 * ((message.bytes + 64) & ~63) if reply.buffer else 0

        def replace_buffer() -> Mapping | None:
            old_buffer.clear()  # first, since the new one may need its room
            if message.transport != "direct":
                slot.open_journal(allocator)
            if journaled:
                room = (message.bytes + 64) & ~63
                slot.push_copy = allocator.allocate(slot.push_copy_path, room, "a worker's copy of its push")
            return allocator.allocate(Path(reply.path), size, "a worker's buffer") if size else None

        def answer(buffer: Mapping | None) -> None:
            session.buffer, session.buffer_id = buffer, reply.buffer
            slot.record[at.TRANSPORT] = at.TRANSPORTS.index(message.transport)
            request.reply(reply)

        if is_small((message.bytes if journaled else size) + sum(len(buffer.bytes) for buffer in old_buffer)):
            answer(replace_buffer())
        else:
            self._pool.run(request, session, replace_buffer, answer, writes=False)

    def _fetch(self, request: Request, message: m.Fetch, model: ServedModel, session: Session | None) -> None:
        shared = model.shared
        if missing := [key for key in message.arrays if key not in shared.arrays]:
            raise ProtocolError(f"field 'arrays': the model has no array {missing[0]}")
        reply = model.done(size=arrays.payload_size(shared.shard_spec, message.arrays))
        reply.steps = tuple(shared.steps())
        found = {key: shared.arrays[key] for key in message.arrays}
        if message.final and (edit := model.final_edit.due):
            found |= edit.applied_to(found, shared.shard_spec)
        request.reply(reply, (as_bytes(found[key]) for key in message.arrays))

    def _top_k(self, request: Request, message: m.TopK, model: ServedModel, session: Session | None) -> None:
        queries = search.queries_of(model.shared, message, request.content)

        def answer(found: tuple[np.ndarray, np.ndarray, int]) -> None:
            reply = model.done(size=found[0].nbytes + padded(found[1].nbytes))
            reply.rows = found[2]
            request.reply(reply, map(as_bytes, found[:2]))

        work = functools.partial(search.best_rows, model.shared, message.tensor, queries, message.k)
        self._pool.run(request, session, work, answer, writes=False)

    def _list_rows(self, request: Request, message: m.ListRows, model: ServedModel, session: Session | None) -> None:
        def answer(found: tuple[np.ndarray, int, int]) -> None:
            reply = model.done(size=found[0].nbytes)
            reply.rows, reply.slots = found[1:]
            request.reply(reply, [as_bytes(found[0])])

        self._pool.run(request, session, functools.partial(model.tables.list_rows, message), answer, writes=False)

    def _find_rows(self, request: Request, message: m.FindRows, model: ServedModel, session: Session | None) -> None:
        def answer(found: list[np.ndarray]) -> None:
            request.reply(model.done(size=sum(padded(each.nbytes) for each in found)), map(as_bytes, found))

        work = functools.partial(model.tables.find_rows, message, request.content)
        self._pool.run(request, session, work, answer, writes=False)

    def _arrange(self, request: Request, message: m.Arrange, model: ServedModel, session: Session) -> None:
        if message.seq > session.slot.seq:
            model.arrange(message.outline, message.initial)
            session.slot.record_outcome(message.seq)
        request.reply(model.done())

    def _inspect(self, request: Request, message: m.Inspect, model: ServedModel, session: Session | None) -> None:
        request.reply(m.Outlined(outline=model.outline if message.extras else Outline(model.outline.places)))

    def _census(self, request: Request, message: m.Census, model: ServedModel, session: Session) -> None:
        done, alone = model.done(), not model.workers.has_others(session, self._connected)
        reply = m.Counted(version=done.version, revision=done.revision, stopped=done.stopped, alone=alone)
        reply.writes = done.writes
        if message.every:
            model.workers.level.note_census(message)
            reply.clock, reply.others = model.local_steps.note(message, model.workers.sessions)
        request.reply(reply)

    def _share(self, request: Request, message: m.Share, model: ServedModel, session: Session) -> None:
        model.sharing.share(request, message, session)
        model.workers.release(model.lead)

    def _loops(self, request: Request, message: m.Loops, model: ServedModel, session: Session) -> None:
        if message.evaluates:
            model.sharing.awaited.note_evaluation(message.worker)
        if message.made or (message.evaluates and message.worker in model.batches.holders):
            model.batches.note_loops(message)
            model.batches.save()
        position, done = model.batches.position, msgspec.structs.asdict(model.done())
        request.reply(m.Looped(**done, made_by_weights=position.made_by_weights, phases=tuple(position.phases)))

    def _level(self, request: Request, message: m.Level, model: ServedModel, session: Session) -> None:
        model.workers.hold_until_level(request, message, session, model.done)
        model.workers.release(model.lead)

    def _report(self, request: Request, message: m.Report, model: ServedModel, session: Session | None) -> None:
        if message.counts or message.metrics or message.notes or message.rejected:
            if session is None:
                raise ProtocolError("field 'worker': only a worker that has joined can report")
            if message.seq > session.slot.seq:
                model.record(message, session.slot)
                self._events.note_report(model, session, message.metrics)
                if message.rejected:
                    session.slot.count_rejection()
        if message.rank_0:
            model.note_rank_0(message.rank_0)
        if message.stop:
            model.shared.words[at.STOPPED] = 1
            model.workers.release(None)
        reports, done = model.reports, model.done()
        request.reply(
            m.Progress(
                version=done.version, revision=done.revision, stopped=done.stopped, writes=done.writes,
                counters=reports.counters, metrics=reports.summary(), notes=reports.notes,
            )
        )  # fmt: skip
