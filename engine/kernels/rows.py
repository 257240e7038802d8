"""Putting a worker's row ids in order, and summing the rows that repeat."""

from typing import Any

import numpy as np

from hogwild.engine.kernels.spans import ROWS_AHEAD
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.intrinsics import prefetch
from hogwild.engine.llvm.lanes import SPLIT, Split, run_lanes
from hogwild.engine.llvm.vectors import LINE_BYTES, load, store

_DIGIT_BITS = 10
_DIGITS = 1 << _DIGIT_BITS

_Grouping = tuple[np.ndarray, np.ndarray, np.ndarray]
# A gradient usually names the very ids that a lookup has just sorted. They are kept by their first few.
_recent: dict[bytes, tuple[bytes, _Grouping]] = {}
_KEY_BYTES, _MOST_RECENT, _MOST_RECENT_BYTES = 64, 64, 256 << 10


def distinct(ids: np.ndarray) -> np.ndarray:
    """Each of some contiguous int64 ids once, in order. Any negative ones come last."""
    if len(_recent) >= _MOST_RECENT:
        _recent.clear()
    grouping, named = _group(ids), ids.tobytes()
    if len(named) <= _MOST_RECENT_BYTES:
        _recent[named[:_KEY_BYTES]] = named, grouping
    return grouping[0]


def grouped(ids: np.ndarray) -> _Grouping:
    """The distinct ids, and then what `sum_groups` needs."""
    named, grouping = _recent.pop(ids[: _KEY_BYTES // 8].tobytes(), (None, None))
    return grouping if grouping and named == ids.tobytes() else _group(ids)


def sum_groups(grouping: _Grouping, values: int, sums: int, row_bytes: int, itemsize: int, split: Split) -> None:
    """Writes the sum of each distinct id's rows to the address `sums`."""
    _sum(grouping[1], grouping[2], values, sums, row_bytes, itemsize, split)


def _group(ids: np.ndarray) -> _Grouping:
    work = np.empty((3, max(len(ids), _DIGITS) + 1), np.int64)
    count = _sort(ids, work)
    return work[2, :count], work[0], work[1, : count + 1]


@kernel("i8(i8[::1], i8[:, ::1])")
def _sort(ids: Any, work: Any) -> int:
    """A stable radix sort. Leaves the positions in order, where each run of them starts, and each run's id."""
    order, spare, counts, n = work[0], work[1], work[2], len(ids)
    bits = 0
    for i in range(n):
        order[i] = i
        bits |= ids[i]
    width = _DIGIT_BITS if n >= _DIGITS else _DIGIT_BITS - 3  # or clearing the counts would be most of the work
    digits = 1 << width
    for shift in range(0, 64, width):
        if not bits >> shift:
            break
        for digit in range(digits + 1):
            counts[digit] = 0
        for i in range(n):
            counts[(ids[i] >> shift & digits - 1) + 1] += 1
            spare[i] = order[i]
        for digit in range(digits):
            counts[digit + 1] += counts[digit]
        for i in range(n):
            digit = ids[spare[i]] >> shift & digits - 1
            order[counts[digit]] = spare[i]
            counts[digit] += 1
    starts, found, runs = spare, counts, 0
    for i in range(n):
        if not runs or ids[order[i]] != found[runs - 1]:
            starts[runs], found[runs] = i, ids[order[i]]
            runs += 1
    starts[runs] = n
    return runs


@helper
def _sum_run(
    like: Any, order: Any, first: int, last: int, values: int, to: int, at: int, size: int, row_bytes: int
) -> None:
    total = load(like, values + order[first] * row_bytes + at, size)
    for i in range(first + 1, last):
        total = total + load(like, values + order[i] * row_bytes + at, size)
    store(to + at, total, size)


@stage
def _sum_lane(
    order: Any, starts: Any, values: int, sums: int, row_bytes: int, itemsize: int, lane: int, lanes: int
) -> int:
    runs = len(starts) - 1
    for run in range(runs * lane // lanes, runs * (lane + 1) // lanes):
        first, last, to = starts[run], starts[run + 1], sums + run * row_bytes
        later = values + order[starts[min(run + ROWS_AHEAD, runs - 1)]] * row_bytes
        for at in range(0, row_bytes, LINE_BYTES):
            prefetch(later + at)
            if itemsize == 8:
                _sum_run(np.float64(0), order, first, last, values, to, at, min(row_bytes - at, LINE_BYTES), row_bytes)
            elif at + LINE_BYTES <= row_bytes:  # with a constant size there is no masking
                _sum_run(np.float32(0), order, first, last, values, to, at, LINE_BYTES, row_bytes)
            else:
                _sum_run(np.float32(0), order, first, last, values, to, at, row_bytes - at, row_bytes)
    return -1


@kernel(f"void(i8[::1], i8[::1], i8, i8, i8, i8, {SPLIT})")
def _sum(order: Any, starts: Any, values: int, sums: int, row_bytes: int, itemsize: int, split: Any) -> None:
    run_lanes(split, _sum_lane, (order, starts, values, sums, row_bytes, itemsize))
