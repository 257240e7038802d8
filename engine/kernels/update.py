"""The pass that applies a push: block by block through the journal, and on to the reply in the same loop."""

import math
from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.compiler import DOUBLES, PACED
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.halves import load_as, store_as
from hogwild.engine.compiler.hashing import digest, mix
from hogwild.engine.compiler.intrinsics import (
    FLUSH_DENORMALS,
    fetch_add,
    floats,
    prefetch,
    stream_fence,
    swap_float_mode,
    words,
)
from hogwild.engine.compiler.vectors import LINE_BYTES, load, only_first, stream
from hogwild.engine.kernels import index, journal, pacing, row_wise
from hogwild.engine.kernels.conversion import clamps, clip, clips, offsets_size, size_as
from hogwild.engine.kernels.spans import (
    CACHED_ELEMENTS,
    ROWS_AHEAD,
    are_usual_rows,
    gradient_elements,
    lane_part,
    local_row,
    origin_of,
    row_offset,
    row_range,
    row_target,
    slots_of,
)
from hogwild.engine.rules import dispatch, paced
from hogwild.engine.rules.common import NO_STEP, Location, Step
from hogwild.protocol.entries import (
    ACTION,
    BASE_SHIFT,
    BFLOAT16,
    CHECKSUM,
    COUNT,
    FLOAT16,
    HEIGHT,
    IDS,
    LOOK_AHEAD,
    NO_TARGET,
    READ,
    ROWS,
    SCATTERED_ROWS,
    SOURCE,
    SOURCE_TYPE,
    STORED,
    TARGET,
    TARGET_TYPE,
    TENSOR,
    WHOLE,
    Clipping,
)

_BYTES_AHEAD = 1024


class _Run(NamedTuple):
    """Neighbouring elements of a tensor, to be updated."""

    where: Location  # of the first; its size is that of the whole run
    gradient: int
    reply: int  # zero for none
    reply_ahead: int
    base_shift: int
    streams_base: bool
    offsets: int  # where its look-ahead offsets go; zero for nowhere


@helper
def _update_line(
    rule: int, step: Step, clipping: Clipping, run: _Run, i: int, size: int, gradient_type: int, reply_type: int,
    streaming: bool, sums: Any,
) -> Any:  # fmt: skip
    """Returns the sums of the reply's checksum, with this line."""
    like, weights, first, second, third, _, ahead = run.where
    gradient, reply = run.gradient + size_as(i, gradient_type), run.reply + size_as(i, reply_type)
    prefetch(gradient + _BYTES_AHEAD)
    g = clip(load_as(like, gradient, size, gradient_type), clipping)
    where = Location(like, weights + i, first + i, second + i, third + i, size, ahead)
    line, offsets = dispatch.update(rule, g, where, step)
    if PACED and run.offsets:
        store_as(run.offsets + (i >> 1 if isinstance(like, np.float32) else i), offsets, size, np.int64(BFLOAT16))
    if streaming:
        stream(reply, line)
    elif run.reply:
        prefetch(reply + run.reply_ahead)
        store_as(reply, line, size, reply_type)
    if run.streams_base and size == LINE_BYTES:
        stream(reply + run.base_shift, line)
    elif run.base_shift:
        prefetch(reply + run.base_shift + run.reply_ahead)
        store_as(reply + run.base_shift, line, size, reply_type)
    return mix(sums, line if size == LINE_BYTES else only_first(line, size), reply >> 6) if run.base_shift else sums


@helper
def _update_lines(
    rule: int, step: Step, clipping: Clipping, run: _Run, gradient_type: int, reply_type: int, streaming: bool
) -> Any:
    sums, size = load(np.float64(0), 0, 0), np.int64(LINE_BYTES)
    for i in range(run.where.size >> 6):
        sums = _update_line(rule, step, clipping, run, i * size, size, gradient_type, reply_type, streaming, sums)
    return sums


