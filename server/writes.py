"""The requests that change weights other than by a push: stores and edits."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.protocol import edits
from hogwild.protocol.messages import Edit, Leave, Store
from hogwild.protocol.rules import WEIGHTS
from hogwild.server import redo
from hogwild.server.edit_log import FinalEdit
from hogwild.server.model import ServedModel
from hogwild.server.net.endpoint import Peer, Request
from hogwild.server.offload import Pool, is_small
from hogwild.server.workers import Session


class WriteHandler:
    def __init__(
        self, allocator: Allocator, pool: Pool, handle: Callable[[Request], None], connected: Callable[[Peer], bool]
    ) -> None:
        self._allocator, self._pool, self._handle, self._connected = allocator, pool, handle, connected
        self._loop = asyncio.get_running_loop()

    def store(self, request: Request, message: Store, model: ServedModel, session: Session) -> None:
        slot = session.slot

        def answer(_: object = None) -> None:
            done = model.done(dropped=slot.phase == at.PHASE_DROPPED)
            if done.dropped:
                done.repeated = model.edit_log.has_load(message.load)
            elif message.load:
                model.edit_log.note_load(message.load, done.version, message.worker)
            request.reply(done)

        def store_beside_others() -> None:
            with model.journaled.held():
                redo.write(self._allocator, slot, message, request.content)

        def store_alone() -> None:
            try:
                redo.write(self._allocator, slot, message, request.content)
            finally:
                model.journaled.release()
                self._loop.call_soon_threadsafe(self._resume, model)

        if message.seq <= slot.seq:
            return answer()
        if not message.initial:
            if any(name == WEIGHTS for _, name in message.arrays):
                model.edit_log.final = None  # or it would undo this
            return self._pool.run(request, session, store_beside_others, answer, writes=True)
        model.journaled.hold()  # with `deferred`, so that no push can slip in after the check
        if model.workers.pushing() or model.shared.version:
            model.journaled.release()
            slot.record_outcome(message.seq, at.PHASE_DROPPED)
            return answer()
        model.deferred = []
        return self._pool.run(request, session, store_alone, answer, writes=False)

    def _resume(self, model: ServedModel) -> None:
        deferred, model.deferred = model.deferred or [], None
        for request in deferred:
            request.guard(functools.partial(self._handle, request))

    def edit(self, request: Request, message: Edit, model: ServedModel, session: Session) -> None:
        if message.final:
            return self._keep_final(request, message, model)
        if message.seq <= session.slot.seq or model.edit_log.is_repeat(message):
            return request.reply(model.done())
        if message.load:  # before it is applied, so that a repeat is not applied beside it
            model.edit_log.note_load(message.load, model.shared.version, message.worker)
            model.edit_log.final = None
        return self._apply(request, message, request.content, model, session, lambda: request.reply(model.done()))

    def _apply(
        self, request: Request, edit: Edit, payload: np.ndarray, model: ServedModel, session: Session,
        then: Callable[[], None],
    ) -> None:  # fmt: skip
        # Otherwise a push that is under way would change only part of the loaded weights.
        holds_pushes = bool(edit.load) and model.journaled.exist and not model.has_one_worker

        def apply() -> None:
            try:
                with model.journaled.held() if holds_pushes else contextlib.nullcontext():
                    redo.write(self._allocator, session.slot, edit, payload)
            except Exception:
                model.edit_log.forget_load(edit.load)
                raise
            model.edits += 1

        if not holds_pushes and is_small(8 * edit.size):  # a byte of its masks stands for eight elements
            apply()
            then()
        else:
            self._pool.run(request, session, apply, lambda _: then(), writes=True)

    @staticmethod
    def _keep_final(request: Request, message: Edit, model: ServedModel) -> None:
        """Never on a shard, since a restart could leave it applied on only some of them."""
        list(edits.unpack(model.shared.shard_spec, message, request.content))  # so that any error goes to its sender
        if not (dropped := bool(model.shared.spec.shards) or model.shared.version != message.based_on):
            model.edit_log.final = FinalEdit(message, request.content.copy())
        request.reply(model.done(dropped=dropped))

    def before_leaving(
        self, request: Request, message: Leave, model: ServedModel, session: Session, then: Callable[[], None]
    ) -> None:
        """Applies the final edit, if that is due."""
        if not (final := model.edit_log.final) or model.workers.has_others(session, self._connected):
            return then()
        model.edit_log.final = None
        if final.message.based_on != model.shared.version:
            return then()
        edit = msgspec.structs.replace(final.message, worker=message.worker, seq=message.seq)
        return self._apply(request, edit, final.payload, model, session, then)
