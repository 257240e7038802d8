"""Pages of a model that is being trained. If a refresh fits in one, it is copied between pushes."""

import asyncio
import time
from collections.abc import Callable

import numpy as np

from hogwild.engine import layout as at
from hogwild.protocol.errors import BusyError
from hogwild.protocol.messages import Described, Page, Read
from hogwild.protocol.model import ArrayKey
from hogwild.server.background import OwnThread
from hogwild.server.model import ServedModel
from hogwild.server.net.endpoint import Request
from hogwild.server.readers import pages

Answer = tuple[Page, list[memoryview]]

_SHARE = 0.02  # of the time, for which a server's readers together may hold pushes back. Beyond that, the readers wait
_MOST_SAVED_UP, _LONGEST_WAIT_SECONDS = 0.04, 0.02


class _Running:
    def __init__(self, model: ServedModel) -> None:
        self.spec, self._model = model.shared.spec, model

    def array(self, key: ArrayKey) -> np.ndarray:
        return self._model.shared.whole(key)

    def rows_since(self, index: int, time: int, first: int, most: int) -> np.ndarray | None:
        return self._model.changes.rows_since(index, time, first, most)


def _empty_page(model: ServedModel) -> Page:
    shared, words = model.shared, model.shared.words
    return Page(
        history=(model.changes.id ^ words[at.EPOCH]) or 1, arrangement=model.arrangements + len(shared.spec.tensors),
        version=shared.version, writes=words[at.WRITES], reached=tuple(shared.reached.tolist()),
        rollback=words[at.ROLLBACK],
    )  # fmt: skip


def _answer(model: ServedModel, message: Read, unless_one_page: bool = False) -> Answer | None:
    with model.tables.with_the_same_ids():
        page = _empty_page(model)  # first, so that the weights are at least as new as its version
        page.time = model.changes.collect() if message.start is None else 0
        planned = pages.plan(source := _Running(model), message)
        if unless_one_page and planned.parts and not planned.rest:
            return None
        return page, pages.fill(page, source, planned)


class RunningModels:
    def __init__(self, server: str, handle: Callable[[Request], None]) -> None:
        self._server, self._handle = server, handle
        self._thread, self._turn = OwnThread("hogwild-readers"), asyncio.Lock()
        self._saved_up, self._counted_at = _MOST_SAVED_UP, time.monotonic()  # the seconds that it may hold pushes for
        self._was_in_vain = False

    async def read(self, model: ServedModel, message: Read) -> Answer:
        if model.recovery.is_gathering:
            raise BusyError("the model is being moved forward to its workers' copies")
        page, shared = _empty_page(model), model.shared
        if page.history != message.history or (page.arrangement != message.arrangement and message.start is None):
            page.described = Described(self._server, shared.spec, model.outline, tuple(sorted(shared.live)))
            return page, []
        if not model.tables.table_init.unfinished().isdisjoint(message.tensors):
            await model.tables.table_init.wait()
        await model.journaled.compile_and_finish_dead_pushes()
        transports = {each.slot.record[at.TRANSPORT] for each in model.workers.sessions.values()}
        may_hold = bool(transports) and at.DIRECT not in transports and message.start is None
        # Only a plan shows whether it fits in one page. If so it is planned again, once no push can add to it.
        answer = await self._thread.call(lambda: _answer(model, message, unless_one_page=may_hold))
        return answer or await self._between_pushes(model, message)

    def _debt(self) -> float:
        now = time.monotonic()
        self._saved_up = min(self._saved_up + _SHARE * (now - self._counted_at), _MOST_SAVED_UP)
        self._counted_at = now
        return max(-self._saved_up, 0) / _SHARE

    async def _between_pushes(self, model: ServedModel, message: Read) -> Answer:
        async with self._turn:
            if not (self._was_in_vain and self._debt()):  # a worker that is paused in a push must not delay readers
                await asyncio.sleep(self._debt())
                while model.deferred is not None:
                    await asyncio.sleep(0.005)
                return await self._holding_pushes(model, message)
        return await self._copy(model, message)

    async def _holding_pushes(self, model: ServedModel, message: Read) -> Answer:
        began, model.deferred = time.monotonic(), []
        model.journaled.hold()
        try:
            sessions = model.workers.sessions.values()
            while is_busy := any(each.writing or each.slot.phase == at.PHASE_OPEN for each in sessions):
                if time.monotonic() - began > _LONGEST_WAIT_SECONDS:
                    break
                await asyncio.sleep(0.001)
            self._was_in_vain = is_busy
            return await self._copy(model, message)
        finally:
            model.journaled.release()
            self._saved_up -= time.monotonic() - began
            model.resume(self._handle)

    async def _copy(self, model: ServedModel, message: Read) -> Answer:
        answer = await self._thread.call(lambda: _answer(model, message))
        assert answer
        return answer
