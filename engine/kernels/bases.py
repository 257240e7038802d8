"""A worker's passes over its own tensors: finding the script's edits, and adding the look-ahead."""

from typing import Any

import numpy as np

from hogwild.engine.calls.arguments import (
    Int64s,
)
from hogwild.engine.calls.bases import (
    ADDRESS,
    BASE,
    CHANGED,
    CHECKSUM,
    FINGERPRINT,
    FOUND_CHECKSUM,
    ITEMSIZE,
    OFFSETS,
    SIZE,
    SUMS,
    VALUE_TYPE,
    Compared,
    Summed,
)
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.halves import load_as, store_as
from hogwild.engine.compiler.hashing import digest, mix
from hogwild.engine.compiler.intrinsics import fetch_add, pointer, prefetch, same_bytes
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.compiler.vectors import LINE_BYTES, load
from hogwild.engine.kernels.conversion import size_as
from hogwild.engine.kernels.spans import CACHED_ELEMENTS, ROWS_AHEAD, lane_part
from hogwild.protocol.entries import BFLOAT16, STORED

_BYTES_AHEAD, _PIECE_BYTES = 1024, 8192


@helper
def _mix_line(sums: Any, address: int, size: int) -> Any:
    prefetch(address + _BYTES_AHEAD)
    return mix(sums, load(np.float32(0), address, size), address >> 6)


@noinline
def checksum(address: int, size: int) -> int:
    """The checksum that `kernels.update` computes. Those of consecutive runs of whole lines can be added together."""
    quarter, sums, line = size // 4 & -LINE_BYTES, load(np.float64(0), 0, 0), np.int64(LINE_BYTES)
    for i in range(address, address + quarter, LINE_BYTES):  # four streams keep more reads in flight than one
        sums = _mix_line(_mix_line(sums, i, line), i + quarter, line)
        sums = _mix_line(_mix_line(sums, i + 2 * quarter, line), i + 3 * quarter, line)
    for i in range(4 * quarter, size & -4, LINE_BYTES):
        sums = _mix_line(sums, address + i, min(size - i & -4, LINE_BYTES))
    if size & 2:  # the last of an odd number of half-precision values
        sums = mix(
            sums, load(np.float64(0), 0, 0) + np.float64(pointer(np.uint16(0), address + size - 2)[0]), address + size
        )
    return int(digest(sums))


@noinline
def _mark_lane(runs: Any, by_checksum: bool, lane: int, lanes: int) -> int:
    total, start = 0, 0
    for run in runs:
        total += run[SIZE] + LINE_BYTES - 1 & -LINE_BYTES
    for run in runs:
        first, last = lane_part(run[SIZE], start, total, total < 4 * CACHED_ELEMENTS, lane, lanes)
        start += run[SIZE] + LINE_BYTES - 1 & -LINE_BYTES
        if first >= last:
            continue
        if by_checksum and run[CHECKSUM]:
            fetch_add(run.ctypes.data + 8 * FOUND_CHECKSUM, checksum(run[ADDRESS] + first, last - first))
        elif not same_bytes(run[ADDRESS] + first, run[BASE] + first, last - first):
            run[CHANGED] = True
    return -1


@kernel
def mark_changed(runs: Compared, by_checksum: bool, split: Split) -> bool:
    """Sets each run's CHANGED, and returns whether any has changed. It clears CHECKSUM for the next push."""
    for run in runs:
        run[CHANGED] = run[FOUND_CHECKSUM] = 0
    run_lanes(split, _mark_lane, (runs, by_checksum))
    found = 0
    for run in runs:
        if by_checksum and run[CHECKSUM] != run[FOUND_CHECKSUM]:
            run[CHANGED] = not same_bytes(run[ADDRESS], run[BASE], run[SIZE])
        found |= run[CHANGED]
        run[CHECKSUM] = 0
    return found != 0


@kernel
def changed_rows(table: int, base: int, row_bytes: int, height: int, ids: Int64s, found: Int64s) -> int:
    """Lists in `found` the ids whose rows differ from the base, and returns their count. It skips ids out of range."""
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
    values_at, offsets_at, sums_at = run
    prefetch(values_at + size_as(start, value_type) + _BYTES_AHEAD)
    prefetch(sums_at + size_as(start, value_type) + _BYTES_AHEAD)
    values = load_as(like, values_at + size_as(start, value_type), size, value_type)
    offsets = load_as(like, offsets_at + size_as(start, offset_type), size, offset_type)
    store_as(sums_at + size_as(start, value_type), values + offsets, size, value_type)


@helper
def _add_lines(like: Any, row: Any, value_type: int) -> None:
    """Fingerprints each piece just after writing it, while it is in the L1 cache."""
    run, widening = (row[ADDRESS], row[OFFSETS], row[SUMS]), 1 if value_type == STORED else 2
    row[FINGERPRINT] = 0
    for piece in range(0, row[SIZE], _PIECE_BYTES):
        size = min(row[SIZE] - piece, _PIECE_BYTES)
        first, last = piece * widening, (piece + size) * widening
        for start in range(first, last & -LINE_BYTES, LINE_BYTES):
            _add_line(like, run, start, np.int64(LINE_BYTES), value_type)
        if last % LINE_BYTES:
            _add_line(like, run, last & -LINE_BYTES, last % LINE_BYTES, value_type)
        fetch_add(row.ctypes.data + 8 * FINGERPRINT, checksum(row[SUMS] + piece, size))


@noinline
def _add_lane(rows: Any, lane: int, lanes: int) -> int:
    for number in range(lane, len(rows), lanes):
        row = rows[number]
        if row[ITEMSIZE] == 8:
            _add_lines(np.float64(0), row, np.int64(STORED))
        elif row[VALUE_TYPE] == STORED:
            _add_lines(np.float32(0), row, np.int64(STORED))
        else:
            _add_lines(np.float32(0), row, row[VALUE_TYPE])
    return -1


@kernel
def add_offsets(rows: Summed, split: Split) -> None:
    run_lanes(split, _add_lane, (rows,))


@noinline
def _check_lane(rows: Any, lane: int, lanes: int) -> int:
    for number in range(lane, len(rows), lanes):
        if rows[number, FINGERPRINT] != checksum(rows[number, SUMS], rows[number, SIZE]):
            return number
    return -1


@kernel
def are_sums_intact(rows: Summed, split: Split) -> bool:
    """Whether the sums still hold what `add_offsets` wrote."""
    return bool(run_lanes(split, _check_lane, (rows,)) < 0)
