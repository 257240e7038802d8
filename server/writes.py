"""The requests that change weights other than by a push: stores and edits."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.protocol import edits
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.rules import WEIGHTS
from hogwild.server import redo
from hogwild.server.model import ServedModel
from hogwild.server.net.endpoint import Request
from hogwild.server.offload import Pool, is_small
from hogwild.server.storage.checkpoint import FinalEdit
from hogwild.server.workers import Session


class WriteHandler:
    def __init__(self, allocator: Allocator, directory: Path, pool: Pool, handle: Callable[[Request], None]) -> None:
        self._allocator, self._pool, self._handle = allocator, pool, handle
        self._directory = directory
        self._loop = asyncio.get_running_loop()

    def store(self, request: Request, message: Store, model: ServedModel, session: Session) -> None:
        slot = session.slot

        def answer(_: object = None) -> None:
            done = model.done(dropped=slot.phase == at.PHASE_DROPPED)
            if done.dropped:
                done.repeated = message.load in model.load_log.loads
            elif message.load:
                model.load_log.note(message.load, done.version, message.worker)
            request.reply(done)

        def store_beside_others() -> None:
            with model.journaled.held():
                redo.write(self._allocator, self._directory, slot, model.tables, message, request.content)

        def store_alone() -> None:
            try:
                redo.write(self._allocator, self._directory, slot, model.tables, message, request.content)
            finally:
                model.journaled.release()
                self._loop.call_soon_threadsafe(model.resume, self._handle)

        def load_alone() -> None:
            try:
                store_beside_others()
                self._loop.call_soon_threadsafe(model.load_log.note, message.load, model.shared.version, message.worker)
            finally:
                self._loop.call_soon_threadsafe(model.resume, self._handle)

        if message.seq <= slot.seq:
            return answer()
        if model.load_log.is_repeat(message):
            return request.reply(model.done())
        if not message.initial:
            if message.based_on is not None or any(name == WEIGHTS for _, name in message.arrays):
                model.final_edit.discard()  # or it would undo this
            if message.based_on is None:
                return self._pool.run(request, session, store_beside_others, answer, writes=True)
            model.deferred = []  # so that a repeat is answered only once the rows are there
            return self._pool.run(request, session, load_alone, answer, writes=True)
        model.journaled.hold()  # with `deferred`, so that no push can slip in after the check
        if model.workers.pushing() or model.shared.version:
            model.journaled.release()
            slot.record_outcome(message.seq, at.PHASE_DROPPED)
            return answer()
        offered = model.offered.setdefault(message.worker, set())
        offered.update([tensor for tensor, _ in message.arrays], [each.tensor for each in message.rows])
        model.deferred = []
        return self._pool.run(request, session, store_alone, answer, writes=False)

    def edit(self, request: Request, message: Edit, model: ServedModel, session: Session) -> None:
        is_repeat = model.load_log.is_repeat(message)
        if message.load and not (message.edits or message.final):  # it only asks
            return request.reply(msgspec.structs.replace(model.done(), repeated=is_repeat))
        if is_repeat and (held := model.final_edit.due) and held.message.load == message.load:
            is_repeat = False  # the weights do not have it yet, so this one takes its place
        if message.final and not is_repeat:
            return self._hold_final(request, message, model)
        if message.seq <= session.slot.seq or is_repeat:
            return request.reply(model.done())
        if message.load:  # before it is applied, so that a repeat is not applied beside it
            model.load_log.note(message.load, model.shared.version, message.worker)
            model.final_edit.discard()
        else:
            model.batches.note_edit(message.worker)
        # Otherwise a push that is under way would change only part of the loaded weights.
        holds_pushes = bool(message.load) and model.journaled.exist and not model.has_one_worker

        def apply() -> None:
            try:
                with model.journaled.held() if holds_pushes else contextlib.nullcontext():
                    redo.write(self._allocator, self._directory, session.slot, model.tables, message, request.content)
            except Exception:
                self._loop.call_soon_threadsafe(model.load_log.forget, message.load)
                raise

        if holds_pushes or not is_small(8 * message.size):  # a byte of its masks stands for eight elements
            return self._pool.run(request, session, apply, lambda _: request.reply(model.done()), writes=True)
        apply()
        return request.reply(model.done())

    @staticmethod
    def _hold_final(request: Request, message: Edit, model: ServedModel) -> None:
        list(edits.unpack(model.shared.shard_spec, message, request.content))  # so that any error goes to its sender
        if not (dropped := model.shared.version != message.based_on):
            model.final_edit.hold(FinalEdit(message, request.content))
            if message.load:
                model.load_log.note(message.load, message.based_on, message.worker)
        request.reply(model.done(dropped=dropped))

    def before_leaving(self, request: Request, model: ServedModel, session: Session, then: Callable[[], None]) -> None:
        """For the last worker to leave: applies any final edit."""
        if not model.final_edit.due:
            return then()
        model.final_edit.begin()
        return self._pool.run(request, session, model.final_edit.finish, lambda _: then(), writes=True)
