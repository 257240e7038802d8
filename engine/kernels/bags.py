"""A lookup where the rows are: pooling them into its bags, and spreading its bags' gradients over them.

A worker that shares a lookup's memory could change it after `check`, so ids are clamped as well. Its offsets must be
this process's own.
"""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.bags import BAD_OFFSETS, GIVES_UP, MOST_USES, READS_FIRST_VALUES, SOUND
from hogwild.engine.calls.faults import BAD_GRADIENT
from hogwild.engine.kernels import index
from hogwild.engine.kernels.drawing import draw_row
from hogwild.engine.kernels.spans import ARRAYS, ROWS_AHEAD, row_offset
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.intrinsics import (
    FLUSH_DENORMALS,
    copy,
    floats,
    in_order,
    mix,
    pointer,
    prefetch,
    swap_float_mode,
    words,
)
from hogwild.engine.llvm.lanes import SPLIT, run_lanes
from hogwild.engine.llvm.vectors import LINE_BYTES, any_nan, load, mul_add, store
from hogwild.protocol.entries import (
    ACTION,
    COUNT,
    HEIGHT,
    IDS,
    NO_TARGET,
    ROWS,
    SOURCE,
    SOURCE_TYPE,
    SPREAD_ROWS,
    STORED,
    TARGET,
    TENSOR,
)
from hogwild.protocol.lookups import MEAN

_LOOKUP = "i8[::1], i8, i8[::1], f4[::1], f4[:, ::1]"  # ids, pooling, offsets, weights and values, in a signature
_MOST_PREFETCHED_BYTES = 512
_SIGHTING = 2  # in uses. A newcomer starts with one more than its victim had, so ranks below a row that is seen again


@kernel("i8(i8[::1], i8[::1], i8, i8)")
def check(ids: Any, offsets: Any, least: int, most: int) -> int:
    for i in range(len(ids)):
        if (ids[i] < least) | (ids[i] > most):
            return i
    start = 0
    for bag in range(len(offsets)):
        if not start <= offsets[bag] <= (len(ids) if bag else 0):
            return BAD_OFFSETS
        start = offsets[bag]
    return SOUND


@helper
def _members(count: int, pooling: int, offsets: Any, bag: int) -> tuple[int, int]:
    if not pooling:
        return bag, bag + 1
    return offsets[bag], offsets[bag + 1] if bag + 1 < len(offsets) else count


@helper
def _weight(pooling: int, weights: Any, member: int, members: int) -> Any:
    if pooling and len(weights):
        return weights[member]
    return np.float32(1 / members) if pooling == MEAN else np.float32(1)


@helper
def _add_line(to: int, row: int, size: int, weight: Any, adds: bool, check: Any) -> Any:
    line = load(np.float32(0), row, size)
    line = mul_add(weight, line, load(np.float32(0), to, size)) if adds else line * weight
    store(to, line, size)
    return check + line * line * 0.0


@helper
def _add_row(to: int, row: int, size: int, weight: Any, adds: bool) -> Any:
    """Or overwrites. The line that it returns has a NaN if the square of any result is not finite."""
    check, whole = load(np.float32(0), 0, 0), size & -LINE_BYTES
    for i in range(0, whole, LINE_BYTES):
        check = _add_line(to + i, row + i, np.int64(LINE_BYTES), weight, adds, check)
    if whole < size:
        check = _add_line(to + whole, row + whole, size - whole, weight, adds, check)
    return check


@stage
def _clear(to: int, size: int) -> None:
    for i in range(0, size, LINE_BYTES):
        store(to + i, load(np.float32(0), 0, 0), min(size - i, LINE_BYTES))


@helper
def _still_hold(stored: Any, ids: Any, slots_at: int, first: int, last: int, evicted: int) -> bool:
    """If not, the slots are found again. `evicted` is the table's count from before they were first found."""
    slots, same = words(slots_at), True
    in_order()
    for i in range(first, last if words(stored[at.HEADER_AT])[at.EVICTED] != evicted else first):
        if slots[i] != index.NO_SLOT and not index.holds(stored, slots[i], ids[i]):
            slots[i], same = index.find(stored, ids[i]), False
    return same


