"""Applies a push's gradients, block by block under the journal, and writes the reply in the same loop."""

import math
from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.push import PushArgs, SlotArgs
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
    Span,
    Update,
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
from hogwild.engine.rules import dispatch
from hogwild.engine.rules.common import NO_STEP, Location, Step, locate, shifted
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


class Attempt(NamedTuple):
    """What `kernels.push` has decided for one attempt at an open push."""

    rate_factor: float
    clipping: Clipping
    first_entry: int  # the entries before it come last
    target: int  # NO_TARGET if the push is being resumed
    is_paced: bool


class _Run(NamedTuple):
    """Consecutive elements of a tensor, to be updated."""

    where: Location  # of the first, with the size of the whole run
    span: Span
    done: int  # the entry's elements before the first
    offset: int  # of the first, in each of the tensor's arrays
    gradient: int
    reply: int  # zero for none
    reply_ahead: int  # how far beyond the reply to prefetch
    base_shift: int  # from the reply to the worker's base copy, or zero
    streams_base: bool
    offsets: int  # where the look-ahead offsets go, or zero


class _Formats(NamedTuple):
    """How a run is read and answered. Where these are constants, the branches on them are compiled away."""

    gradient_type: int
    reply_type: int
    streams_reply: bool


@helper
def _update_line(update: Update, run: _Run, formats: _Formats, start: int, size: int, sums: Any) -> Any:
    """Updates `size` bytes from `start`, at most a cache line. Returns the checksum's `sums` with that line added."""
    like, gradient_type, reply_type = run.where.like, formats.gradient_type, formats.reply_type
    gradient, reply = run.gradient + size_as(start, gradient_type), run.reply + size_as(start, reply_type)
    prefetch(gradient + _BYTES_AHEAD)
    g = clip(load_as(like, gradient, size, gradient_type), update.clipping)
    line, offsets = dispatch.update(update.rule, g, shifted(run.where, start, size, run.where.ahead), update.step)
    if PACED and run.offsets:
        offsets_at = run.offsets + (start >> 1 if isinstance(like, np.float32) else start)
        store_as(offsets_at, offsets, size, np.int64(BFLOAT16))
    if formats.streams_reply:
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
def _open_block(update: Update, run: _Run, start: int, size: int) -> int:
    """For `size` bytes from `start`. Returns how many of the entry's elements will be done after them."""
    shift = 2 if isinstance(run.where.like, np.float32) else 3
    done, count, arrays = run.done + (start >> shift), size >> shift, 1 | update.step.arrays << 1
    journal.open_block(run.span, done, count=count, offset=run.offset + start, size=size, arrays=arrays)
    return done + count


@helper
def _update_block(update: Update, run: _Run, formats: _Formats, start: int, size: int, sums: Any) -> Any:
    """As `_update_line`, for whole lines that fit in a block of the journal."""
    done, line = _open_block(update, run, start, size), np.int64(LINE_BYTES)
    for i in range(size >> 6):
        sums = _update_line(update, run, formats, start + i * line, line, sums)
    journal.close_block(run.span, done)
    return sums


@helper
def _update_lines(update: Update, run: _Run, formats: _Formats) -> Any:
    """Updates a run's whole cache lines. Returns the sums of their checksum."""
    sums, full, whole = load(np.float64(0), 0, 0), run.where.size & -at.BLOCK_BYTES, run.where.size & -LINE_BYTES
    for start in range(0, full, at.BLOCK_BYTES):  # a constant size is unrolled
        sums = _update_block(update, run, formats, start, np.int64(at.BLOCK_BYTES), sums)
    return _update_block(update, run, formats, full, whole - full, sums) if whole > full else sums


@helper
def _update_usual_lines(rule: int, step: Step, scale: float, run: _Run, value_type: int, streaming: bool) -> Any:
    """`_update_lines`, specialised for the commonest cases. Without its branches it takes a quarter less time."""
    clipping = -math.inf, math.inf, scale
    if PACED and value_type == STORED and not (step.gradient_ahead or run.offsets):  # as with one worker
        no_look_ahead, no_offsets = Step(*step[:-4], step.gain_scale, 0.0, 0.0, False), _Run(*run[:-1], 0)
        return _update_lines(Update(rule, no_look_ahead, clipping), no_offsets, _Formats(STORED, STORED, streaming))
    update = Update(rule, step, clipping)
    if streaming:
        return _update_lines(update, run, _Formats(STORED, STORED, streams_reply=True))
    if value_type == STORED:
        return _update_lines(update, run, _Formats(STORED, STORED, streams_reply=False))
    return _update_lines(update, run, _Formats(BFLOAT16, BFLOAT16, streams_reply=False))


_update_usual_lines_by_rule = dispatch.copied_for_each_rule(_update_usual_lines)


