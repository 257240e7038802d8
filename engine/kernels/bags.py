"""Checks a lookup, and pools a table's rows into its bags.

A worker that shares a lookup's memory could change it after `check`, so ids are clamped as well. The offsets are
not, so they must be in this process's private memory.
"""

from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Addresses,
    Int64s,
)
from hogwild.engine.calls.bags import BAD_OFFSETS, GIVES_UP, MOST_USES, READS_FIRST_VALUES, VALID, LookupArgs
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import (
    address_of,
    copy,
    fence,
    fetch_add,
    floats,
    pointer,
    prefetch,
    words,
)
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, load, mul_add, store
from hogwild.engine.kernels import index, marks
from hogwild.engine.kernels.pooled import add_row, clear, members, prefetch_row, weight_of
from hogwild.engine.kernels.scatter_gradients import (  # noqa: F401 (part of this unit)
    add_up,
    gather,
    group,
    list_gradient,
    scatter,
)
from hogwild.engine.kernels.spans import ROWS_AHEAD, RowRange, local_row, row_range
from hogwild.engine.kernels.table_init import init_row
from hogwild.protocol.lookups import SEE

# A new row starts with one more use than the row that it evicted, so it ranks below an old row that is used again.
_USES_PER_LOOKUP = 2


class _Rows(NamedTuple):
    """Where the rows of a lookup's ids lie."""

    start: int  # of the table's weights
    size: int  # of a row, in bytes
    shard_rows: RowRange
    slots_at: int  # a word for each id. A fixed table's slots are its ids
    header_at: int  # zero for a fixed table
    spare_at: int  # if set, an id that has no row is given its initial values here


class _Search(NamedTuple):
    """For the slots of a keyed table's ids."""

    is_due: bool  # each lane has yet to find its own
    has_missed: bool
    gives_up: bool
    reassigned: int  # the table's count from before it began


@helper
def _first_outside(ids: Any, least: int, most: int) -> int:
    for i in range(len(ids)):
        if (ids[i] < least) | (ids[i] > most):
            return i
    return VALID


@kernel
def take_ids(source: int, ids: Int64s, least: int, most: int) -> int:
    """Fills `ids` from the address `source`, and checks them as `check` does."""
    copy(address_of(ids), source, 8 * len(ids))
    return int(_first_outside(ids, least, most))


@kernel
def check(ids: Int64s, offsets: Int64s, least: int, most: int) -> int:
    """Returns VALID, BAD_OFFSETS, or the position of an id that is out of range."""
    position: int = _first_outside(ids, least, most)
    if position != VALID:
        return position
    start = 0
    for bag in range(len(offsets)):
        if not start <= offsets[bag] <= (len(ids) if bag else 0):
            return BAD_OFFSETS
        start = offsets[bag]
    return VALID


@helper
def _still_hold(descriptor: Any, ids: Any, slots_at: int, first: int, last: int, reassigned: int) -> bool:
    """Whether the slots still belong to their ids. Any that does not is looked up again.

    `reassigned` is the table's count from before the slots were first found.
    """
    slots, same = words(slots_at), True
    fence()
    for i in range(first, last if words(descriptor[at.HEADER_AT])[at.REASSIGNED] != reassigned else first):
        if slots[i] != index.NO_SLOT and not index.holds(descriptor, slots[i], ids[i]):
            slots[i], same = index.find(descriptor, ids[i]), False
    return same


@helper
def _row_at(rows: _Rows, slot: int) -> int:
    return int(rows.start + local_row(rows.shard_rows, slot) * rows.size)


