"""A server's part in the pushes that `journaled` workers apply themselves."""

import contextlib
import logging
import time
from collections.abc import Iterator

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import loader
from hogwild.engine.calls.cache import Unit
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.presence import Presence
from hogwild.engine.repair import finish
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.errors import RejectedError
from hogwild.server.background import loaded
from hogwild.server.workers import Workers

log = logging.getLogger("hogwild")

_LONGEST_WAIT_SECONDS = 1.0  # for the pushes under way, whose workers may be paused


class JournaledWorkers:
    def __init__(self, shared: SharedModel, workers: Workers, presence: Presence) -> None:
        self._shared, self._workers, self._presence = shared, workers, presence
        self._records = np.asarray(shared.words[at.RECORDS : at.LABELS]).reshape(-1, at.RECORD_WORDS)
        self.exist = any(slot.is_journaled for slot in workers.slots.values())  # or may
        self._ready_for: Unit | None = None

    def pushing(self) -> list[WorkerSlot]:
        records = self._records[: self._shared.words[at.SLOTS_USED]]
        found = (records[:, at.STATE] & 3 == at.PHASE_OPEN) & (records[:, at.TRANSPORT] == at.JOURNALED)
        return [slot for worker in records[found, at.ID].tolist() if (slot := self._workers.slots.get(worker))]

    @contextlib.contextmanager
    def _if_gone(self, slot: WorkerSlot) -> Iterator[bool]:
        """One that has only let go of the memory cannot come back meanwhile."""
        gone = self._presence.claim(slot.worker)
        try:
            yield gone
        finally:
            if gone:
                self._presence.release(slot.worker)

    def finish_dead_pushes(self, may_compile: bool = False) -> bool:
        """False if a push stays open because the rule is not yet compiled, which would hold up the loop for seconds."""
        for slot in self.pushing() if self.exist else ():
            with self._if_gone(slot) as gone:
                if gone and slot.phase == at.PHASE_OPEN:
                    if not (may_compile or loader.is_compiled(self._shared.unit)):
                        return False
                    self.finish(slot)
        return True

    async def compile_and_finish_dead_pushes(self) -> None:
        """Finishes the pushes of the dead, however long that takes to compile."""
        while not self.finish_dead_pushes():
            await loaded(self._shared.unit)

    def finish(self, slot: WorkerSlot) -> None:
        whose = f"worker {self._workers.label(slot)!r} of model {self._shared.name!r}"
        with contextlib.suppress(RejectedError):  # one of its buffers has since become finite
            if slot.journal and slot.push_copy:
                finish(slot)
        if slot.abandon():
            log.warning("the last push of %s cannot be finished, and is only partly applied", whose)
        else:
            log.info("finished the last push of %s", whose)

    def map_files(self) -> None:
        """After a restart. What is mapped outlasts a wipe."""
        for slot in self._workers.slots.values():
            if slot.is_journaled and slot.push_copy_path.exists() and slot.push_copy_path.stat().st_size:
                slot.journal, slot.push_copy = Mapping(slot.journal_path), Mapping(slot.push_copy_path)

    def preload_kernels(self) -> None:
        """Compiling only once a worker has died would keep all the others waiting."""
        if self.exist and (unit := self._shared.unit) != self._ready_for:
            self._ready_for = unit
            loader.load_meanwhile(unit)

    def free_dead_workers_files(self) -> None:
        """A silent worker that is alive still maps its files, and may push through them at any time."""
        for slot in self._workers.slots.values() if self.exist else ():
            if slot.is_journaled and slot.worker not in self._workers.sessions:
                with self._if_gone(slot) as gone:
                    if gone and slot.phase != at.PHASE_OPEN:
                        self._workers.free_files(slot)

    def hold(self) -> None:
        self._shared.add(at.HELD)

    def release(self) -> None:
        self._shared.add(at.HELD, -1)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For a thread that overwrites weights. A push that raced it could undo a part of that."""
        self.hold()
        try:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while self.pushing() and time.monotonic() < deadline:
                time.sleep(0.001)
            yield
        finally:
            self.release()
