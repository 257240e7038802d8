"""Giving a keyed table's new ids their rows, and choosing which to evict for them.

A row's *uses* are counted as in Space-Saving (Metwally et al. 2005): a new row starts from its victim's count. So
a row that is no longer used is overtaken in the end, and no clock is needed.
"""

import logging

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import admission, bags
from hogwild.engine.keyed import USES, KeyedRows
from hogwild.engine.lookups import grouped
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError
from hogwild.protocol.lookups import Lookup
from hogwild.server.tables import rows
from hogwild.server.tables.waiting import WaitingIds

log = logging.getLogger("hogwild")

_VICTIMS_SHARE = 16  # choosing them reads every row's uses, so a sixteenth are chosen at once
_MOST_CHOICES = 3  # for one lookup. Other workers may use a victim after it is chosen


class Admission:
    """The caller must hold the model's `growing` lock."""

    def __init__(self, allocator: Allocator, shared: SharedModel, index: int) -> None:
        self._allocator, self._shared, self._index = allocator, shared, index
        tensor = shared.spec.tensors[index]
        assert tensor.keyed
        self.options, self._purpose = tensor.keyed, f"table {tensor.name!r}"
        self.waiting = WaitingIds(allocator, shared.folder / f"waiting-{index}", self._purpose)
        self._victims, self._their_uses = np.zeros(0, np.int64), np.zeros(0, np.int32)  # the least used first
        self._surplus = 0  # how many at the end of those were chosen for one large lookup, and are dropped after it
        self.replaced: np.ndarray | None = None  # during a save: which of its slots have been reassigned
        self._has_warned = False

    @property
    def rows(self) -> KeyedRows:
        return self._shared.keyed[self._index]

    def _find(self, ids: np.ndarray) -> np.ndarray:
        slots = np.empty(len(ids), np.int64)
        admission.find(self._shared.addresses[self._index], ids=ids, slots=slots)
        return slots

    def admit(self, lookup: Lookup, counts: bool) -> None:
        """Gives rows to the lookup's new ids, or changes nothing if memory is short. `counts` is false on a retry."""
        missing = self._find(lookup.ids) < 0
        ids, places = grouped(lookup.ids[missing])
        if self.options.min_count == 1:
            return self._give_rows(ids, lookup.ids)
        seen = self.waiting.counts(ids)
        if counts:
            times = None if lookup.pooling or not len(lookup.weights) else lookup.weights[missing]
            seen += np.nan_to_num(np.bincount(places, times, len(ids))).clip(1, bags.MOST_USES).astype(np.int64)
        ready = seen >= self.options.min_count
        self.waiting.reserve(int(np.count_nonzero(~ready)))
        self._give_rows(ids[ready], lookup.ids)
        self.waiting.note(ids, np.where(ready, 0, seen))
        return self.waiting.tidy(len(self.rows))

    def _give_rows(self, ids: np.ndarray, in_use: np.ndarray) -> None:
        room = max(self.rows.header[at.ROW_LIMIT] - len(self.rows), 0)
        if len(ids) > room and not self.options.max_rows:
            raise LimitError(f"{self._purpose} is limited to {limits.KEYED_ROWS:,} rows on a shard; add shards")
        if (count := len(self.rows) + min(len(ids), room)) > len(self.rows):
            if (larger := rows.with_room(self._allocator, self.rows, count, self._purpose)) is not self.rows:
                self._shared.replace_keyed(self._index, larger)
            admission.append(self._shared.addresses[self._index], ids[:room])
        if len(ids) > room:
            self._evict_for(ids[room:], in_use)

    def _evict_for(self, ids: np.ndarray, in_use: np.ndarray) -> None:
        descriptor, control, choices = self._shared.addresses[self._index], self._shared.control.address, 0
        spared = self._find(in_use)
        while len(ids) and (len(self._victims) or choices < _MOST_CHOICES):
            if not len(self._victims):
                self._choose_victims(len(ids), spared := self._find(in_use))
                choices += 1
            victims, uses = self._victims[: len(ids)], self._their_uses[: min(len(ids), len(self._victims))]
            self._victims, self._their_uses = self._victims[len(ids) :], self._their_uses[len(ids) :]
            idle = ~np.isin(victims, spared)
            if self.replaced is not None:
                self.replaced[victims[victims < len(self.replaced)]] = True
            placed = admission.replace(
                descriptor, tensor=self._index, control=control, ids=ids, victims=victims[idle], their_uses=uses[idle]
            )
            ids = ids[placed:]
        self._victims = self._victims[: max(len(self._victims) - self._surplus, 0)]
        self._surplus = 0
        self.rows.header[at.EVICTED] += len(ids)  # as if they had been admitted and then evicted
        if len(ids) and not self._has_warned:
            self._has_warned = True
            log.warning("one call of %s has more ids than max_rows has room for; the rest do not train", self._purpose)

    def _choose_victims(self, needed: int, spared: np.ndarray) -> None:
        header = self.rows.header
        if (floor := header[at.USES_FLOOR]) > bags.MOST_USES // 2:
            header[at.USES_FLOOR] = 0
            self.rows.array(USES)[:] = (self.rows.array(USES) - floor).clip(0)
        uses = self.rows.array(USES).copy()
        uses[spared[spared >= 0]] = bags.MOST_USES + 1
        count = max(2 * needed, len(uses) // _VICTIMS_SHARE)
        least = np.argpartition(uses, count)[:count] if count < len(uses) else np.arange(len(uses))
        least = least[uses[least] <= bags.MOST_USES]
        self._victims = least[np.lexsort((least, uses[least]))]
        self._their_uses = uses[self._victims]
        self._surplus = max(len(least) - len(uses) // _VICTIMS_SHARE, 0)