@helper
def _update_usual_lines(rule: int, step: Step, scale: float, run: _Run, value_type: int, streaming: bool) -> Any:
    """The same loop, copied for the commonest cases. With its branches compiled away it takes a quarter less time."""
    clipping, descriptor, bfloat16 = (-math.inf, math.inf, scale), np.int64(STORED), np.int64(BFLOAT16)
    if PACED and value_type == STORED and not (step.gradient_ahead or run.offsets):  # as with one worker
        alone, own = Step(*step[:-4], step.gain_scale, 0.0, 0.0, False), _Run(*run[:-1], 0)
        return _update_lines(rule, alone, clipping, own, descriptor, descriptor, streaming)
    if streaming:
        return _update_lines(rule, step, clipping, run, descriptor, descriptor, np.bool_(True))
    if value_type == STORED:
        return _update_lines(rule, step, clipping, run, descriptor, descriptor, np.bool_(False))
    return _update_lines(rule, step, clipping, run, bfloat16, bfloat16, np.bool_(False))


_update_usual_lines_by_rule = dispatch.copied_for_each_rule(_update_usual_lines)


@helper
def _update_run(
    itemsize: Any,
    rule: int,
    step: Step,
    clipping: Clipping,
    run: _Run,
    gradient_type: int,
    reply_type: int,
    streaming: bool,
) -> int:
    """Returns the checksum of the reply."""
    low, high, scale = clipping
    if itemsize == 4 and gradient_type == reply_type != FLOAT16 and not (step.variant or clamps(low, high)):
        single = _Run(Location(np.float32(0), *run.where[1:]), *run[1:])  # so that no copies are made for float64
        sums = _update_usual_lines_by_rule(rule, (step, scale, single, gradient_type, streaming))
    else:
        sums = _update_lines(rule, step, clipping, run, gradient_type, reply_type, streaming)
    left = run.where.size & LINE_BYTES - 1
    if left:
        last, never = run.where.size - left, np.bool_(False)
        sums = _update_line(rule, step, clipping, run, last, left, gradient_type, reply_type, never, sums)
    return int(digest(sums))


