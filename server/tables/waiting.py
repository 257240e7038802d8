"""How often a keyed table has seen each id that has no row yet. A count may be forgotten, but is never too high."""

from pathlib import Path

import numpy as np

from hogwild.engine.calls import admission
from hogwild.engine.keyed import ID_COLUMN, IDS, USES, USES_COLUMN, KeyedRows
from hogwild.engine.memory import Allocator
from hogwild.protocol.lookups import FREE_ID
from hogwild.server.tables import rows

_COLUMNS = {IDS: ID_COLUMN, USES: USES_COLUMN}
_LEAST_ROOM = 1 << 22  # ids; or as many as the table has rows, if that is more
_LEAST_ADMITTED = 1024


class WaitingIds:
    def __init__(self, allocator: Allocator, prefix: Path, purpose: str) -> None:
        self._allocator, self._prefix, self._purpose = allocator, prefix, purpose
        self._rows: KeyedRows | None = None
        self._admitted = 0  # how many of those ids have since been given rows, and have a count of zero
        header = Path(f"{prefix}-header")
        if header.exists() and np.fromfile(header, np.int64).any():  # otherwise a kill came while it was being made
            self._rows = KeyedRows(prefix, _COLUMNS)
            admission.repair(self._rows.descriptor())
            self._admitted = int(np.count_nonzero(self._rows.array(USES) <= 0))

    def __len__(self) -> int:
        return len(self._rows or ()) - self._admitted

    @property
    def nbytes(self) -> int:
        return 0 if self._rows is None else self._rows.nbytes

    def saved(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the ids and their counts. An id that no longer waits is left out, but keeps its place."""
        if self._rows is None:
            return np.zeros(0, np.int64), np.zeros(0, np.int32)
        counts = self._rows.array(USES).copy()
        return np.where(counts > 0, self._rows.array(IDS), FREE_ID), counts

    def _find(self, ids: np.ndarray) -> np.ndarray:
        slots = np.full(len(ids), -1)
        if self._rows is not None:
            admission.find(self._rows.descriptor(), ids=ids, slots=slots)
        return slots

    def counts(self, ids: np.ndarray) -> np.ndarray:
        slots, counts = self._find(ids), np.zeros(len(ids), np.int64)
        if self._rows is not None:
            counts[slots >= 0] = self._rows.array(USES)[slots[slots >= 0]]
        return counts.clip(0)

    def reserve(self, more: int, spare: bool = True) -> KeyedRows:
        if self._rows is None:
            self._rows = KeyedRows.create(self._allocator, self._prefix, _COLUMNS, self._purpose)
        self._rows = rows.with_room(self._allocator, self._rows, len(self._rows) + more, self._purpose, spare)
        self._rows.use_index()
        return self._rows

    def note(self, ids: np.ndarray, counts: np.ndarray) -> None:
        """Sets the counts of some distinct ids."""
        slots = self._find(ids)
        known, new = slots >= 0, (slots < 0) & (counts > 0)
        table = self.reserve(int(np.count_nonzero(new)), spare=False)
        self._admitted += int(
            np.count_nonzero(counts[known] <= 0) - np.count_nonzero(table.array(USES)[slots[known]] <= 0)
        )
        table.array(USES)[slots[known]] = counts[known]
        first = len(table)
        admission.append(table.descriptor(), ids[new])
        table.array(USES)[first:] = counts[new]

    def forget(self, ids: np.ndarray | None = None) -> None:
        """Some distinct ids, or all."""
        if self._rows is not None:
            ids = self._rows.array(IDS) if ids is None else ids
            self.note(ids, np.zeros(len(ids), np.int64))

    def tidy(self, table_rows: int) -> None:
        """Drops the admitted ids once there are many. If too many are waiting, the half seen least often go too."""
        table, room = self._rows, max(_LEAST_ROOM, table_rows)
        if table is None or not (len(self) > room or self._admitted > max(len(self), _LEAST_ADMITTED)):
            return
        ids, counts = self.saved()
        kept = np.flatnonzero(counts > 0)
        if len(kept) > room:
            kept = np.sort(np.argsort(counts, kind="stable")[-room // 2 :])
        table.path("header").unlink()  # so that a kill from here on loses the counts, and cannot corrupt them
        self._rows, self._admitted = None, 0
        self.note(ids[kept], counts[kept])
