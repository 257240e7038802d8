"""Giving a keyed table's new ids their rows, and choosing which to evict for them.

A row's *uses* are counted as in Space-Saving (Metwally et al. 2005): a new row starts from its victim's count. So
a row that is no longer used is overtaken in the end, and no clock is needed.
"""

import logging

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import admission, bags
from hogwild.engine.keyed import USES
from hogwild.engine.lookups import grouped
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.engine.new_ids import needs_only_new_ids
from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError
from hogwild.protocol.lookups import FREE_ID, Lookup
from hogwild.protocol.rows import check_not_reserved
from hogwild.protocol.shortage import shortage
from hogwild.server.changes import ChangeRecord
from hogwild.server.tables.slots import Slots
from hogwild.server.tables.unknown import UnknownIds
from hogwild.server.tables.waiting import WaitingIds

log = logging.getLogger("hogwild")

_VICTIMS_SHARE = 16  # choosing them reads every row's uses, so a sixteenth are chosen at once
_MOST_CHOICES = 3  # for one lookup. Other workers may use a victim after it is chosen


class Admission:
    """The caller must hold the model's `growing` lock."""

    def __init__(self, allocator: Allocator, shared: SharedModel, record: ChangeRecord, index: int) -> None:
        self._shared, self._index = shared, index
        self.slots = Slots(allocator, shared, record, index)
        self.waiting = WaitingIds(allocator, shared.folder / f"waiting-{index}", self.slots.purpose)
        self.unknown = UnknownIds(self.slots.rows.header)
        self._victims, self._their_uses = np.zeros(0, np.int64), np.zeros(0, np.int32)  # the least used first
        self._surplus = 0  # how many at the end of those were chosen for one large lookup, and are dropped after it
        self._has_warned = False
        self.turned_away = 0  # since this server started
        self.shortage: str | None = None  # why, until the table next gains rows

    def admit(self, lookup: Lookup, counts: bool) -> bool:
        """Gives rows to the lookup's new ids. False if memory is short. `counts` is false on a retry."""
        self.slots.expire(besides=lookup.ids)
        missing = self.slots.find(lookup.ids) < 0
        ids, places = grouped(lookup.ids[missing])
        check_not_reserved(self._shared.spec.tensors[self._index], ids)
        times = None if lookup.pooling or not len(lookup.weights) else np.nan_to_num(lookup.weights)
        self.unknown.note(missing, times)
        try:
            if self.slots.options.min_count == 1:
                self._give_rows(ids, lookup.ids)
            else:
                sightings = np.bincount(places, None if times is None else times[missing], len(ids))
                self._count(ids, sightings.clip(1, bags.MOST_USES).astype(np.int64) * counts, lookup.ids)
        except (LimitError, OSError, MemoryError) as error:
            if not (lack := error if isinstance(error, LimitError) else shortage(error, "the server")):
                raise
            was_short, self.turned_away = self.shortage, self.turned_away + len(ids)
            self.shortage = f"new ids are being turned away, and read as zeros. Known ids still train. {lack}"
            if not was_short:
                log.error("%s", self.shortage)
            return False
        return True

    def admit_at_once(self, ids: np.ndarray) -> bool:
        """As `admit`, given only the ids that had no row. It does nothing unless that is simple and quick."""
        slots = self.slots
        if (
            self.shortage
            or FREE_ID in ids
            or not (needs_only_new_ids(slots.options) and slots.can_add_quickly(len(ids)))
        ):
            return False
        try:
            slots.add_missing(ids)
        except (LimitError, OSError, MemoryError):  # which `admit` will report
            return False
        self.unknown.note_admitted(len(ids))
        return True

    def _count(self, ids: np.ndarray, sightings: np.ndarray, in_use: np.ndarray) -> None:
        seen = self.waiting.counts(ids) + sightings
        ready = seen >= self.slots.options.min_count
        self.waiting.reserve(int(np.count_nonzero(~ready)))
        self._give_rows(ids[ready], in_use)
        self.waiting.note(ids, np.where(ready, 0, seen))
        self.waiting.tidy(len(self.slots))

    def _give_rows(self, ids: np.ndarray, in_use: np.ndarray) -> None:
        slots = self.slots
        room = max(slots.limit - len(slots), 0)
        if len(ids) > room and not slots.options.max_rows:
            raise LimitError(f"{slots.purpose} is limited to {limits.KEYED_ROWS:,} rows on a shard; add shards")
        if slots.add(ids[:room]):
            self.shortage = None
        if len(ids) > room:
            self._evict_for(ids[room:], in_use)

    def _evict_for(self, ids: np.ndarray, in_use: np.ndarray) -> None:
        slots, choices = self.slots, 0
        spared = slots.find(in_use)
        while len(ids) and (len(self._victims) or choices < _MOST_CHOICES):
            if not len(self._victims):
                self._choose_victims(len(ids), spared := slots.find(in_use))
                choices += 1
            victims, uses = self._victims[: len(ids)], self._their_uses[: min(len(ids), len(self._victims))]
            self._victims, self._their_uses = self._victims[len(ids) :], self._their_uses[len(ids) :]
            idle = ~np.isin(victims, spared)
            slots.note_reassigned(victims)
            placed = admission.replace(
                slots.descriptor, tensor=self._index, control=self._shared.control.address, ids=ids,
                victims=victims[idle], their_uses=uses[idle],
            )  # fmt: skip
            ids = ids[placed:]
        self._victims = self._victims[: max(len(self._victims) - self._surplus, 0)]
        self._surplus = 0
        slots.rows.header[at.EVICTED] += len(ids)  # as if they had been admitted and then evicted
        if len(ids) and not self._has_warned:
            self._has_warned = True
            log.warning("one call of %s has more ids than max_rows has room for; the rest do not train", slots.purpose)

    def _choose_victims(self, needed: int, spared: np.ndarray) -> None:
        rows = self.slots.rows
        if (floor := rows.header[at.USES_FLOOR]) > bags.MOST_USES // 2:
            rows.header[at.USES_FLOOR] = 0
            rows.array(USES)[:] = (rows.array(USES) - floor).clip(0)
            self._shared.mark(self._index)
        self._victims, self._their_uses = self.slots.least_used(max(2 * needed, len(rows) // _VICTIMS_SHARE), spared)
        self._surplus = max(len(self._victims) - len(rows) // _VICTIMS_SHARE, 0)
