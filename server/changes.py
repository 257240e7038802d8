"""The record of what has changed in a model, from which readers are refreshed and checkpoints are written.

Writers leave marks in the arena. Collecting turns those into times, by a clock that rises with each collection. So any
number of readers can each ask what has changed since a time of their own. The times last as long as this server does.
"""

import collections
import secrets
import threading
from collections.abc import Callable

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel

NO_ROWS = np.zeros(0, np.int64)
START = 1  # of the clock. Everything has changed since any earlier time
_BLOCK = 1 << at.MARK_BLOCK_BITS
_BLOCKS_AT_ONCE = 1 << 13


class _Times:
    """When each row last changed, and the latest of those in each block."""

    def __init__(self) -> None:
        self.whole = self.latest = 0
        self._rows, self._blocks = np.zeros((0, _BLOCK), np.int64), NO_ROWS

    def note(self, rows: np.ndarray | None, time: int) -> None:
        if rows is None:
            self.whole = self.latest = time
        elif len(rows):
            if (needed := int(rows.max()) // _BLOCK + 1) > len(self._blocks):
                self._grow(needed + needed // 4)
            self._rows.reshape(-1)[rows] = self._blocks[rows >> at.MARK_BLOCK_BITS] = self.latest = time

    def _grow(self, blocks: int) -> None:
        rows, used = np.zeros((blocks, _BLOCK), np.int64), np.flatnonzero(self._blocks)
        rows[used] = self._rows[used]  # pages that are never written take no memory
        self._rows, self._blocks = rows, np.pad(self._blocks, (0, blocks - len(self._blocks)))

    def since(self, time: int, first: int, most: int) -> np.ndarray | None:
        if self.whole >= time:
            return None
        found, start = [NO_ROWS], first // _BLOCK
        blocks = start + np.flatnonzero(self._blocks[start:] >= time) if self.latest >= time else NO_ROWS
        for at_once in range(0, len(blocks), step := min(max(most // 16, 1), _BLOCKS_AT_ONCE)):
            some = blocks[at_once : at_once + step]
            rows = _rows_in(some, self._rows[some] >= time)
            found.append(rows[rows >= first])
            if sum(map(len, found)) >= most:
                break
        return np.concatenate(found)[:most]


def _rows_in(blocks: np.ndarray, are_wanted: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(are_wanted)
    return blocks[places >> at.MARK_BLOCK_BITS] << at.MARK_BLOCK_BITS | places & _BLOCK - 1  # type: ignore[no-any-return]


class ChangeRecord:
    """With a keyed table, callers hold the model's `growing` lock, so that its rows and their ids agree."""

    def __init__(self, shared: SharedModel, count_partial_pushes: Callable[[], int]) -> None:
        """A push that is cut short leaves no marks."""
        self._count_partial_pushes = count_partial_pushes
        self.id, self._shared, self._clock, self._lock = secrets.randbits(59), shared, START, threading.Lock()
        self._values, self._ids = (
            collections.defaultdict[int, _Times](_Times),
            collections.defaultdict[int, _Times](_Times),
        )
        self._appended: dict[int, range] = {}  # slots of keyed tables that have yet to be given their times
        self._partial_pushes = 0
        for index, words in enumerate(shared.tensor_words):  # the last server may have died while it was collecting
            for block_marks in shared.marks(index)[1:]:
                block_marks[:] = words[at.ROWS_MARK] = 1

    def collect(self) -> int:
        """Returns a time from which to ask for later changes. Every push that has been committed is before it."""
        shared = self._shared
        with self._lock:
            self._note_times_of_appended()
            partial_pushes = self._count_partial_pushes()
            lacks_marks, self._partial_pushes = partial_pushes != self._partial_pushes, partial_pushes
            for index, words in enumerate(shared.tensor_words):
                if words[at.WHOLE_MARK] or (lacks_marks and index in shared.live):
                    words[at.WHOLE_MARK] = 0
                    self._values[index].note(None, self._clock)
                if words[at.ROWS_MARK]:
                    words[at.ROWS_MARK] = 0
                    self._collect_rows(index)
            self._fence()
            self._clock += 1
            return self._clock

    def _collect_rows(self, index: int) -> None:
        self._fence()
        marks, block_marks = self._shared.marks(index)
        block_marks[blocks := np.flatnonzero(block_marks.copy())] = 0  # numpy fails if they change as it counts
        self._fence()
        whole = marks[: len(marks) & -_BLOCK].view(bool).reshape(-1, _BLOCK)
        blocks, found = blocks[blocks < len(whole)], [whole.size + np.flatnonzero(marks[whole.size :].copy())]
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            found.append(_rows_in(some := blocks[first : first + _BLOCKS_AT_ONCE], whole[some]))
        for rows in found:
            marks[rows] = 0
            self._values[index].note(rows, self._clock)

    def _fence(self) -> None:
        self._shared.add(at.WRITES, 0)

    def note_new_ids(self, index: int, slots: np.ndarray) -> None:
        """Those slots of a keyed table go to other ids, or are freed."""
        with self._lock:
            self._note_new_ids(index, slots)

    def _note_new_ids(self, index: int, slots: np.ndarray) -> None:
        self._values[index].note(slots, self._clock)
        self._ids[index].note(slots, self._clock)

    def note_appended(self, index: int, first: int, last: int) -> None:
        """As `note_new_ids`, for a table's last slots. It leaves the work for later, since a worker is waiting."""
        with self._lock:
            self._appended[index] = range(self._appended.get(index, range(first, last)).start, last)

    def _note_times_of_appended(self) -> None:
        for index, slots in self._appended.items():
            for first in slots[:: _BLOCK * _BLOCKS_AT_ONCE]:
                self._note_new_ids(index, np.arange(first, min(first + _BLOCK * _BLOCKS_AT_ONCE, slots.stop)))
        self._appended.clear()

    def rows_since(self, index: int, time: int, first: int = 0, most: int = 1 << 62) -> np.ndarray | None:
        """In rising order. None if any part of the tensor may have changed."""
        with self._lock:
            self._note_times_of_appended()
            return self._values[index].since(time, first, most)

    def new_ids_since(self, index: int, time: int) -> np.ndarray:
        with self._lock:
            self._note_times_of_appended()
            slots = self._ids[index].since(max(time, START), 0, 1 << 62)
            return NO_ROWS if slots is None else slots
