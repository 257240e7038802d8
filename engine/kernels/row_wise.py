"""Row-wise Adagrad: s += mean(g²) over a row;  p −= lr·g / (√s + ε). As FBGEMM's `EXACT_ROWWISE_ADAGRAD`.

It reads all of a row before it moves any, so it has a pass of its own. A row's sum is saved and stored with its first
block. A repair puts it back only if none of that block's weights had moved.
"""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.compiler import DOUBLES, PACED, RULE
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.halves import load_as, store_as
from hogwild.engine.compiler.intrinsics import pointer, prefetch, words
from hogwild.engine.compiler.restartable import shrink_and_move
from hogwild.engine.compiler.vectors import LINE_BYTES, add_up, load, mul_add, only_first
from hogwild.engine.kernels import index, journal, pacing
from hogwild.engine.kernels.conversion import clip, offsets_size, size_as
from hogwild.engine.kernels.spans import ROWS_AHEAD, local_row, origin_of, row_range, row_target, slots_of
from hogwild.engine.rules import dispatch
from hogwild.engine.rules.common import Step, column, further
from hogwild.protocol.entries import (
    BASE_SHIFT,
    BFLOAT16,
    IDS,
    NO_TARGET,
    ROWS,
    SOURCE,
    SOURCE_TYPE,
    TARGET,
    TARGET_TYPE,
    TENSOR,
    WHOLE,
    Clipping,
)

IS_COMPILED, OPTION = RULE in ("", "adagrad"), column("row_wise")
_SUMS = at.STATE_1


@helper
def _gradient(like: Any, step: Step, clipping: Clipping, source: int, kind: int, weights: int, size: int) -> Any:
    g = only_first(clip(load_as(like, source, size, kind), clipping), size)
    return dispatch.adjusted(g, load(like, weights, size), step)


@helper
def _mean_square(
    like: Any, step: Step, clipping: Clipping, source: int, kind: int, weights: int, size: int, length: int
) -> Any:
    share, total = 1 / length, load(like, 0, 0)
    for i in range(0, size, LINE_BYTES):
        g = _gradient(like, step, clipping, source + size_as(i, kind), kind, weights + i, min(size - i, LINE_BYTES))
        total = mul_add(g * share, g, total)
    return type(like)(add_up(total))


@helper
def _add_to_sum(like: Any, sum_at: int, mean_square: Any, lane_at: int) -> Any:
    """Returns the new sum, and leaves the old one in the journal."""
    old = pointer(like, sum_at)[0]
    if lane_at:
        pointer(like, lane_at + at.LANE_HEADER_BYTES + _SUMS * at.BLOCK_BYTES)[0] = old
    return old + mean_square


@helper
def _rate(like: Any, step: Step, s: Any) -> Any:
    kind = type(like)
    return kind(step.rate) / (np.sqrt(s + kind(step.eps_inside)) + kind(step.eps_outside))


@noinline
def _apply_usual_rows(
    step: Step, descriptor: Any, entry: Any, source: int, lane_at: int, start: int, first: int, last: int, pin: int
) -> None:
    """Spread rows of whole lines and one block, with nothing to clip, adjust or pace. It takes far less time."""
    like, size, length = np.float32(0), 4 * descriptor[at.ROW_LENGTH], descriptor[at.ROW_LENGTH]
    ids, slots, values_at = words(source + entry[IDS]), slots_of(descriptor, entry, source), source + entry[SOURCE]
    origins, keyed = words(source + entry[IDS] + 16 * entry[ROWS]), descriptor[at.HEADER_AT] != 0
    weights_at, sums_at = descriptor[at.WEIGHTS_AT], descriptor[_SUMS]
    shard_rows = row_range(descriptor)
    share, measured, mean_square, pinned = np.float32(1 / length), -1, like, 0
    for row in range(first, last):
        later = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last - 1)])
        prefetch(sums_at + 4 * later)
        if row >= pinned:
            pinned = index.pin_some(descriptor, pin, entry[TENSOR], slots, row, last)
        if keyed and not index.may_update(descriptor, slots[row], ids[row]):
            continue
        slot, gradient = local_row(shard_rows, slots[row]), values_at + origins[row] * size
        if origins[row] != measured:
            measured, total = origins[row], load(like, 0, 0)
            for i in range(0, size, LINE_BYTES):
                g = load(like, gradient + i, LINE_BYTES)
                total = mul_add(g * share, g, total)
            mean_square = np.float32(add_up(total))
        s = _add_to_sum(like, sums_at + 4 * slot, mean_square, lane_at)
        if lane_at:
            journal.open_block(lane_at, descriptor, slot * size, size, np.int64(1), start + row * length, length)
        pointer(like, sums_at)[slot], scale = s, _rate(like, step, s)
        for i in range(0, size, LINE_BYTES):
            prefetch(weights_at + later * size + i)
            shrink_and_move(
                weights_at + slot * size + i, 1.0, load(like, gradient + i, LINE_BYTES) * scale, np.int64(LINE_BYTES)
            )
        if lane_at:
            journal.close_block(lane_at, start + (row + 1) * length)