@helper
def _row_at(stored: Any, slot: int) -> int:
    return int(stored[at.WEIGHTS_AT] + row_offset(stored, slot))


@helper
def _pool_in_registers(
    stored: Any, slots: Any, count: int, first: int, last: int, pooling: int, weights: Any, to: int
) -> None:
    """For rows of four whole lines, or a multiple of that, which all have slots."""
    like = np.float32(0)
    for part in range(0, 4 * stored[at.ROW_LENGTH], 4 * LINE_BYTES):
        a = b = c = d = load(like, 0, 0)
        for i in range(first, last):
            row = _row_at(stored, slots[i]) + part
            later = _row_at(stored, slots[min(i + ROWS_AHEAD, count - 1)]) + part
            weight = _weight(pooling, weights, i, last - first)
            prefetch(later), prefetch(later + 64), prefetch(later + 128), prefetch(later + 192)
            a, b = mul_add(weight, load(like, row, 64), a), mul_add(weight, load(like, row + 64, 64), b)
            c, d = mul_add(weight, load(like, row + 128, 64), c), mul_add(weight, load(like, row + 192, 64), d)
        store(to + part, a, 64), store(to + part + 64, b, 64)
        store(to + part + 128, c, 64), store(to + part + 192, d, 64)


@helper
def _pool_in_memory(
    stored: Any, ids: Any, slots: Any, first: int, last: int, pooling: int, weights: Any, to: int, spare_at: int
) -> None:
    """With `spare_at`, an id that has no row is drawn there."""
    size, header, adds = 4 * stored[at.ROW_LENGTH], stored[at.HEADER_AT], False
    for i in range(first, last):
        row, later = _row_at(stored, slots[i]), _row_at(stored, slots[min(i + ROWS_AHEAD, len(ids) - 1)])
        for line in range(0, min(size, _MOST_PREFETCHED_BYTES), LINE_BYTES):
            prefetch(later + line)
        if header and slots[i] == index.NO_SLOT:
            if not spare_at:
                continue
            row = spare_at
            draw_row(row, size, words(header)[at.SEED], floats(header)[at.STD], ids[i])
        _add_row(to, row, size, _weight(pooling, weights, i, last - first), adds)
        adds = True
    if not adds:
        _clear(to, size)


@stage
def _pool_lane(
    stored: Any, ids: Any, pooling: int, offsets: Any, weights: Any, values: Any, slots_at: int, spare_at: int,
    missing: bool, evicted: int, lane: int, lanes: int,
) -> int:  # fmt: skip
    """A fixed table's slots are its ids."""
    size, bag, last_bag = 4 * stored[at.ROW_LENGTH], len(values) * lane // lanes, len(values) * (lane + 1) // lanes
    is_usual = not (missing or size % (4 * LINE_BYTES))
    while bag < last_bag:
        (first, last), to = _members(len(ids), pooling, offsets, bag), np.int64(values.ctypes.data) + bag * size
        for line in range(0, min(size, _MOST_PREFETCHED_BYTES), LINE_BYTES):
            prefetch(to + ROWS_AHEAD * size + line)
        if is_usual:
            _pool_in_registers(stored, words(slots_at), len(ids), first, last, pooling, weights, to)
        else:
            _pool_in_memory(stored, ids, words(slots_at), first, last, pooling, weights, to, spare_at)
        if stored[at.USES_AT] and not _still_hold(stored, ids, slots_at, first, last, evicted):
            is_usual = False
        else:
            bag += 1
    return -1


