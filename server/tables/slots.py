"""A keyed table's slots: adding rows, removing them, and using again the slots that removed rows leave."""

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import admission, bags, loader
from hogwild.engine.keyed import IDS, LAST_USED, USES, KeyedRows, rows_within
from hogwild.engine.lookups import grouped
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.lookups import FREE_ID
from hogwild.protocol.model import Keyed
from hogwild.server.changes import ChangeRecord
from hogwild.server.tables import rows

_SWEEPS_A_LIFE = 8  # so a row outlasts its `steps_to_live` by an eighth at most
_SLOTS_AT_ONCE, _BYTES_AT_ONCE = 1 << 17, 8 << 20  # each is a few milliseconds' work
_LEAST_HEADROOM, _HEADROOM_SHARE = 128 << 10, 64  # a full table leaves room for workers' journals and for reports


class Slots:
    """The caller must hold the model's `growing` lock."""

    def __init__(self, allocator: Allocator, shared: SharedModel, record: ChangeRecord, index: int) -> None:
        self._allocator, self._shared, self._record, self._index = allocator, shared, record, index
        self.purpose = f"table {shared.spec.tensors[index].name!r}"
        self._free = [np.flatnonzero(self.rows.array(IDS) == FREE_ID)] if self.rows.header[at.HAS_FREE] else []
        self._free_count = sum(map(len, self._free))
        self.removals = 0
        self._cursor, self._unswept = 0, 0.0  # the next slot to check for expiry, and how many are due a check
        self._swept_at, self._all_swept_at = self._step, -1

    @property
    def rows(self) -> KeyedRows:
        return self._shared.keyed[self._index]

    @property
    def descriptor(self) -> np.ndarray:
        return self._shared.addresses[self._index]  # type: ignore[no-any-return]

    @property
    def options(self) -> Keyed:
        return self._shared.spec.tensors[self._index].keyed or Keyed()

    @property
    def limit(self) -> int:
        most = self.options.max_rows
        return min(self.rows.header[at.ROW_LIMIT], most) if most else limits.KEYED_ROWS

    @property
    def _step(self) -> int:
        return int(self._shared.tensor_words[self._index][at.STEP])

    def __len__(self) -> int:
        """How many have a row."""
        return len(self.rows) - self._free_count

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Their slots, or -1."""
        slots = np.empty(len(ids), np.int64)
        admission.find(self.descriptor, ids=ids, slots=slots)
        return slots

    def note_reassigned(self, slots: np.ndarray) -> None:
        self._record.note_new_ids(self._index, slots)

    def reserve(self, count: int) -> bool:
        """Claims memory for this many slots in all, or changes nothing. Returns whether it had to."""
        if count <= max(self.rows.reserved, len(self.rows)):
            return False
        needed = (max(count, self.rows.with_spare(count)) - len(self.rows)) * self.rows.row_bytes
        self._allocator.check_room(needed + _LEAST_HEADROOM + self.rows.nbytes // _HEADROOM_SHARE, self.purpose)
        if (larger := rows.with_room(self._allocator, self.rows, count, self.purpose)) is not self.rows:
            self._shared.replace_keyed(self._index, larger)
        return True

    def add(self, ids: np.ndarray) -> bool:
        """Gives rows to ids that are new and distinct. Returns whether that took more memory."""
        pinned = []
        while len(ids) and self._free:
            free = self._free.pop()
            slots = free[: len(ids)]
            self._free += [free[len(ids) :]] if len(free) > len(ids) else []
            self.note_reassigned(slots)
            placed = admission.reuse(
                self.descriptor, tensor=self._index, control=self._shared.control.address, ids=ids, slots=slots
            )
            pinned += [slots[self.rows.array(IDS)[slots] == FREE_ID]] if placed < len(slots) else []
            ids, self._free_count = ids[placed:], self._free_count - placed
        self._free += pinned
        return len(ids) > 0 and self._append(ids)

    def _append(self, ids: np.ndarray) -> bool:
        has_grown = self.reserve((first := len(self.rows)) + len(ids))
        admission.append(self.descriptor, ids)
        self._record.note_appended(self._index, first, len(self.rows))
        return has_grown

    def can_add_quickly(self, count: int) -> bool:
        """Whether so many more rows need no eviction, no larger index, no compiling, and little memory."""
        rows = self.rows
        if len(self) + count > self.limit or (total := len(rows) + count) > rows_within(rows.order):
            return False
        touched = count if total <= rows.reserved else rows.with_spare(total) - len(rows)
        return touched * rows.row_bytes <= _BYTES_AT_ONCE and loader.is_loaded(admission.UNIT)

    def add_missing(self, ids: np.ndarray) -> None:
        """As `add`, for ids that may repeat, or have rows already."""
        if self._free:
            self.add(grouped(ids[self.find(ids) < 0])[0])
        else:
            self._append(ids)

    def remove(self, slots: np.ndarray) -> None:
        """They must have rows, and be distinct."""
        if len(slots):
            self.note_reassigned(slots)
            admission.remove(self.descriptor, slots)
            self._free.append(slots)
            self._free_count, self.removals = self._free_count + len(slots), self.removals + len(slots)

    def least_used(self, count: int, spared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` slots that have rows, the least used first, and their uses."""
        uses = self.rows.array(USES).copy()
        uses[np.concatenate([spared[spared >= 0], *self._free])] = bags.MOST_USES + 1
        least = np.argpartition(uses, count)[:count] if count < len(uses) else np.arange(len(uses))
        least = least[uses[least] <= bags.MOST_USES]
        least = least[np.lexsort((least, uses[least]))]
        return least, uses[least]

    def evict_down_to(self, count: int, spared: np.ndarray) -> None:
        if len(self) > count:
            self.remove(victims := self.least_used(len(self) - count, spared)[0])
            self.rows.header[at.EVICTED] += len(victims)

    # `steps_to_live`. Time is the table's own count of pushes, so a frozen table loses nothing.

    def note_use(self, slots: np.ndarray | slice) -> None:
        if self.options.steps_to_live:
            self.rows.array(LAST_USED)[slots] = np.int64(self._step).astype(np.int32)
            self._shared.mark(self._index, None if isinstance(slots, slice) else slots)

    def expire(self, besides: np.ndarray | None = None) -> None:
        """Does the part of the sweep that is due, or a few milliseconds of it. The ids `besides` are in use."""
        if not (life := self.options.steps_to_live):
            return
        step, count = self._step, len(self.rows)
        self._unswept = min(self._unswept + max(step - self._swept_at, 0) * _SWEEPS_A_LIFE * count / life, count)
        self._swept_at = step
        due = min(int(self._unswept), _SLOTS_AT_ONCE + (0 if besides is None else 2 * _SWEEPS_A_LIFE * len(besides)))
        self._unswept -= due
        if due and besides is not None:
            self.note_use((slots := self.find(besides))[slots >= 0])
        while due:
            first = self._cursor % count
            self._cursor = min(first + due, count)
            self._sweep(first, self._cursor, life)
            due -= self._cursor - first

    def expire_all(self) -> None:
        if (life := self.options.steps_to_live) and self._all_swept_at != (step := self._step):
            for first in range(0, len(self.rows), _SLOTS_AT_ONCE):
                self._sweep(first, min(first + _SLOTS_AT_ONCE, len(self.rows)), life)
            self._all_swept_at = step

    def _sweep(self, first: int, last: int, life: int) -> None:
        found = np.empty(last - first, np.int64)
        self.remove(found[: admission.find_expired(self.descriptor, first=first, life=life, slots=found)].copy())
