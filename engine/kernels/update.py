"""The pass that applies a push: block by block through the journal, and on to the reply in the same loop."""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.kernels.spans import (
    CACHED_ELEMENTS,
    NO_TARGET,
    ROWS_AHEAD,
    gradient_elements,
    lane_part,
    row_offset,
    row_target,
)
from hogwild.engine.llvm.compiler import helper, stage
from hogwild.engine.llvm.intrinsics import (
    FLUSH_DENORMALS,
    copy,
    drain,
    floats,
    in_order,
    prefetch,
    swap_float_mode,
    words,
)
from hogwild.engine.llvm.vectors import LINE_BYTES, load, store, stream
from hogwild.engine.rules import dispatch
from hogwild.engine.rules.common import Spot, Step
from hogwild.protocol.entries import ACTION, COUNT, IDS, ROWS, SOURCE, TARGET, TENSOR, WHOLE

_BYTES_AHEAD = 1024


@helper
def _open_block(lane_at: int, stored: Any, offset: int, size: int, arrays: int, position: int, n: int) -> None:
    """Saves what the next block will overwrite."""
    lane = words(lane_at)
    lane[at.BLOCK_OFFSET], lane[at.BLOCK_LENGTH] = offset, n
    lane[at.BLOCK_DIRECT_WRITES] = words(stored[at.WORDS_AT])[at.DIRECT_WRITES]
    for array in range(4):
        if arrays >> array & 1:
            saved = lane_at + at.LANE_HEADER_BYTES + array * at.BLOCK_BYTES
            if size == at.BLOCK_BYTES:
                copy(saved, stored[array] + offset, at.BLOCK_BYTES)  # unrolled
            else:
                copy(saved, stored[array] + offset, size)
    in_order()
    lane[at.POSITION] = 2 * position + 1
    in_order()


@helper
def _update(
    like: Any, rule: int, step: Step, stored: Any, offset: int, size: int, gradient: int, reply: int,
    ahead: int, reply_ahead: int, streaming: bool,
) -> None:  # fmt: skip
    """Updates `size` bytes of a tensor. A `reply` of zero is none."""
    weights, first, second, third = stored[0] + offset, stored[1] + offset, stored[2] + offset, stored[3] + offset
    whole = size & -LINE_BYTES
    for i in range(0, whole, LINE_BYTES):
        prefetch(gradient + i + _BYTES_AHEAD)
        spot = Spot(like, weights + i, first + i, second + i, third + i, LINE_BYTES, ahead)
        line = dispatch.update(rule, load(like, gradient + i, LINE_BYTES), spot, step)
        if streaming:
            stream(reply + i, line)
        elif reply:
            prefetch(reply + i + reply_ahead)
            store(reply + i, line, LINE_BYTES)
    if whole < size:
        spot = Spot(like, weights + whole, first + whole, second + whole, third + whole, size - whole, ahead)
        line = dispatch.update(rule, load(like, gradient + whole, size - whole), spot, step)
        if reply:
            prefetch(reply + whole + reply_ahead)
            store(reply + whole, line, size - whole)


@helper
def _apply_entry(
    like: Any, itemsize: int, rule: int, step: Step, stored: Any, entry: Any, source: int, target: int,
    lane_at: int, start: int, done: int, last: int, streamed: bool,
) -> None:  # fmt: skip
    """Applies an entry's elements from `done` to `last`. The journal numbers them from `start`."""
    ids, row_length, arrays = words(source + entry[IDS]), stored[at.ROW_LENGTH], 1 | step.arrays << 1
    if lane_at:
        words(lane_at)[at.BLOCK_TENSOR], words(lane_at)[at.BLOCK_ARRAYS] = entry[TENSOR], arrays
    while done < last:
        n, offset, reply = last - done, done * itemsize, entry[TARGET] + done * itemsize
        ahead = reply_ahead = _BYTES_AHEAD
        if entry[ROWS] != WHOLE:
            row, within = divmod(done, row_length)
            later = min(row + ROWS_AHEAD, entry[ROWS] - 1)
            offset, reply = row_offset(stored, ids[row]), row_target(entry, ids, row, row_length * itemsize)
            ahead = row_offset(stored, ids[later]) - offset
            reply_ahead = row_target(entry, ids, later, row_length * itemsize) - reply
            n, offset, reply = min(n, row_length - within), offset + within * itemsize, reply + within * itemsize
        reply = 0 if target == NO_TARGET else target + reply
        gradient = source + entry[SOURCE] + done * itemsize
        streaming = streamed and entry[ROWS] == WHOLE and reply != 0
        skew = (reply if streaming else offset) % LINE_BYTES
        if skew and entry[ROWS] == WHOLE:  # a short first block brings the rest onto whole cache lines
            n, streaming = min(n, (LINE_BYTES - skew + itemsize - 1) // itemsize), False
        if lane_at:
            n = min(n, at.BLOCK_BYTES // itemsize)
            _open_block(lane_at, stored, offset, n * itemsize, arrays, start + done, n)
        _update(like, rule, step, stored, offset, n * itemsize, gradient, reply, ahead, reply_ahead, streaming)
        done += n
        if lane_at:
            in_order()
            words(lane_at)[at.POSITION] = 2 * (start + done)
            in_order()


@stage
def apply(
    addresses: Any, entries: Any, groups: Any, rule: int, rate_factor: float, claims_at: int, journal: int,
    source: int, target: int, streamed: bool, first: int, lane: int, lanes: int,
) -> int:  # fmt: skip
    """Applies this lane's share from where its journal stands, writing new weights to `target` as it goes.

    It goes round the entries from the `first`, which under a journal must be 0.
    """
    start, total = gradient_elements(entries[:first]), gradient_elements(entries)
    sliced = total < CACHED_ELEMENTS and not journal  # a journal's position counts through one run
    lane_at = journal + lane * at.LANE_BYTES if journal else 0
    resume_at = words(lane_at)[at.POSITION] >> 1 if journal else 0
    float_mode = swap_float_mode(FLUSH_DENORMALS)  # a dead unit's moments decay into them, and would stay
    for e in range(first, first + len(entries)):
        if e == len(entries):
            start = 0
        entry = entries[e if e < len(entries) else e - len(entries)]
        if entry[ACTION] < 0:
            continue
        done, last = lane_part(entry[COUNT], start, total, sliced, lane, lanes)
        done = max(done, resume_at - start)
        if done < last:
            stored, t = addresses[entry[TENSOR]], words(claims_at)[entry[TENSOR]]
            bound = floats(stored[at.WORDS_AT])[at.MOMENT_BOUND]
            step = dispatch.plan_step(rule, groups[entry[ACTION]], t, bound, rate_factor, stored[at.ITEMSIZE])
            if stored[at.ITEMSIZE] == 4:
                _apply_entry(
                    np.float32(0), 4, rule, step, stored, entry, source, target, lane_at, start, done, last, streamed
                )
            else:
                _apply_entry(
                    np.float64(0), 8, rule, step, stored, entry, source, target, lane_at, start, done, last, streamed
                )
        start += entry[COUNT]
    drain()
    swap_float_mode(float_mode)
    return -1
