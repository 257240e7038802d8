"""A lookup where the rows are: checking it, and pooling them into its bags.

A worker that shares a lookup's memory could change it after `check`, so ids are clamped as well. Its offsets must be
this process's own.
"""

from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.bags import BAD_OFFSETS, GIVES_UP, MOST_USES, READS_FIRST_VALUES, SOUND
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import (
    copy,
    fence,
    floats,
    pointer,
    prefetch,
    words,
)
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, load, mul_add, store
from hogwild.engine.kernels import index
from hogwild.engine.kernels.pooled import LOOKUP, add_row, clear, members, prefetch_row, weight_of
from hogwild.engine.kernels.scatter_gradients import add_up, gather, group, scatter  # noqa: F401 (they belong to this unit)
from hogwild.engine.kernels.spans import ROWS_AHEAD, RowRange, local_row, row_range
from hogwild.engine.kernels.table_init import init_row

_USES_PER_LOOKUP = (
    2  # in uses. A newcomer starts with one more than its victim had, so ranks below a row that is seen again
)


class _Rows(NamedTuple):
    """Where a table lies."""

    start: int
    size: int  # of one, in bytes
    shard_rows: RowRange


@helper
def _first_outside(ids: Any, least: int, most: int) -> int:
    for i in range(len(ids)):
        if (ids[i] < least) | (ids[i] > most):
            return i
    return SOUND


@kernel("i8(i8, i8[::1], i8, i8)")
def take_ids(source: int, ids: Any, least: int, most: int) -> int:
    """Copies them from an address, and then checks them."""
    copy(np.int64(ids.ctypes.data), source, 8 * len(ids))
    return int(_first_outside(ids, least, most))


@kernel("i8(i8[::1], i8[::1], i8, i8)")
def check(ids: Any, offsets: Any, least: int, most: int) -> int:
    position: int = _first_outside(ids, least, most)
    if position != SOUND:
        return position
    start = 0
    for bag in range(len(offsets)):
        if not start <= offsets[bag] <= (len(ids) if bag else 0):
            return BAD_OFFSETS
        start = offsets[bag]
    return SOUND


@helper
def _still_hold(descriptor: Any, ids: Any, slots_at: int, first: int, last: int, evicted: int) -> bool:
    """If not, the slots are found again. `evicted` is the table's count from before they were first found."""
    slots, same = words(slots_at), True
    fence()
    for i in range(first, last if words(descriptor[at.HEADER_AT])[at.EVICTED] != evicted else first):
        if slots[i] != index.NO_SLOT and not index.holds(descriptor, slots[i], ids[i]):
            slots[i], same = index.find(descriptor, ids[i]), False
    return same


@helper
def _row_at(rows: _Rows, slot: int) -> int:
    return int(rows.start + local_row(rows.shard_rows, slot) * rows.size)


@helper
def _pool_in_registers(
    rows: _Rows, slots: Any, count: int, first: int, last: int, pooling: int, weights: Any, to: int
) -> None:
    """For rows of four whole lines, or a multiple of that, which all have slots."""
    like = np.float32(0)
    for part in range(0, rows.size, 4 * LINE_BYTES):
        a = b = c = d = load(like, 0, 0)
        for i in range(first, last):
            row = _row_at(rows, slots[i]) + part
            later = _row_at(rows, slots[min(i + ROWS_AHEAD, count - 1)]) + part
            weight = weight_of(pooling, weights, i, last - first)
            prefetch(later), prefetch(later + 64), prefetch(later + 128), prefetch(later + 192)
            a, b = mul_add(weight, load(like, row, 64), a), mul_add(weight, load(like, row + 64, 64), b)
            c, d = mul_add(weight, load(like, row + 128, 64), c), mul_add(weight, load(like, row + 192, 64), d)
        store(to + part, a, 64), store(to + part + 64, b, 64)
        store(to + part + 128, c, 64), store(to + part + 192, d, 64)