@helper
def _note_uses(stored: Any, slots: Any, pooling: int, weights: Any, count: int) -> None:
    uses = pointer(np.int32(0), stored[at.USES_AT])
    for i in range(count):
        prefetch(stored[at.USES_AT] + 4 * slots[min(i + ROWS_AHEAD, count - 1)])
        if slots[i] != index.NO_SLOT:
            times = 1 if pooling or not len(weights) or not 1 < weights[i] < MOST_USES else int(weights[i])
            uses[slots[i]] = min(uses[slots[i]] + _SIGHTING * times, MOST_USES)


@kernel(f"b1(i8[:, ::1], i8, {_LOOKUP}, b1, i8, i8[::1], {SPLIT})")
def pool(
    addresses: Any, tensor: int, ids: Any, pooling: int, offsets: Any, weights: Any, values: Any, sees: bool,
    if_missing: int, work: Any, split: Any,
) -> bool:  # fmt: skip
    """False if it has given up. `work` has room for a word an id, and a row."""
    stored, slots_at, spare_at, missing = addresses[tensor], np.int64(ids.ctypes.data), np.int64(0), False
    evicted = 0
    if stored[at.HEADER_AT]:
        slots_at, evicted = np.int64(work.ctypes.data), words(stored[at.HEADER_AT])[at.EVICTED]
        in_order()
        missing = index.find_in_lanes(stored, np.int64(ids.ctypes.data), slots_at, len(ids), split)
        if missing and if_missing == GIVES_UP:
            return False
        if sees and stored[at.USES_AT]:
            _note_uses(stored, work, pooling, weights, len(ids))
        if missing and if_missing == READS_FIRST_VALUES:
            spare_at, split = slots_at + 8 * len(ids), (1, 1, 0)
    run_lanes(split, _pool_lane, (stored, ids, pooling, offsets, weights, values, slots_at, spare_at, missing, evicted))
    if stored[at.USES_AT] and if_missing == GIVES_UP and words(stored[at.HEADER_AT])[at.EVICTED] != evicted:
        for i in range(len(ids)):
            if work[i] == index.NO_SLOT:  # it has just been evicted
                return False
    return True


@kernel("void(f4[:, :], f4[:, ::1])")
def gather(rows: Any, into: Any) -> None:
    """Copies contiguous rows that lie far apart, as a slice of a concatenation's gradient does."""
    size, source, target = 4 * rows.shape[1], np.int64(rows.ctypes.data), np.int64(into.ctypes.data)
    for row in range(len(rows)):
        for line in range(0, min(size, _MOST_PREFETCHED_BYTES), LINE_BYTES):
            prefetch(source + (row + ROWS_AHEAD) * rows.strides[0] + line)
            prefetch(target + (row + ROWS_AHEAD) * size + line)
        copy(target + row * size, source + row * rows.strides[0], size)


@stage
def _group(ids: Any, work: Any) -> int:
    """Leaves in `work` the place of each id among the distinct ones, and then those, in the order that they came."""
    count, bits, distinct = len(ids), 4, 0
    while 1 << bits < 4 * count:
        bits += 1
    places, found = words(np.int64(work.ctypes.data)), words(np.int64(work.ctypes.data) + 8 * count)
    cells_at, mask = np.int64(work.ctypes.data) + 16 * count, (1 << bits) - 1
    cells = index.cells_at(cells_at)
    _clear(cells_at, 4 << bits)
    for i in range(count):
        id_ = ids[i]
        position = mix(id_) >> 64 - bits & mask
        while cells[position] and found[np.int64(cells[position]) - 1] != id_:
            position = position + 1 & mask
        if not cells[position]:
            found[distinct], distinct = id_, distinct + 1
            cells[position] = distinct
        places[i] = np.int64(cells[position]) - 1
    return distinct


@kernel("i8(i8[::1], i8[::1])")
def group(ids: Any, work: Any) -> int:
    """`work` has room for six words an id, and eight more."""
    return int(_group(ids, work))