@helper
def _apply_entry(
    like: Any, itemsize: int, rule: int, entry_step: Step, clipping: Clipping, descriptor: Any, entry: Any, source: int,
    target: int, lane_at: int, start: int, done: int, last: int, streamed: bool, pacing_at: int, pace: pacing.Pace,
    pin: int, offsets_at: int,
) -> None:  # fmt: skip
    """Applies an entry's elements from `done` to `last`. The journal numbers them from `start`."""
    ids, row_length, arrays = words(source + entry[IDS]), descriptor[at.ROW_LENGTH], 1 | entry_step.arrays << 1
    slots, pinned, checksum = slots_of(descriptor, entry, source), 0, np.int64(0)
    gradient_type, reply_type = entry[SOURCE_TYPE], entry[TARGET_TYPE]
    gradient_size, reply_size = size_as(itemsize, gradient_type), size_as(itemsize, reply_type)
    if lane_at:
        words(lane_at)[at.BLOCK_TENSOR], words(lane_at)[at.BLOCK_ARRAYS] = entry[TENSOR], arrays
    while done < last:
        n, offset, reply = last - done, done * itemsize, entry[TARGET] + done * reply_size
        ahead, reply_ahead, step, element = _BYTES_AHEAD, _BYTES_AHEAD, entry_step, done
        if entry[ROWS] != WHOLE:
            row, within = divmod(done, row_length)
            later = min(row + ROWS_AHEAD, entry[ROWS] - 1)
            if row >= pinned:
                pinned = index.pin_some(descriptor, pin, entry[TENSOR], slots, row, entry[ROWS])
            if descriptor[at.HEADER_AT] and not index.may_update(descriptor, slots[row], ids[row]):
                done += min(n, row_length - within)
                continue
            offset, reply = row_offset(descriptor, slots[row]), row_target(entry, ids, row, row_length * reply_size)
            ahead = row_offset(descriptor, slots[later]) - offset
            reply_ahead = row_target(entry, ids, later, row_length * reply_size) - reply
            n, offset, reply = min(n, row_length - within), offset + within * itemsize, reply + within * reply_size
            element = origin_of(entry, source, row) * row_length + within
            if PACED and pace.workers > 1:
                step = pacing.row_step(rule, step, pacing_at, pace, entry[TENSOR], ids[row])
        reply = 0 if target == NO_TARGET or entry[TARGET] == NO_TARGET else target + reply
        gradient = source + entry[SOURCE] + element * gradient_size
        streaming = streamed and entry[ROWS] == WHOLE and reply != 0 and reply_type == STORED
        offsets = offsets_at + offsets_size(done * itemsize, itemsize) if offsets_at else 0
        skew = (reply if streaming else offset) % LINE_BYTES
        if skew and entry[ROWS] == WHOLE:  # a short first block brings the rest onto whole cache lines
            n, streaming = min(n, (LINE_BYTES - skew + itemsize - 1) // itemsize), False
        if lane_at:
            n = min(n, at.BLOCK_BYTES // itemsize)
            journal.open_block(lane_at, descriptor, offset, n * itemsize, arrays, start + done, n)
        where = Location(
            like,
            descriptor[0] + offset,
            descriptor[1] + offset,
            descriptor[2] + offset,
            descriptor[3] + offset,
            n * itemsize,
            ahead,
        )
        shift = entry[BASE_SHIFT] if reply else 0
        streams_base = shift != 0 and entry[CHECKSUM] != 0 and (reply + shift) % LINE_BYTES == 0  # it is seldom read
        part = _update_run(
            itemsize,
            rule,
            step,
            clipping,
            _Run(where, gradient, reply, reply_ahead, shift, streams_base, offsets),
            gradient_type,
            reply_type,
            streaming,
        )
        done, checksum = done + n, np.int64(np.uint64(checksum) + np.uint64(part))
        if lane_at:
            journal.close_block(lane_at, start + done)
    if entry[CHECKSUM] and target != NO_TARGET:
        fetch_add(entry[CHECKSUM], checksum)


@noinline
def _apply_usual_rows(
    rule: int, step: Step, descriptor: Any, entry: Any, source: int, lane_at: int, start: int, first: int, last: int,
    pin: int,
) -> None:  # fmt: skip
    """As `_apply_entry`, for those that `are_usual_rows`. It spends far less on finding each."""
    length, arrays, keyed = descriptor[at.ROW_LENGTH], 1 | step.arrays << 1, descriptor[at.HEADER_AT] != 0
    ids, slots, values_at = words(source + entry[IDS]), slots_of(descriptor, entry, source), source + entry[SOURCE]
    origins, size, pinned = words(source + entry[IDS] + 16 * entry[ROWS]), 4 * length, 0
    shard_rows, unclipped = row_range(descriptor), (-math.inf, math.inf, 1.0)
    weights_at, first_at, second_at, third_at = descriptor[0], descriptor[1], descriptor[2], descriptor[3]
    if lane_at:
        words(lane_at)[at.BLOCK_TENSOR], words(lane_at)[at.BLOCK_ARRAYS] = entry[TENSOR], arrays
    for row in range(first, last):
        if row >= pinned:
            pinned = index.pin_some(descriptor, pin, entry[TENSOR], slots, row, last)
        if keyed and not index.may_update(descriptor, slots[row], ids[row]):
            continue
        offset = local_row(shard_rows, slots[row]) * size
        ahead = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last - 1)]) * size - offset
        if lane_at:
            journal.open_block(lane_at, descriptor, offset, size, arrays, start + row * length, length)
        where = Location(
            np.float32(0), weights_at + offset, first_at + offset, second_at + offset, third_at + offset, size, ahead
        )
        run = _Run(where, values_at + origins[row] * size, 0, 0, 0, False, 0)
        _update_lines(rule, step, unclipped, run, np.int64(STORED), np.int64(STORED), np.bool_(False))
        if lane_at:
            journal.close_block(lane_at, start + (row + 1) * length)