@helper
def _apply_rows(
    like: Any, itemsize: int, rule: int, entry_step: Step, clipping: Clipping, descriptor: Any, entry: Any, source: int,
    target: int, lane_at: int, start: int, done: int, last: int, pacing_at: int, pace: pacing.Pace, pin: int,
    offsets_at: int,
) -> None:  # fmt: skip
    ids, slots, length = words(source + entry[IDS]), slots_of(descriptor, entry, source), descriptor[at.ROW_LENGTH]
    kind, reply_type, row_bytes, named = entry[SOURCE_TYPE], entry[TARGET_TYPE], length * itemsize, entry[ROWS] != WHOLE
    replies = target != NO_TARGET and entry[TARGET] != NO_TARGET
    shard_rows, last_row = row_range(descriptor), last // length
    (first_row, resumed_at), pinned = divmod(done, length), 0
    for row in range(first_row, last_row):
        slot, step, skipped = row, entry_step, resumed_at * itemsize if row == first_row else 0
        if named:
            later = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last_row - 1)])
            prefetch(descriptor[_SUMS] + later * itemsize)
            for line in range(0, min(row_bytes, at.BLOCK_BYTES), LINE_BYTES):
                prefetch(descriptor[at.WEIGHTS_AT] + later * row_bytes + line)
            if row >= pinned:
                pinned = index.pin_some(descriptor, pin, entry[TENSOR], slots, row, last_row)
            if descriptor[at.HEADER_AT] and not index.may_update(descriptor, slots[row], ids[row]):
                continue
            slot = local_row(shard_rows, slots[row])
            if PACED and pace.workers > 1:
                step = pacing.row_step(rule, step, pacing_at, pace, entry[TENSOR], ids[row])
        weights, sum_at = descriptor[at.WEIGHTS_AT] + slot * row_bytes, descriptor[_SUMS] + slot * itemsize
        gradient = source + entry[SOURCE] + size_as(origin_of(entry, source, row) * row_bytes, kind)
        reply_bytes = size_as(row_bytes, reply_type)
        reply = target + (row_target(entry, ids, row, reply_bytes) if named else entry[TARGET] + row * reply_bytes)
        rest = gradient + size_as(skipped, kind)
        mean_square = _mean_square(like, step, clipping, rest, kind, weights + skipped, row_bytes - skipped, length)
        # A row that is resumed has its sum already, unless a race has put back an older one.
        s = max(pointer(like, sum_at)[0], mean_square) if skipped else _add_to_sum(like, sum_at, mean_square, lane_at)
        scale = _rate(like, step, s)
        for block in range(skipped, row_bytes, at.BLOCK_BYTES):
            size, position = min(row_bytes - block, at.BLOCK_BYTES), start + row * length + block // itemsize
            if lane_at:
                journal.open_block(
                    lane_at, descriptor, slot * row_bytes + block, size, np.int64(1), position, size // itemsize
                )
            if not block:
                pointer(like, sum_at)[0] = s
            for i in range(block, block + size, LINE_BYTES):
                part = min(row_bytes - i, LINE_BYTES)
                g = _gradient(like, step, clipping, gradient + size_as(i, kind), kind, weights + i, part)
                line, offsets = dispatch.take(g * scale, further(step, g, g) * scale, weights + i, part, step)
                if PACED and offsets_at:
                    store_as(
                        offsets_at + offsets_size(row * row_bytes + i, itemsize), offsets, part, np.int64(BFLOAT16)
                    )
                if replies:
                    store_as(reply + size_as(i, reply_type), line, part, reply_type)
                    if entry[BASE_SHIFT]:
                        store_as(reply + entry[BASE_SHIFT] + size_as(i, reply_type), line, part, reply_type)
            if lane_at:
                journal.close_block(lane_at, position + size // itemsize)


@noinline
def apply_entry(
    rule: int, step: Step, clipping: Clipping, descriptor: Any, entry: Any, source: int, target: int, lane_at: int,
    start: int, done: int, last: int, streamed: bool, pacing_at: int, pace: pacing.Pace, pin: int, offsets_at: int,
    is_usual: bool,
) -> None:  # fmt: skip
    """As `update._apply_entry`, but `last` ends a row."""
    if not IS_COMPILED:  # which leaves all the rest out of other rules' units
        return
    if lane_at:
        words(lane_at)[at.BLOCK_TENSOR], words(lane_at)[at.BLOCK_ARRAYS] = entry[TENSOR], 1 | 1 << _SUMS
    span = (source, target, lane_at, start, done, last, pacing_at, pace, pin, offsets_at)
    length = descriptor[at.ROW_LENGTH]
    if is_usual and not step.adjusted:
        _apply_usual_rows(step, descriptor, entry, source, lane_at, start, done // length, last // length, pin)
    elif DOUBLES and descriptor[at.ITEMSIZE] == 8:
        _apply_rows(np.float64(0), np.int64(8), rule, step, clipping, descriptor, entry, *span)
    else:
        _apply_rows(np.float32(0), np.int64(4), rule, step, clipping, descriptor, entry, *span)
