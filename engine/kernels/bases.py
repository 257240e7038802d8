"""A worker's passes over its own tensors: finding the script's edits, and adding the look-ahead."""

from typing import Any

import numpy as np

from hogwild.engine.calls.bases import (
    ADDRESS,
    BASE,
    CHANGED,
    FINGERPRINT,
    ITEMSIZE,
    OFFSETS,
    SIZE,
    SUMS,
    VALUE_TYPE,
)
from hogwild.engine.kernels.conversion import size_as
from hogwild.engine.kernels.fingerprints import fingerprint
from hogwild.engine.kernels.spans import CACHED_ELEMENTS, ROWS_AHEAD, lane_part
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.halves import load_as, store_as
from hogwild.engine.llvm.intrinsics import prefetch, same_bytes
from hogwild.engine.llvm.lanes import SPLIT, run_lanes
from hogwild.engine.llvm.vectors import LINE_BYTES
from hogwild.protocol.entries import BFLOAT16, STORED


@stage
def _mark_lane(runs: Any, lane: int, lanes: int) -> int:
    total, start = 0, 0
    for run in runs:
        total += run[SIZE]
    for run in runs:
        first, last = lane_part(run[SIZE], start, total, total < 4 * CACHED_ELEMENTS, lane, lanes)
        start += run[SIZE]
        if first < last and not same_bytes(run[ADDRESS] + first, run[BASE] + first, last - first):
            run[CHANGED] = True
    return -1


@kernel(f"b1(i8[:, ::1], {SPLIT})")
def mark_changed(runs: Any, split: Any) -> bool:
    """Sets each run's CHANGED, and returns whether any is."""
    for run in runs:
        run[CHANGED] = False
    run_lanes(split, _mark_lane, (runs,))
    found = 0
    for run in runs:
        found |= run[CHANGED]
    return found != 0


@kernel("i8(i8, i8, i8, i8, i8[::1], i8[::1])")
def changed_rows(table: int, base: int, row_bytes: int, height: int, ids: Any, found: Any) -> int:
    """Lists in `found` those of these rows that differ, and returns how many do. It skips ids that are out of range."""
    count = 0
    for number in range(len(ids)):
        later, row = ids[min(number + ROWS_AHEAD, len(ids) - 1)] * row_bytes, ids[number]
        for line in range(0, min(row_bytes, 512), LINE_BYTES):
            prefetch(table + later + line)
            prefetch(base + later + line)
        if 0 <= row < height and not same_bytes(table + row * row_bytes, base + row * row_bytes, row_bytes):
            found[count] = row
            count += 1
    return count


@helper
def _add_line(like: Any, run: Any, start: int, size: int, value_type: int) -> None:
    offset_type = np.int64(BFLOAT16 if isinstance(like, np.float32) else STORED)
    values = load_as(like, run[0] + size_as(start, value_type), size, value_type)
    offsets = load_as(like, run[1] + size_as(start, offset_type), size, offset_type)
    store_as(run[2] + size_as(start, value_type), values + offsets, size, value_type)


@helper
def _add_lines(like: Any, row: Any, value_type: int) -> None:
    run, size = (row[ADDRESS], row[OFFSETS], row[SUMS]), row[SIZE] * (1 if value_type == STORED else 2)
    for start in range(0, size & -LINE_BYTES, LINE_BYTES):
        _add_line(like, run, start, np.int64(LINE_BYTES), value_type)
    if size % LINE_BYTES:
        _add_line(like, run, size & -LINE_BYTES, size % LINE_BYTES, value_type)


@stage
def _add_lane(rows: Any, lane: int, lanes: int) -> int:
    for number in range(lane, len(rows), lanes):
        row = rows[number]
        if row[ITEMSIZE] == 8:
            _add_lines(np.float64(0), row, np.int64(STORED))
        elif row[VALUE_TYPE] == STORED:
            _add_lines(np.float32(0), row, np.int64(STORED))
        else:
            _add_lines(np.float32(0), row, row[VALUE_TYPE])
        row[FINGERPRINT] = fingerprint(row[SUMS], row[SIZE])
    return -1


@kernel(f"void(i8[:, ::1], {SPLIT})")
def add_offsets(rows: Any, split: Any) -> None:
    run_lanes(split, _add_lane, (rows,))


@stage
def _check_lane(rows: Any, lane: int, lanes: int) -> int:
    for number in range(lane, len(rows), lanes):
        if rows[number, FINGERPRINT] != fingerprint(rows[number, SUMS], rows[number, SIZE]):
            return number
    return -1


@kernel(f"b1(i8[:, ::1], {SPLIT})")
def are_sums_intact(rows: Any, split: Any) -> bool:
    """Whether they still hold what `add_offsets` wrote."""
    return bool(run_lanes(split, _check_lane, (rows,)) < 0)