@stage
def _add_up(
    places: Any, count: int, pooling: int, offsets: Any, weights: Any, values: Any, sums_at: int, origins_at: int,
    shared: int,
) -> bool:  # fmt: skip
    """Leaves at `origins_at` which row of the sums is each distinct id's. Returns whether all can be squared.

    With `shared` rows, one for each bag, an id gets a row of its own only if it comes again.
    """
    size, origins, begun, used, check = 4 * values.shape[1], words(origins_at), 0, shared, load(np.float32(0), 0, 0)
    float_mode, one = swap_float_mode(FLUSH_DENORMALS), np.float32(1)
    for bag in range(len(values)):
        (first, last), row = _members(count, pooling, offsets, bag), np.int64(values.ctypes.data) + bag * size
        if shared and first < last:
            weight = _weight(pooling, weights, first, last - first)
            check = check + _add_row(sums_at + bag * size, row, size, weight, np.bool_(False))
        for i in range(first, last):
            place = places[i]
            adds, begun = place < begun, max(begun, place + 1)
            if shared and not adds:
                origins[place] = bag
                continue
            if not adds or origins[place] < shared:
                if adds:
                    _add_row(sums_at + used * size, sums_at + origins[place] * size, size, one, np.bool_(False))
                origins[place], used = used, used + 1
            to = sums_at + origins[place] * size
            check = check + _add_row(to, row, size, _weight(pooling, weights, i, last - first), adds)
    swap_float_mode(float_mode)
    return not any_nan(check)


@kernel("b1(i8[::1], i8, i8[::1], f4[::1], f4[:, ::1], f4[:, ::1], i8[::1])")
def add_up(places: Any, pooling: int, offsets: Any, weights: Any, values: Any, sums: Any, work: Any) -> bool:
    """`sums` gets a row for each distinct id, and `work` has a word for each."""
    sums_at, origins_at = np.int64(sums.ctypes.data), np.int64(work.ctypes.data)
    return bool(_add_up(places, len(places), pooling, offsets, weights, values, sums_at, origins_at, np.int64(0)))


@kernel(f"UniTuple(i8, 2)({ARRAYS}, i8, i8, {_LOOKUP}, i8[::1], i8, i8, {SPLIT})")
def spread(
    addresses: Any, entries: Any, source: int, tensor: int, ids: Any, pooling: int, offsets: Any, weights: Any,
    values: Any, work: Any, start: int, end: int, split: Any,
) -> tuple[int, int]:  # fmt: skip
    """Makes a gradient into its tensor's entry: the distinct ids, their slots, the origins of their sums, and the sums.

    They are written from the address `start`, unless they could pass `end`. Returns the fault, and where they end.
    """
    stored, number, count = addresses[tensor], 0, len(ids)
    while entries[number, TENSOR] != tensor or entries[number, ACTION] < 0:
        number += 1
    rows = _group(ids, work) if len(values) else 0
    shared = len(values) if pooling and not len(weights) and len(values) < rows else 0
    sums_at = start + 24 * rows + LINE_BYTES - 1 & -LINE_BYTES
    needed = sums_at + (shared + min(rows, count - rows) if shared else rows) * 4 * stored[at.ROW_LENGTH] + 7 & -8
    if needed > end:
        return -1, needed
    for row in range(rows):
        words(start)[row] = work[count + row]
    if not _add_up(work, count, pooling, offsets, weights, values, sums_at, start + 16 * rows, shared):
        return 4 * number + BAD_GRADIENT, needed
    if stored[at.HEADER_AT]:
        index.find_in_lanes(stored, start, start + 8 * rows, rows, split)
    entry = entries[number]
    entry[ROWS], entry[COUNT], entry[HEIGHT], entry[TARGET] = rows, rows * stored[at.ROW_LENGTH], SPREAD_ROWS, NO_TARGET
    entry[IDS], entry[SOURCE], entry[SOURCE_TYPE] = start - source, sums_at - source, STORED
    return -1, needed