@helper
def _update_run(itemsize: Any, update: Update, run: _Run, formats: _Formats) -> int:
    """Returns the checksum of the reply."""
    (low, high, scale), (gradient_type, reply_type, streaming) = update.clipping, formats
    if itemsize == 4 and gradient_type == reply_type != FLOAT16 and not (update.step.variant or clamps(low, high)):
        single = _Run(Location(np.float32(0), *run.where[1:]), *run[1:])  # so that float64 is not specialised too
        sums = _update_usual_lines_by_rule(update.rule, (update.step, scale, single, gradient_type, streaming))
    else:
        sums = _update_lines(update, run, formats)
    left = run.where.size & LINE_BYTES - 1
    if left:
        unstreamed = _Formats(gradient_type, reply_type, streams_reply=False)
        done = _open_block(update, run, run.where.size - left, left)
        sums = _update_line(update, run, unstreamed, run.where.size - left, left, sums)
        journal.close_block(run.span, done)
    return int(digest(sums))


@helper
def _apply_entry(like: Any, itemsize: int, update: Update, span: Span, pace: pacing.Pace) -> None:
    """Applies a span in runs. A run ends where its row does."""
    entry, descriptor, source, target, done = span.entry, span.descriptor, span.source, span.target, span.first
    ids, row_length, arrays = words(source + entry[IDS]), descriptor[at.ROW_LENGTH], 1 | update.step.arrays << 1
    slots, pinned, checksum = slots_of(descriptor, entry, source), 0, np.int64(0)
    gradient_type, reply_type = entry[SOURCE_TYPE], entry[TARGET_TYPE]
    gradient_size, reply_size = size_as(itemsize, gradient_type), size_as(itemsize, reply_type)
    journal.begin_entry(span, arrays)
    while done < span.last:
        count, offset, reply = span.last - done, done * itemsize, entry[TARGET] + done * reply_size
        ahead, reply_ahead, step, element = _BYTES_AHEAD, _BYTES_AHEAD, update.step, done
        if entry[ROWS] != WHOLE:
            row, within = divmod(done, row_length)
            count, later = min(count, row_length - within), min(row + ROWS_AHEAD, entry[ROWS] - 1)
            if row >= pinned:
                pinned = index.pin_some(descriptor, span.pins_at, entry[TENSOR], slots, row, entry[ROWS])
            if descriptor[at.HEADER_AT] and not index.may_update(descriptor, slots[row], ids[row]):
                done += count
                continue
            offset, reply = row_offset(descriptor, slots[row]), row_target(entry, ids, row, row_length * reply_size)
            ahead = row_offset(descriptor, slots[later]) - offset
            reply_ahead = row_target(entry, ids, later, row_length * reply_size) - reply
            offset, reply = offset + within * itemsize, reply + within * reply_size
            element = origin_of(entry, source, row) * row_length + within
            if PACED and pace.workers > 1:
                step = pacing.row_step(update.rule, step, pace, entry[TENSOR], ids[row])
        reply = 0 if target == NO_TARGET or entry[TARGET] == NO_TARGET else target + reply
        streaming = span.streams_reply and entry[ROWS] == WHOLE and reply != 0 and reply_type == STORED
        skew = (reply if streaming else offset) % LINE_BYTES
        if skew and entry[ROWS] == WHOLE:  # a short first run aligns the rest with cache lines
            count, streaming = min(count, (LINE_BYTES - skew + itemsize - 1) // itemsize), False
        shift = entry[BASE_SHIFT] if reply else 0
        # A base copy that has a checksum is seldom read, so it need not be in cache.
        streams_base = shift != 0 and entry[CHECKSUM] != 0 and (reply + shift) % LINE_BYTES == 0
        offsets = span.offsets_at + offsets_size(done * itemsize, itemsize) if span.offsets_at else 0
        run = _Run(
            where=shifted(locate(like, descriptor), offset, count * itemsize, ahead),
            span=span,
            done=done,
            offset=offset,
            gradient=source + entry[SOURCE] + element * gradient_size,
            reply=reply,
            reply_ahead=reply_ahead,
            base_shift=shift,
            streams_base=streams_base,
            offsets=offsets,
        )
        formats = _Formats(gradient_type, reply_type, streaming)
        part = _update_run(itemsize, Update(update.rule, step, update.clipping), run, formats)
        done, checksum = done + count, np.int64(np.uint64(checksum) + np.uint64(part))
    if entry[CHECKSUM] and target != NO_TARGET:
        fetch_add(entry[CHECKSUM], checksum)


@noinline
def _apply_usual_rows(rule: int, step: Step, span: Span) -> None:
    """A quicker `_apply_entry`, for a span that meets `are_usual_rows` and needs no clipping or pacing."""
    entry, descriptor, source = span.entry, span.descriptor, span.source
    length, arrays, keyed = descriptor[at.ROW_LENGTH], 1 | step.arrays << 1, descriptor[at.HEADER_AT] != 0
    ids, slots, values_at = words(source + entry[IDS]), slots_of(descriptor, entry, source), source + entry[SOURCE]
    origins, size, pinned, last = words(source + entry[IDS] + 16 * entry[ROWS]), 4 * length, 0, span.last // length
    shard_rows, table = row_range(descriptor), locate(np.float32(0), descriptor)
    update = Update(rule, step, (-math.inf, math.inf, 1.0))
    formats = _Formats(STORED, STORED, streams_reply=False)
    journal.begin_entry(span, arrays)
    for row in range(span.first // length, last):
        if row >= pinned:
            pinned = index.pin_some(descriptor, span.pins_at, entry[TENSOR], slots, row, last)
        if keyed and not index.may_update(descriptor, slots[row], ids[row]):
            continue
        offset = local_row(shard_rows, slots[row]) * size
        ahead = local_row(shard_rows, slots[min(row + ROWS_AHEAD, last - 1)]) * size - offset
        run = _Run(
            where=shifted(table, offset, size, ahead), span=span, done=row * length, offset=offset,
            gradient=values_at + origins[row] * size, reply=0, reply_ahead=0, base_shift=0, streams_base=False,
            offsets=0,
        )  # fmt: skip
        _update_block(update, run, formats, np.int64(0), size, load(np.float64(0), 0, 0))


@noinline
def apply(addresses: Any, slot: SlotArgs, push: PushArgs, attempt: Attempt, lane: int, lanes: int) -> int:
    """Applies this lane's elements, from where its journal stands.

    It starts at `attempt.first_entry` and wraps around. The journal's position goes on rising when it wraps.
    """
    entries, rule, first_entry = push.entries, slot.rule, attempt.first_entry
    start, total = gradient_elements(entries[:first_entry]), gradient_elements(entries)
    sliced, wrapped = total < CACHED_ELEMENTS, 0
    lane_at = slot.journal_at + lane * at.LANE_BYTES if slot.journal_at else 0
    resume_at = words(lane_at)[at.POSITION] >> 1 if lane_at else 0
    float_mode = swap_float_mode(FLUSH_DENORMALS)  # the moments of a dead neuron decay into denormals, which are slow
    pace = pacing.pace_of(slot.pacing_at if attempt.is_paced else 0, slot.number)
    step, step_inputs = NO_STEP, (READ, 0, 0.0, 0, 1.0, False)
    for e in range(first_entry, first_entry + len(entries)):
        if e == len(entries):
            start, wrapped = 0, total
        entry = entries[e if e < len(entries) else e - len(entries)]
        if entry[ACTION] < 0:
            continue
        descriptor, options = addresses[entry[TENSOR]], push.groups[entry[ACTION]]
        first, last = lane_part(entry[COUNT], start, total, sliced, lane, lanes)
        by_row, length = row_wise.IS_COMPILED and options[row_wise.OPTION] != 0, max(descriptor[at.ROW_LENGTH], 1)
        if by_row or entry[HEIGHT] == SCATTERED_ROWS:  # each row belongs to the lane that has its first element
            first, last = -(-first // length) * length, -(-last // length) * length
        first = max(first, resume_at - wrapped - start)
        if first < last:
            t, bound = words(slot.claims_at)[entry[TENSOR]], floats(descriptor[at.WORDS_AT])[at.MOMENT_BOUND]
            workers, offsets_at = 1.0, 0
            if PACED and entry[ROWS] == WHOLE:
                workers = pacing.tensor_workers(pace.workers, descriptor[at.WORDS_AT])
            if push.look_ahead != NO_TARGET and entry[LOOK_AHEAD] != NO_TARGET:
                offsets_at = push.look_ahead + entry[LOOK_AHEAD]
            inputs = entry[ACTION], t, bound, descriptor[at.ITEMSIZE], workers, offsets_at == 0
            if inputs != step_inputs:  # consecutive entries usually take the same step
                step_inputs = inputs
                step = dispatch.make_step(rule, options, t, bound, attempt.rate_factor, descriptor[at.ITEMSIZE])
                if PACED and workers > 1:
                    step = pacing.dense_step(rule, step, pace, workers, is_nesterov=offsets_at == 0, is_first=t == 1)
            span = Span(
                entry=entry, descriptor=descriptor, first=first, last=last, source=push.source, target=attempt.target,
                offsets_at=offsets_at, streams_reply=push.streams_reply, lane_at=lane_at, position=wrapped + start,
                pins_at=index.pins_of(descriptor, slot.number, lane),
            )  # fmt: skip
            update = Update(rule, step, attempt.clipping)
            is_usual = are_usual_rows(entry, length, first) and not (
                clips(attempt.clipping) or (PACED and pace.workers > 1)
            )
            if by_row:
                row_wise.apply_entry(update, span, pace, is_usual)
            elif is_usual:
                _apply_usual_rows(rule, step, span)
            elif DOUBLES and descriptor[at.ITEMSIZE] == 8:
                _apply_entry(np.float64(0), 8, update, span, pace)
            else:
                _apply_entry(np.float32(0), 4, update, span, pace)
        start += entry[COUNT]
    stream_fence()
    swap_float_mode(float_mode)
    return -1
