"""A lookup's gradient: copying it, and summing it for each distinct id. These kernels are compiled with `bags`."""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.faults import BAD_GRADIENT
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import (
    FLUSH_DENORMALS,
    copy,
    mix,
    swap_float_mode,
    words,
)
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, any_nan, load
from hogwild.engine.kernels import index
from hogwild.engine.kernels.pooled import LOOKUP, add_row, clear, members, prefetch_row, weight_of
from hogwild.engine.kernels.spans import ARRAYS, ROWS_AHEAD
from hogwild.protocol.entries import (
    ACTION,
    COUNT,
    HEIGHT,
    IDS,
    NO_TARGET,
    ROWS,
    SCATTERED_ROWS,
    SOURCE,
    SOURCE_TYPE,
    STORED,
    TARGET,
    TENSOR,
)


@noinline
def _gather_lane(source: int, stride: int, into: Any, lane: int, lanes: int) -> int:
    size, target = 4 * into.shape[1], np.int64(into.ctypes.data)
    for row in range(len(into) * lane // lanes, len(into) * (lane + 1) // lanes):
        prefetch_row(source + (row + ROWS_AHEAD) * stride, size)
        prefetch_row(target + (row + ROWS_AHEAD) * size, size)
        copy(target + row * size, source + row * stride, size)
    return -1


@kernel(f"void(i8, i8, f4[:, ::1], {SPLIT})")
def gather(source: int, stride: int, into: Any, split: Any) -> None:
    """Copies contiguous rows that lie `stride` bytes apart, as a slice of a concatenation's gradient does."""
    run_lanes(split, _gather_lane, (source, stride, into))


@noinline
def _group(ids: Any, work: Any) -> int:
    """Leaves in `work` the place of each id among the distinct ones, and then those, in the order that they came."""
    count, bits, distinct = len(ids), 4, 0
    while 1 << bits < 4 * count:
        bits += 1
    places, found = words(np.int64(work.ctypes.data)), words(np.int64(work.ctypes.data) + 8 * count)
    cells_at, mask = np.int64(work.ctypes.data) + 16 * count, (1 << bits) - 1
    cells = index.cells_at(cells_at)
    clear(cells_at, 4 << bits)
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


@helper
def _place_sums(places: Any, count: int, offsets: Any, origins: Any, shared: int) -> int:
    """With a row for each of `shared` bags, an id gets its own only if it comes again. Returns how many there are."""
    begun, used = 0, shared
    for bag in range(shared):
        first, last = members(count, np.int64(1), offsets, bag)
        for i in range(first, last):
            if places[i] == begun:
                origins[begun], begun = bag, begun + 1
            elif origins[places[i]] < shared:
                origins[places[i]], used = used, used + 1
    return used


@noinline
def _add_up_lane(
    places_at: int, count: int, pooling: int, offsets: Any, weights: Any, values: Any, sums_at: int, origins_at: int,
    shared: int, used: int, lane: int, lanes: int,
) -> int:  # fmt: skip
    """A lane has a part of the sums, and adds to each in the ids' order. So the result is the same for any lanes."""
    size, places, origins, begun = 4 * values.shape[1], words(places_at), words(origins_at), 0
    low, high = shared + (used - shared) * lane // lanes, shared + (used - shared) * (lane + 1) // lanes
    first_shared, last_shared = shared * lane // lanes, shared * (lane + 1) // lanes
    float_mode, check = swap_float_mode(FLUSH_DENORMALS), load(np.float32(0), 0, 0)
    for bag in range(len(values)):
        (first, last), row = members(count, pooling, offsets, bag), np.int64(values.ctypes.data) + bag * size
        if first_shared <= bag < last_shared and first < last:
            weight = weight_of(pooling, weights, first, last - first)
            check = check + add_row(sums_at + bag * size, row, size, weight, np.bool_(False))
        for i in range(first, last):
            place = places[i]
            adds, begun = place < begun, max(begun, place + 1)
            if low <= origins[place] < high:
                to = sums_at + origins[place] * size
                prefetch_row(row + ROWS_AHEAD * size, size)
                prefetch_row(to + ROWS_AHEAD * size, size)
                check = check + add_row(to, row, size, weight_of(pooling, weights, i, last - first), adds)
    swap_float_mode(float_mode)
    return 0 if any_nan(check) else -1


@noinline
def _add_up(
    places: Any, count: int, rows: int, pooling: int, offsets: Any, weights: Any, values: Any, sums_at: int,
    origins_at: int, shared: int, split: Any,
) -> bool:  # fmt: skip
    """Leaves at `origins_at` which row of the sums is each distinct id's. Returns whether all can be squared."""
    origins, places_at = words(origins_at), np.int64(places.ctypes.data)
    for row in range(0 if shared else rows):
        origins[row] = row
    used = _place_sums(places, count, offsets, origins, shared) if shared else rows
    job = places_at, count, pooling, offsets, weights, values, sums_at, origins_at, shared, used
    return bool(run_lanes(split, _add_up_lane, job) == -1)


@kernel(f"b1(i8[::1], i8, i8[::1], f4[::1], f4[:, ::1], f4[:, ::1], i8[::1], {SPLIT})")
def add_up(
    places: Any, pooling: int, offsets: Any, weights: Any, values: Any, sums: Any, work: Any, split: Any
) -> bool:
    """`sums` gets a row for each distinct id, and `work` has a word for each."""
    to = np.int64(sums.ctypes.data), np.int64(work.ctypes.data), np.int64(0)
    return bool(_add_up(places, len(places), len(sums), pooling, offsets, weights, values, *to, split))


@kernel(f"UniTuple(i8, 2)({ARRAYS}, i8, i8, {LOOKUP}, i8[::1], i8, i8, {SPLIT})")
def scatter(
    addresses: Any, entries: Any, source: int, tensor: int, ids: Any, pooling: int, offsets: Any, weights: Any,
    values: Any, work: Any, start: int, end: int, split: Any,
) -> tuple[int, int]:  # fmt: skip
    """Makes a gradient into its tensor's entry: the distinct ids, their slots, the origins of their sums, and the sums.

    They are written from the address `start`, unless they could pass `end`. Returns the fault, and where they end.
    """
    descriptor, number, count = addresses[tensor], 0, len(ids)
    while entries[number, TENSOR] != tensor or entries[number, ACTION] < 0:
        number += 1
    rows = _group(ids, work) if len(values) else 0
    shared = len(values) if pooling and not len(weights) and len(values) < rows else 0
    sums_at = start + 24 * rows + LINE_BYTES - 1 & -LINE_BYTES
    needed = sums_at + (shared + min(rows, count - rows) if shared else rows) * 4 * descriptor[at.ROW_LENGTH] + 7 & -8
    if needed > end:
        return -1, needed
    for row in range(rows):
        words(start)[row] = work[count + row]
    if not _add_up(work, count, rows, pooling, offsets, weights, values, sums_at, start + 16 * rows, shared, split):
        return 4 * number + BAD_GRADIENT, needed
    if descriptor[at.HEADER_AT]:
        index.find_in_lanes(descriptor, start, start + 8 * rows, rows, split)
    entry = entries[number]
    entry[ROWS], entry[COUNT], entry[HEIGHT], entry[TARGET] = (
        rows,
        rows * descriptor[at.ROW_LENGTH],
        SCATTERED_ROWS,
        NO_TARGET,
    )
    entry[IDS], entry[SOURCE], entry[SOURCE_TYPE] = start - source, sums_at - source, STORED
    return -1, needed