@helper
def _pool_in_memory(
    rows: _Rows, header: int, ids: Any, slots: Any, first: int, last: int, pooling: int, weights: Any, to: int,
    spare_at: int,
) -> None:  # fmt: skip
    """With `spare_at`, an id that has no row is drawn there."""
    size, adds = rows.size, False
    for i in range(first, last):
        row, later = _row_at(rows, slots[i]), _row_at(rows, slots[min(i + ROWS_AHEAD, len(ids) - 1)])
        prefetch_row(later, size)
        if header and slots[i] == index.NO_SLOT:
            if not spare_at:
                continue
            row = spare_at
            init_row(row, size, words(header)[at.SEED], floats(header)[at.STD], ids[i])
        add_row(to, row, size, weight_of(pooling, weights, i, last - first), adds)
        adds = True
    if not adds:
        clear(to, size)


@noinline
def _pool_lane(
    descriptor: Any, ids: Any, pooling: int, offsets: Any, weights: Any, values: Any, slots_at: int, spare_at: int,
    missing: bool, evicted: int, lane: int, lanes: int,
) -> int:  # fmt: skip
    """A fixed table's slots are its ids."""
    size, bag, last_bag = 4 * descriptor[at.ROW_LENGTH], len(values) * lane // lanes, len(values) * (lane + 1) // lanes
    rows = _Rows(descriptor[at.WEIGHTS_AT], size, row_range(descriptor))
    is_usual = not (missing or size % (4 * LINE_BYTES))
    while bag < last_bag:
        (first, last), to = members(len(ids), pooling, offsets, bag), np.int64(values.ctypes.data) + bag * size
        prefetch_row(to + ROWS_AHEAD * size, size)
        if is_usual:
            _pool_in_registers(rows, words(slots_at), len(ids), first, last, pooling, weights, to)
        else:
            _pool_in_memory(
                rows, descriptor[at.HEADER_AT], ids, words(slots_at), first, last, pooling, weights, to, spare_at
            )
        if descriptor[at.USES_AT] and not _still_hold(descriptor, ids, slots_at, first, last, evicted):
            is_usual = False
        else:
            bag += 1
    return -1


@helper
def _note_uses(descriptor: Any, slots: Any, pooling: int, weights: Any, count: int) -> None:
    uses = pointer(np.int32(0), descriptor[at.USES_AT])
    for i in range(count):
        prefetch(descriptor[at.USES_AT] + 4 * slots[min(i + ROWS_AHEAD, count - 1)])
        if slots[i] != index.NO_SLOT:
            times = 1 if pooling or not len(weights) or not 1 < weights[i] < MOST_USES else int(weights[i])
            uses[slots[i]] = min(uses[slots[i]] + _USES_PER_LOOKUP * times, MOST_USES)


@kernel(f"b1(i8[:, ::1], i8, {LOOKUP}, b1, i8, i8[::1], {SPLIT})")
def pool(
    addresses: Any, tensor: int, ids: Any, pooling: int, offsets: Any, weights: Any, values: Any, sees: bool,
    if_missing: int, work: Any, split: Any,
) -> bool:  # fmt: skip
    """False if it has given up. `work` has room for a word an id, and a row."""
    descriptor, slots_at, spare_at, missing = addresses[tensor], np.int64(ids.ctypes.data), np.int64(0), False
    evicted = 0
    if descriptor[at.HEADER_AT]:
        slots_at, evicted = np.int64(work.ctypes.data), words(descriptor[at.HEADER_AT])[at.EVICTED]
        fence()
        missing = index.find_in_lanes(descriptor, np.int64(ids.ctypes.data), slots_at, len(ids), split)
        if missing and if_missing == GIVES_UP:
            return False
        if sees and descriptor[at.USES_AT]:
            _note_uses(descriptor, work, pooling, weights, len(ids))
        if missing and if_missing == READS_FIRST_VALUES:
            spare_at, split = slots_at + 8 * len(ids), (1, 1, 0)
    run_lanes(
        split, _pool_lane, (descriptor, ids, pooling, offsets, weights, values, slots_at, spare_at, missing, evicted)
    )
    if descriptor[at.USES_AT] and if_missing == GIVES_UP and words(descriptor[at.HEADER_AT])[at.EVICTED] != evicted:
        for i in range(len(ids)):
            if work[i] == index.NO_SLOT:  # it has just been evicted
                return False
    return True