@helper
def _pool_in_registers(rows: _Rows, lookup: LookupArgs, first: int, last: int, to: int) -> None:
    """Pools one bag. Its rows must all exist, and be a multiple of four cache lines long."""
    like, slots, count = np.float32(0), words(rows.slots_at), len(lookup.ids)
    for part in range(0, rows.size, 4 * LINE_BYTES):
        a = b = c = d = load(like, 0, 0)
        for i in range(first, last):
            row = _row_at(rows, slots[i]) + part
            later = _row_at(rows, slots[min(i + ROWS_AHEAD, count - 1)]) + part
            weight = weight_of(lookup, i, last - first)
            prefetch(later), prefetch(later + 64), prefetch(later + 128), prefetch(later + 192)
            a, b = mul_add(weight, load(like, row, 64), a), mul_add(weight, load(like, row + 64, 64), b)
            c, d = mul_add(weight, load(like, row + 128, 64), c), mul_add(weight, load(like, row + 192, 64), d)
        store(to + part, a, 64), store(to + part + 64, b, 64)
        store(to + part + 128, c, 64), store(to + part + 192, d, 64)


@helper
def _pool_in_memory(rows: _Rows, lookup: LookupArgs, first: int, last: int, to: int) -> None:
    """Pools one bag, of any rows."""
    ids, slots, header, size, adds = lookup.ids, words(rows.slots_at), rows.header_at, rows.size, False
    for i in range(first, last):
        row, later = _row_at(rows, slots[i]), _row_at(rows, slots[min(i + ROWS_AHEAD, len(ids) - 1)])
        prefetch_row(later, size)
        if header and slots[i] == index.NO_SLOT:
            if not rows.spare_at:
                continue
            row = rows.spare_at
            init_row(row, size, words(header)[at.SEED], floats(header)[at.STD], ids[i])
        add_row(to, row, size, weight_of(lookup, i, last - first), adds)
        adds = True
    if not adds:
        clear(to, size)


@noinline
def _pool_lane(descriptor: Any, rows: _Rows, lookup: LookupArgs, search: _Search, lane: int, lanes: int) -> int:
    """Returns 0 if an id has no row, or else -1."""
    size, bags, missing, reassigned = rows.size, len(lookup.values), search.has_missed, search.reassigned
    bag, last_bag = bags * lane // lanes, bags * (lane + 1) // lanes
    if bag == last_bag:
        return -1
    start, stop = members(lookup, bag)[0], members(lookup, last_bag - 1)[1]
    if search.is_due:
        ids_at, slots_at = address_of(lookup.ids) + 8 * start, rows.slots_at + 8 * start
        missing = index.find_all(descriptor, ids_at, slots_at, stop - start) > 0
    if missing and search.gives_up:
        return 0
    is_usual = not (missing or size % (4 * LINE_BYTES))
    for i in range(start, min(start + ROWS_AHEAD, stop)):  # those that the loop's own prefetching misses
        prefetch_row(_row_at(rows, words(rows.slots_at)[i]), size)
    while bag < last_bag:
        (first, last), to = members(lookup, bag), address_of(lookup.values) + bag * size
        prefetch_row(to + ROWS_AHEAD * size, size)
        if is_usual:
            _pool_in_registers(rows, lookup, first, last, to)
        else:
            _pool_in_memory(rows, lookup, first, last, to)
        if rows.header_at and not _still_hold(descriptor, lookup.ids, rows.slots_at, first, last, reassigned):
            is_usual = False  # and the bag is pooled again
        else:
            bag += 1
    return 0 if missing else -1


@helper
def _occurrences(lookup: LookupArgs, i: int) -> int:
    weights = lookup.weights
    return 1 if lookup.pooling or not len(weights) or not 1 < weights[i] < MOST_USES else int(weights[i])


@helper
def _note_uses(descriptor: Any, slots: Any, lookup: LookupArgs) -> None:
    uses, count = pointer(np.int32(0), descriptor[at.USES_AT]), len(lookup.ids)
    for i in range(count):
        prefetch(descriptor[at.USES_AT] + 4 * slots[min(i + ROWS_AHEAD, count - 1)])
        if slots[i] != index.NO_SLOT:
            uses[slots[i]] = min(uses[slots[i]] + _USES_PER_LOOKUP * _occurrences(lookup, i), MOST_USES)


