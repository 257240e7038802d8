"""How many local steps each `LocalSteps` worker has reported. That only tunes their weights, so it is not saved."""

import time
from collections.abc import Collection
from typing import NamedTuple

from hogwild.protocol import limits
from hogwild.protocol.messages import Census, Tally


class _Count(NamedTuple):
    made: int
    every: int
    clock: int


class LocalStepCounts:
    def __init__(self) -> None:
        self._counts: dict[int, _Count] = {}  # by worker, oldest report first

    def note(self, message: Census, present: Collection[int]) -> tuple[int, tuple[Tally, ...]]:
        """Returns the clock, and the other workers that are present or have reported since this one last asked."""
        clock = time.time_ns() // 1000  # wall time, so that it keeps rising through a restart
        self._counts.pop(message.worker, None)
        self._counts[message.worker] = _Count(message.made, message.every, clock)
        if len(self._counts) > 2 * limits.WORKERS:
            del self._counts[next(iter(self._counts))]
        known = dict.fromkeys(present, _Count(0, 0, 0)) | self._counts
        return clock, tuple(
            Tally(worker, count.made, count.every, worker in present)
            for worker, count in known.items()
            if worker != message.worker and (worker in present or 0 < message.since <= count.clock)
        )
