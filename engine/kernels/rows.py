"""Putting a worker's row ids in order, and summing the rows that repeat."""

from typing import Any

import numpy as np

from hogwild.engine.calls.rows import DIGIT_BITS, DIGITS
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import prefetch
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, load, store
from hogwild.engine.kernels.spans import ROWS_AHEAD


@kernel("i8(i8[::1], i8[:, ::1])")
def sort(ids: Any, work: Any) -> int:
    """A stable radix sort. Leaves the positions in order, where each run of them starts, and each run's id."""
    order, spare, counts, n = work[0], work[1], work[2], len(ids)
    bits = 0
    for i in range(n):
        order[i] = i
        bits |= ids[i]
    width = DIGIT_BITS if n >= DIGITS else DIGIT_BITS - 3  # or clearing the counts would be most of the work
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


@noinline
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
def sum_runs(order: Any, starts: Any, values: int, sums: int, row_bytes: int, itemsize: int, split: Any) -> None:
    run_lanes(split, _sum_lane, (order, starts, values, sums, row_bytes, itemsize))
