"""Row-wise Adagrad: s += mean(g²) over a row;  p −= lr·g / (√s + ε). As FBGEMM's `EXACT_ROWWISE_ADAGRAD`.

It reads a whole row before it updates any of it, so it has a loop of its own. A row's sum is saved and stored with the
row's first block. A repair restores the sum only if none of that block's weights had changed.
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
from hogwild.engine.kernels.spans import ROWS_AHEAD, Span, Update, local_row, origin_of, row_range, row_target, slots_of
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
)

IS_COMPILED, OPTION = RULE in ("", "adagrad"), column("row_wise")
_SUMS = at.STATE_1


@helper
def _gradient(like: Any, update: Update, source: int, value_type: int, weights: int, size: int) -> Any:
    g = only_first(clip(load_as(like, source, size, value_type), update.clipping), size)
    return dispatch.adjusted(g, load(like, weights, size), update.step)


@helper
def _mean_square(like: Any, update: Update, span: Span, source: int, weights: int, size: int) -> Any:
    """Returns the sum of the squares of `size` bytes of a row's gradient, divided by the whole row's length."""
    value_type, share, total = span.entry[SOURCE_TYPE], 1 / span.descriptor[at.ROW_LENGTH], load(like, 0, 0)
    for i in range(0, size, LINE_BYTES):
        g = _gradient(like, update, source + size_as(i, value_type), value_type, weights + i, min(size - i, LINE_BYTES))
        total = mul_add(g * share, g, total)
    return type(like)(add_up(total))


@helper
def _add_to_sum(like: Any, sum_at: int, mean_square: Any, lane_at: int) -> Any:
    """Saves the old sum in the journal, and returns the new one without storing it."""
    old = pointer(like, sum_at)[0]
    if lane_at:
        pointer(like, lane_at + at.LANE_HEADER_BYTES + _SUMS * at.BLOCK_BYTES)[0] = old
    return old + mean_square


@helper
def _rate(like: Any, step: Step, s: Any) -> Any:
    kind = type(like)
    return kind(step.rate) / (np.sqrt(s + kind(step.eps_inside)) + kind(step.eps_outside))


@noinline
def _apply_usual_rows(step: Step, span: Span) -> None:
    """A quicker `_apply_rows`, for a span that meets `are_usual_rows` and has nothing to clip, adjust or pace."""
    entry, descriptor, source = span.entry, span.descriptor, span.source
    like, size, length = np.float32(0), 4 * descriptor[at.ROW_LENGTH], descriptor[at.ROW_LENGTH]
    ids, slots, values_at = words(source + entry[IDS]), slots_of(descriptor, entry, source), source + entry[SOURCE]
    origins, keyed = words(source + entry[IDS] + 16 * entry[ROWS]), descriptor[at.HEADER_AT] != 0
    weights_at, sums_at = descriptor[at.WEIGHTS_AT], descriptor[_SUMS]
    shard_rows, last = row_range(descriptor), span.last // length
    share, measured, mean_square, pinned = np.float32(1 / length), -1, like, 0
    for row in range(span.first // length, last):
        later = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last - 1)])
        prefetch(sums_at + 4 * later)
        if row >= pinned:
            pinned = index.pin_some(descriptor, span.pins_at, entry[TENSOR], slots, row, last)
        if keyed and not index.may_update(descriptor, slots[row], ids[row]):
            continue
        slot, gradient = local_row(shard_rows, slots[row]), values_at + origins[row] * size
        if origins[row] != measured:
            measured, total = origins[row], load(like, 0, 0)
            for i in range(0, size, LINE_BYTES):
                g = load(like, gradient + i, LINE_BYTES)
                total = mul_add(g * share, g, total)
            mean_square = np.float32(add_up(total))
        s = _add_to_sum(like, sums_at + 4 * slot, mean_square, span.lane_at)
        journal.open_block(span, row * length, count=length, offset=slot * size, size=size, arrays=np.int64(1))
        pointer(like, sums_at)[slot], scale = s, _rate(like, step, s)
        for i in range(0, size, LINE_BYTES):
            prefetch(weights_at + later * size + i)
            shrink_and_move(
                weights_at + slot * size + i, 1.0, load(like, gradient + i, LINE_BYTES) * scale, np.int64(LINE_BYTES)
            )
        journal.close_block(span, (row + 1) * length)


@helper
def _apply_rows(like: Any, itemsize: int, entry_update: Update, span: Span, pace: pacing.Pace) -> None:
    entry, descriptor, source, target = span.entry, span.descriptor, span.source, span.target
    ids, slots, length = words(source + entry[IDS]), slots_of(descriptor, entry, source), descriptor[at.ROW_LENGTH]
    kind, reply_type, row_bytes, named = entry[SOURCE_TYPE], entry[TARGET_TYPE], length * itemsize, entry[ROWS] != WHOLE
    replies = target != NO_TARGET and entry[TARGET] != NO_TARGET
    shard_rows, last_row = row_range(descriptor), span.last // length
    (first_row, resumed_at), pinned = divmod(span.first, length), 0
    for row in range(first_row, last_row):
        slot, step, skipped = row, entry_update.step, resumed_at * itemsize if row == first_row else 0
        if named:
            later = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last_row - 1)])
            prefetch(descriptor[_SUMS] + later * itemsize)
            for line in range(0, min(row_bytes, at.BLOCK_BYTES), LINE_BYTES):
                prefetch(descriptor[at.WEIGHTS_AT] + later * row_bytes + line)
            if row >= pinned:
                pinned = index.pin_some(descriptor, span.pins_at, entry[TENSOR], slots, row, last_row)
            if descriptor[at.HEADER_AT] and not index.may_update(descriptor, slots[row], ids[row]):
                continue
            slot = local_row(shard_rows, slots[row])
            if PACED and pace.workers > 1:
                step = pacing.row_step(entry_update.rule, step, pace, entry[TENSOR], ids[row])
        update = Update(entry_update.rule, step, entry_update.clipping)
        weights, sum_at = descriptor[at.WEIGHTS_AT] + slot * row_bytes, descriptor[_SUMS] + slot * itemsize
        gradient = source + entry[SOURCE] + size_as(origin_of(entry, source, row) * row_bytes, kind)
        reply_bytes = size_as(row_bytes, reply_type)
        reply = target + (row_target(entry, ids, row, reply_bytes) if named else entry[TARGET] + row * reply_bytes)
        rest = gradient + size_as(skipped, kind)
        mean_square = _mean_square(like, update, span, rest, weights + skipped, row_bytes - skipped)
        if skipped:  # a row that is resumed has its sum already, unless a race has put back an older one
            s = max(pointer(like, sum_at)[0], mean_square)
        else:
            s = _add_to_sum(like, sum_at, mean_square, span.lane_at)
        scale = _rate(like, step, s)
        for block in range(skipped, row_bytes, at.BLOCK_BYTES):
            size, done = min(row_bytes - block, at.BLOCK_BYTES), row * length + block // itemsize
            count, offset = size // itemsize, slot * row_bytes + block
            journal.open_block(span, done, count=count, offset=offset, size=size, arrays=np.int64(1))
            if not block:
                pointer(like, sum_at)[0] = s
            for i in range(block, block + size, LINE_BYTES):
                part = min(row_bytes - i, LINE_BYTES)
                g = _gradient(like, update, gradient + size_as(i, kind), kind, weights + i, part)
                line, offsets = dispatch.take(g * scale, further(step, g, g) * scale, weights + i, part, step)
                if PACED and span.offsets_at:
                    offsets_at = span.offsets_at + offsets_size(row * row_bytes + i, itemsize)
                    store_as(offsets_at, offsets, part, np.int64(BFLOAT16))
                if replies:
                    store_as(reply + size_as(i, reply_type), line, part, reply_type)
                    if entry[BASE_SHIFT]:
                        store_as(reply + entry[BASE_SHIFT] + size_as(i, reply_type), line, part, reply_type)
            journal.close_block(span, done + count)


@noinline
def apply_entry(update: Update, span: Span, pace: pacing.Pace, is_usual: bool) -> None:
    """As `update._apply_entry`, for a span that ends at the end of a row."""
    if not IS_COMPILED:  # a constant, so other rules' units leave out all that follows
        return
    journal.begin_entry(span, np.int64(1 | 1 << _SUMS))
    if is_usual and not update.step.adjusted:
        _apply_usual_rows(update.step, span)
    elif DOUBLES and span.descriptor[at.ITEMSIZE] == 8:
        _apply_rows(np.float64(0), np.int64(8), update, span, pace)
    else:
        _apply_rows(np.float32(0), np.int64(4), update, span, pace)