@helper
def _note_last_use(descriptor: Any, slots: Any, count: int) -> None:
    last_used, step = pointer(np.int32(0), descriptor[at.LAST_USED_AT]), index.step_of(descriptor)
    for i in range(count):
        prefetch(descriptor[at.LAST_USED_AT] + 4 * slots[min(i + ROWS_AHEAD, count - 1)])
        if slots[i] != index.NO_SLOT:
            last_used[slots[i]] = step


@helper
def _count_ids(header_at: int, slots: Any, lookup: LookupArgs, missing: bool) -> None:
    total, unknown = len(lookup.ids), 0
    for i in range(total if missing or (len(lookup.weights) and not lookup.pooling) else 0):
        times = _occurrences(lookup, i)
        total, unknown = total + times - 1, unknown + times * (slots[i] == index.NO_SLOT)
    fetch_add(header_at + 8 * at.LOOKED_UP, total)
    if unknown:
        fetch_add(header_at + 8 * at.UNKNOWN, unknown)


@kernel
def list_missing(ids: Int64s, slots: Int64s, into: Int64s) -> int:
    """Lists the ids that `pool` found no slot for, as far as they fit. Returns how many there are."""
    count = 0
    for i in range(len(ids)):
        if slots[i] == index.NO_SLOT:
            if count < len(into):
                into[count] = ids[i]
            count += 1
    return count


@kernel
def pool(addresses: Addresses, lookup: LookupArgs, work: Int64s, split: Split, if_missing: int) -> bool:
    """Fills the lookup's values. False if it has given up.

    For a keyed table, `work` gets each id's slot, and then the table's REASSIGNED from before those were found. If that
    word is already right, it searches only for the ids that had no row. Room for a row follows.
    """
    descriptor, ids_at, count = addresses[lookup.tensor], address_of(lookup.ids), len(lookup.ids)
    header_at, slots_at, spare_at, missing, reassigned = descriptor[at.HEADER_AT], ids_at, 0, False, 0
    lanes_search = False
    if header_at:
        slots_at, reassigned = address_of(work), words(header_at)[at.REASSIGNED]
        notes_uses = lookup.kind == SEE and descriptor[at.USES_AT] | descriptor[at.LAST_USED_AT] != 0
        fence()
        if work[count] == reassigned:
            missing = index.find_rest(descriptor, ids_at, slots_at, count)
        elif notes_uses or if_missing == READS_FIRST_VALUES or not len(lookup.values):
            missing = index.find_in_lanes(descriptor, ids_at, slots_at, count, split)
        else:
            lanes_search = True  # so the threads meet once, not twice
        work[count] = reassigned
        if missing and if_missing == GIVES_UP:
            return False
        if lookup.kind == SEE and descriptor[at.USES_AT]:
            _note_uses(descriptor, work, lookup)
        if lookup.kind == SEE and descriptor[at.LAST_USED_AT]:
            _note_last_use(descriptor, work, count)
        if notes_uses:  # which saves keep
            marks.mark_rows(descriptor, words(slots_at), count)
        if missing and if_missing == READS_FIRST_VALUES:
            spare_at, split = slots_at + 8 * (count + 1), ALONE  # there is only one spare row
    rows = _Rows(
        start=descriptor[at.WEIGHTS_AT], size=4 * descriptor[at.ROW_LENGTH], shard_rows=row_range(descriptor),
        slots_at=slots_at, header_at=header_at, spare_at=spare_at,
    )  # fmt: skip
    search = _Search(is_due=lanes_search, has_missed=missing, gives_up=if_missing == GIVES_UP, reassigned=reassigned)
    missing = run_lanes(split, _pool_lane, (descriptor, rows, lookup, search)) == 0 or missing
    if missing and if_missing == GIVES_UP:
        return False
    if header_at and if_missing == GIVES_UP and words(header_at)[at.REASSIGNED] != reassigned:
        for i in range(count):
            if work[i] == index.NO_SLOT:  # it has just been removed
                return False
    if header_at and (lookup.kind != SEE or if_missing == GIVES_UP):  # the server counts those that it admits
        _count_ids(header_at, work, lookup, missing)
    return True
