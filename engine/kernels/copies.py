"""A `shm` worker's copies, between its tensors and its shared buffer."""

from typing import Any

import numpy as np

from hogwild.engine.kernels.spans import ROWS_AHEAD, lane_part, row_target
from hogwild.engine.llvm.compiler import helper, kernel, stage
from hogwild.engine.llvm.intrinsics import copy, drain, prefetch, words
from hogwild.engine.llvm.lanes import SPLIT, run_lanes
from hogwild.engine.llvm.vectors import LINE_BYTES, STREAM_OWN_BYTES, STREAM_SHARED_BYTES, load, stream
from hogwild.protocol.entries import ACTION, HEIGHT, IDS, READ, ROWS, SOURCE, TARGET

_BYTES_AHEAD = 2048


@helper
def _move(target: int, source: int, size: int, streaming: bool) -> None:
    if streaming:
        done = min(-target & (LINE_BYTES - 1), size)
        copy(target, source, done)
        for i in range(done, size - LINE_BYTES + 1, LINE_BYTES):
            prefetch(source + i + _BYTES_AHEAD)
            stream(target + i, load(np.float32(0), source + i, LINE_BYTES))
            done += LINE_BYTES
    else:
        quarter = size // 4 & -LINE_BYTES
        for i in range(0, quarter, LINE_BYTES):  # four streams keep more reads in flight than one
            for part in range(4):
                copy(target + part * quarter + i, source + part * quarter + i, LINE_BYTES)
        done = 4 * quarter
    copy(target + done, source + done, size - done)


@helper
def _scatter(entry: Any, rows_at: int, size: int, lane: int, lanes: int) -> None:
    """Prefetching hides the cache misses, which are nearly all of its cost."""
    ids, rows = words(entry[IDS]), entry[ROWS]
    for row in range(rows * lane // lanes, rows * (lane + 1) // lanes):
        later = row_target(entry, ids, min(row + ROWS_AHEAD, rows - 1), size)
        for line in range(0, min(size, 512), LINE_BYTES):
            prefetch(later + line)
        copy(row_target(entry, ids, row, size), rows_at + row * size, size)


@stage
def _ferry_lane(own: Any, offsets: Any, sizes: Any, buffer: int, outbound: bool, lane: int, lanes: int) -> int:
    total = 0
    for size in sizes:
        total += size
    start, streaming = 0, total >= (STREAM_SHARED_BYTES if outbound else STREAM_OWN_BYTES)
    for e in range(len(own)):
        entry = own[e]
        first, last = lane_part(sizes[e], start, total, total < STREAM_OWN_BYTES, lane, lanes)
        start += sizes[e]
        if outbound:
            if lane == 0 and entry[ROWS] > 0:
                copy(buffer + offsets[e, IDS], entry[IDS], 8 * entry[ROWS])
            if entry[ACTION] != READ and first < last:
                _move(buffer + offsets[e, SOURCE] + first, entry[SOURCE] + first, last - first, streaming)
        elif entry[HEIGHT] and entry[ROWS] > 0:
            _scatter(entry, buffer + offsets[e, TARGET], sizes[e] // entry[ROWS], lane, lanes)
        elif first < last:
            _move(entry[TARGET] + first, buffer + offsets[e, TARGET] + first, last - first, streaming)
    drain()
    return -1


@kernel(f"void(i8[:, ::1], i8[:, ::1], i8[::1], i8, b1, {SPLIT})")
def ferry(own: Any, offsets: Any, sizes: Any, buffer: int, outbound: bool, split: Any) -> None:
    """Copies a worker's tensors into its shared buffer, or the reply out of it."""
    run_lanes(split, _ferry_lane, (own, offsets, sizes, buffer, outbound))
