"""Sorts a worker's row ids, and sums the rows that repeat."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from hogwild.engine.calls.arguments import (
    Array,
    Int64s,
)
from hogwild.engine.calls.rows import DIGIT_BITS, DIGITS
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import prefetch
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, load, store
from hogwild.engine.kernels.spans import ROWS_AHEAD


class _Runs(NamedTuple):
    """Rows to be summed. Those that have the same id are consecutive in `order`, and make a run."""

    order: Any
    starts: Any
    values_at: int
    sums_at: int
    row_bytes: int


@kernel
def sort(ids: Int64s, work: Annotated[np.ndarray, Array("int64", (3, None))]) -> int:
    """A stable radix sort. Returns the number of distinct ids.

    The rows of `work` get the ids' positions in sorted order, where each run of equal ids starts, and each run's id.
    """
    order, spare, counts, n = work[0], work[1], work[2], len(ids)
    bits = 0
    for i in range(n):
        order[i] = i
        bits |= ids[i]
    width = DIGIT_BITS if n >= DIGITS else DIGIT_BITS - 3  # with few ids, clearing the counts would be most of the work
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
def _sum_run(like: Any, runs: _Runs, first: int, last: int, to: int, at: int, size: int) -> None:
    """Sums `size` bytes, from `at`, of the rows `order[first:last]`."""
    total = load(like, runs.values_at + runs.order[first] * runs.row_bytes + at, size)
    for i in range(first + 1, last):
        total = total + load(like, runs.values_at + runs.order[i] * runs.row_bytes + at, size)
    store(to + at, total, size)


@noinline
def _sum_lane(runs: _Runs, itemsize: int, lane: int, lanes: int) -> int:
    starts, row_bytes, count = runs.starts, runs.row_bytes, len(runs.starts) - 1
    for run in range(count * lane // lanes, count * (lane + 1) // lanes):
        first, last, to = starts[run], starts[run + 1], runs.sums_at + run * row_bytes
        later = runs.values_at + runs.order[starts[min(run + ROWS_AHEAD, count - 1)]] * row_bytes
        for at in range(0, row_bytes, LINE_BYTES):
            prefetch(later + at)
            if itemsize == 8:
                _sum_run(np.float64(0), runs, first, last, to, at, min(row_bytes - at, LINE_BYTES))
            elif at + LINE_BYTES <= row_bytes:  # with a constant size there is no masking
                _sum_run(np.float32(0), runs, first, last, to, at, LINE_BYTES)
            else:
                _sum_run(np.float32(0), runs, first, last, to, at, row_bytes - at)
    return -1


@kernel
def sum_runs(
    split: Split, *, order: Int64s, starts: Int64s, values_at: int, sums_at: int, row_bytes: int, itemsize: int
) -> None:
    run_lanes(split, _sum_lane, (_Runs(order, starts, values_at, sums_at, row_bytes), itemsize))
