"""What workers that take local steps have said of their progress. It only tunes their weights, so it is not saved."""

import time
from collections.abc import Collection
from typing import NamedTuple

from hogwild.protocol import limits
from hogwild.protocol.messages import Census, Tally


class _Told(NamedTuple):
    made: int
    every: int
    clock: int


class Tallies:
    def __init__(self) -> None:
        self._told: dict[int, _Told] = {}  # by worker, the longest silent first

    def note(self, message: Census, present: Collection[int]) -> tuple[int, tuple[Tally, ...]]:
        """Returns the clock, and the others: those that are there, and those heard from since it last asked."""
        clock = time.time_ns() // 1000  # so that it goes on through a restart
        self._told.pop(message.worker, None)
        self._told[message.worker] = _Told(message.made, message.every, clock)
        if len(self._told) > 2 * limits.WORKERS:
            del self._told[next(iter(self._told))]
        heard = dict.fromkeys(present, _Told(0, 0, 0)) | self._told
        return clock, tuple(
            Tally(worker, told.made, told.every, worker in present)
            for worker, told in heard.items()
            if worker != message.worker and (worker in present or 0 < message.since <= told.clock)
        )