@noinline
def apply(
    addresses: Any, entries: Any, groups: Any, rule: int, rate_factor: float, clipping: Clipping, claims_at: int,
    journal_at: int, source: int, target: int, look_ahead: int, streamed: bool, first: int, pacing_at: int, slot: int,
    lane: int, lanes: int,
) -> int:  # fmt: skip
    """Applies this lane's share from where its journal stands, writing the reply to `target` as it goes.

    It starts at the entry `first` and wraps around. The journal's position goes on rising when it does.
    """
    start, total = gradient_elements(entries[:first]), gradient_elements(entries)
    sliced, wrapped = total < CACHED_ELEMENTS, 0
    lane_at = journal_at + lane * at.LANE_BYTES if journal_at else 0
    resume_at = words(lane_at)[at.POSITION] >> 1 if journal_at else 0
    float_mode = swap_float_mode(FLUSH_DENORMALS)  # a dead unit's moments decay into denormals, which are slow
    made_for, step, pace = (READ, 0, 0.0, 0, 1.0, False), NO_STEP, pacing.pace_of(pacing_at, slot)
    for e in range(first, first + len(entries)):
        if e == len(entries):
            start, wrapped = 0, total
        entry = entries[e if e < len(entries) else e - len(entries)]
        if entry[ACTION] < 0:
            continue
        done, last = lane_part(entry[COUNT], start, total, sliced, lane, lanes)
        by_row = row_wise.IS_COMPILED and groups[entry[ACTION], row_wise.OPTION] != 0
        length = max(addresses[entry[TENSOR], at.ROW_LENGTH], 1)
        if by_row or entry[HEIGHT] == SCATTERED_ROWS:  # each row belongs to the lane that has its first element
            done, last = -(-done // length) * length, -(-last // length) * length
        done = max(done, resume_at - wrapped - start)
        if done < last:
            descriptor, t = addresses[entry[TENSOR]], words(claims_at)[entry[TENSOR]]
            bound = floats(descriptor[at.WORDS_AT])[at.MOMENT_BOUND]
            workers = 1.0
            if PACED and entry[ROWS] == WHOLE:
                workers = pacing.tensor_workers(pace.workers, descriptor[at.WORDS_AT])
            offsets_at = (
                0 if look_ahead == NO_TARGET or entry[LOOK_AHEAD] == NO_TARGET else look_ahead + entry[LOOK_AHEAD]
            )
            wanted = entry[ACTION], t, bound, descriptor[at.ITEMSIZE], workers, offsets_at == 0
            if wanted != made_for:  # neighbours are usually alike
                made_for = wanted
                step = dispatch.make_step(rule, groups[entry[ACTION]], t, bound, rate_factor, descriptor[at.ITEMSIZE])
                if PACED and workers > 1:
                    step = paced.step_for(
                        rule, step, workers, pace.weight, pace.dense_agreement, pace.dense_backoff, offsets_at == 0
                    )
            pin = index.pin_at(descriptor, slot, lane)
            span = (source, target, lane_at, wrapped + start, done, last, streamed, pacing_at, pace, pin, offsets_at)
            is_usual = are_usual_rows(entry, length, done) and not (clips(clipping) or (PACED and pace.workers > 1))
            if by_row:
                row_wise.apply_entry(rule, step, clipping, descriptor, entry, *span, is_usual)
            elif is_usual:
                rows = done // length, last // length
                _apply_usual_rows(rule, step, descriptor, entry, source, lane_at, wrapped + start, *rows, pin)
            elif DOUBLES and descriptor[at.ITEMSIZE] == 8:
                _apply_entry(np.float64(0), 8, rule, step, clipping, descriptor, entry, *span)
            else:
                _apply_entry(np.float32(0), 4, rule, step, clipping, descriptor, entry, *span)
        start += entry[COUNT]
    stream_fence()
    swap_float_mode(float_mode)
    return -1
