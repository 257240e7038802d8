"""The server's side of `journaled`: finishing dead workers' pushes, and holding back the others'."""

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
        self.exist = any(slot.is_journaled for slot in workers.slots.values())  # may stay true after they leave
        self._ready_for: Unit | None = None

    def pushing(self) -> list[WorkerSlot]:
        records = self._records[: self._shared.words[at.SLOTS_USED]]
        found = (records[:, at.STATE] & 3 == at.PHASE_OPEN) & (records[:, at.TRANSPORT] == at.JOURNALED)
        return [slot for worker in records[found, at.ID].tolist() if (slot := self._workers.slots.get(worker))]

    @contextlib.contextmanager
    def _if_gone(self, slot: WorkerSlot) -> Iterator[bool]:
        """Yields whether the worker's lock is free, and holds it meanwhile, so that the worker cannot attach again."""
        gone = self._presence.claim(slot.worker)
        try:
            yield gone
        finally:
            if gone:
                self._presence.release(slot.worker)

    def finish_dead_pushes(self, may_compile: bool = False) -> bool:
        """False if a push stays open because its kernel needs compiling, which would block the loop for seconds."""
        for slot in self.pushing() if self.exist else ():
            with self._if_gone(slot) as gone:
                if gone and slot.phase == at.PHASE_OPEN:
                    if not (may_compile or loader.is_compiled(self._shared.unit)):
                        return False
                    self.finish(slot)
        return True

    async def compile_and_finish_dead_pushes(self) -> None:
        while not self.finish_dead_pushes():
            await loaded(self._shared.unit)

    def finish(self, slot: WorkerSlot) -> None:
        whose = f"worker {self._workers.label(slot)!r} of model {self._shared.name!r}"
        with contextlib.suppress(RejectedError):  # a NaN in one of its buffers would now replace a finite value
            if slot.journal and slot.push_copy:
                finish(slot)
        if slot.abandon():
            log.warning("the last push of %s cannot be finished, and is only partly applied", whose)
        else:
            log.info("finished the last push of %s", whose)

    def map_files(self) -> None:
        """Maps the workers' files after a restart, so that they survive if the arena's folder is deleted."""
        for slot in self._workers.slots.values():
            if slot.is_journaled and slot.push_copy_path.exists() and slot.push_copy_path.stat().st_size:
                slot.journal, slot.push_copy = Mapping(slot.journal_path), Mapping(slot.push_copy_path)

    def preload_kernels(self) -> None:
        """If the kernels were compiled only when a worker died, all the other workers would wait for that."""
        if self.exist and (unit := self._shared.unit) != self._ready_for:
            self._ready_for = unit
            loader.load_in_background(unit)

    def free_dead_workers_files(self) -> None:
        """A worker that is silent but alive keeps its files, since it may push through them at any time."""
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
        """Holds back pushes while a thread overwrites weights, since a racing push could undo part of that."""
        self.hold()
        try:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while self.pushing() and time.monotonic() < deadline:
                time.sleep(0.001)
            yield
        finally:
            self.release()
