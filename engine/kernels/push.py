"""A push from end to end, in one kernel: check, begin, apply, commit."""

import math
from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.push import APPLIED, DROPPED, GONE, REFUSED, WRONG_UNIT
from hogwild.engine.compiler import DOUBLES, PACED
from hogwild.engine.compiler.decorators import helper, kernel
from hogwild.engine.compiler.intrinsics import atomic_swap, copy, fence, fetch_add, floats, scramble, words, yield_core
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.kernels import pacing, reading, update, validation
from hogwild.engine.kernels.conversion import CLIPPING, copy_as, size_as
from hogwild.engine.kernels.spans import ARRAYS, gradient_elements
from hogwild.engine.rules import dispatch
from hogwild.protocol.entries import (
    ACTION,
    BASE_SHIFT,
    COUNT,
    NO_TARGET,
    SOURCE,
    SOURCE_TYPE,
    STORED,
    TARGET,
    TARGET_TYPE,
    TENSOR,
    WRITE,
    Clipping,
)
from hogwild.protocol.staleness import is_paced, rate_factor

# Two small pushes at once would race for most of their elements, and waiting for one takes microseconds.
# The wait is for about three such pushes. A holder that takes longer has lost its core.
_SMALL_ELEMENTS, _ELEMENTS_A_TRY, _FEWEST_TRIES = 1 << 16, 4, 1000


@helper
def _record(control: int, slot: int) -> int:
    return control + 8 * (at.RECORDS + slot * at.RECORD_WORDS)


@helper
def _version(control: int) -> int:
    header = words(control)
    total = header[at.ORIGIN]
    for slot in range(header[at.SLOTS_USED]):
        total += header[at.PUSHES + slot]
    return int(total)


_rate_factor, _is_paced = helper(rate_factor), helper(is_paced)


@helper
def _note_staleness(control: int, record: Any, staleness: int) -> None:
    record[at.STALENESS] = staleness
    record[at.STALENESS_SUM] += staleness
    record[at.STALENESS_MAX] = max(record[at.STALENESS_MAX], staleness)
    bucket = 0
    while bucket < at.BUCKETS - 1 and staleness >> bucket:
        bucket += 1
    fetch_add(control + 8 * (at.HISTOGRAM + bucket), 1)
    fetch_add(control + 8 * at.ALL_STALENESS, staleness)


@helper
def _is_kept_out(header: Any, journal: int) -> bool:
    return bool(header[at.CLOSED] != 0) | ((journal != 0) & bool(header[at.HELD]))


@helper
def _is_beyond_this_unit(addresses: Any, entries: Any, is_paced: bool) -> bool:
    if not DOUBLES:
        for e in range(len(entries)):
            if entries[e, ACTION] >= 0 and addresses[entries[e, TENSOR], at.ITEMSIZE] == 8:
                return True
    return is_paced and not PACED


@helper
def _begin(
    addresses: Any, entries: Any, groups: Any, rule: int, control: int, slot: int, seq: int, based_on: int,
    claims_at: int, journal: int, lanes: int, source: int, pacing_at: int, own: bool,
) -> bool:  # fmt: skip
    """Drops a push, or opens it and claims a step count for each of its tensors. False if it is kept out."""
    header, record_at, claims = words(control), _record(control, slot), words(claims_at)
    record = words(record_at)
    latest = _version(control)
    staleness = max(latest - based_on, 0)
    factor = _rate_factor(header[at.POLICY], header[at.POLICY_LIMIT], staleness)
    if factor == 0:
        record[at.STATE] = 4 * seq + at.PHASE_DROPPED
        record[at.DROPPED] += 1
        fetch_add(control + 8 * at.ALL_DROPPED, 1)
        _note_staleness(control, record, staleness)
        return True

    if PACED and pacing_at:
        pacing.measure(addresses, entries, source, rule, pacing_at, slot, latest + 1, based_on)
    record[at.PUSHES_AFTER] = header[at.PUSHES + slot] + 1
    record[at.LANES] = lanes
    floats(record_at)[at.RATE_FACTOR] = factor
    if journal:
        for lane in range(lanes):
            words(journal + lane * at.LANE_BYTES)[at.POSITION] = 0
    for e in range(len(entries)):
        tensor, group = entries[e, TENSOR], entries[e, ACTION]
        if group >= 0:
            words_at = addresses[tensor, at.WORDS_AT]
            claims[tensor] = words(words_at)[at.STEP] + 1  # a repair uses this if a kill prevents the add below
            bounds = floats(words_at)
            bounds[at.MOMENT_BOUND] = dispatch.next_bound(rule, (bounds[at.MOMENT_BOUND], groups[group]))
    before = record[at.STATE]
    fence()
    # The fence pairs with the one in closing or holding the arena: either we see that, or the server sees us open.
    fetch_add(record_at + 8 * at.STATE, 4 * seq + at.PHASE_OPEN - before)
    if own and _is_kept_out(header, journal):
        record[at.STATE] = before
        return False
    for e in range(len(entries)):
        if entries[e, ACTION] >= 0:
            tensor = entries[e, TENSOR]
            claims[tensor] = fetch_add(addresses[tensor, at.WORDS_AT] + 8 * at.STEP, 1) + 1
    _note_staleness(control, record, staleness)
    return True


@helper
def _commit(addresses: Any, entries: Any, control: int, slot: int, seq: int, source: int, target: int) -> None:
    """Writes the buffers and closes the push. Safe to repeat from any point."""
    for e in range(len(entries)):
        entry = entries[e]
        descriptor = addresses[entry[TENSOR]]
        if entry[ACTION] == WRITE:
            values, size = source + entry[SOURCE], entry[COUNT] * descriptor[at.ITEMSIZE]
            copy_as(descriptor[at.WEIGHTS_AT], np.int64(STORED), values, entry[SOURCE_TYPE], size)
            if target != NO_TARGET and entry[TARGET] != NO_TARGET and target + entry[TARGET] != values:
                copy_as(target + entry[TARGET], entry[TARGET_TYPE], values, entry[SOURCE_TYPE], size)
            if target != NO_TARGET and entry[BASE_SHIFT]:
                copy(target + entry[TARGET] + entry[BASE_SHIFT], values, size_as(size, entry[SOURCE_TYPE]))
    record = words(_record(control, slot))
    fence()
    words(control)[at.PUSHES + slot] = record[at.PUSHES_AFTER]
    fence()
    record[at.STATE] = 4 * seq + at.PHASE_DONE


@kernel(f"UniTuple(i8, 2)({ARRAYS}, f8[:, ::1], {'i8, ' * 13} b1, b1, b1, {CLIPPING}, {SPLIT})")
def push(
    addresses: Any, entries: Any, groups: Any, rule: int, control: int, slot: int, worker: int, seq: int,
    based_on: int, claims_at: int, journal: int, claim_lock_at: int, pacing_at: int, source: int, target: int,
    look_ahead: int, own: bool, streamed: bool, measured: bool, clipping: Clipping, split: Any,
) -> tuple[int, int]:  # fmt: skip
    """Applies a push, finishes it, or only answers it again. Returns the outcome, and the version or the fault.

    A push is `own` if its worker applies it, or began to. If `measured`, its gradients have been checked already.
    """
    record, is_paced = words(_record(control, slot)), _is_paced(words(control)[at.POLICY])
    if _is_beyond_this_unit(addresses, entries, is_paced):
        return WRONG_UNIT, 0
    fault = -1 if measured else run_lanes(split, validation.check_gradients, (entries, source, -math.inf, math.inf, 0))
    if fault < 0:
        fault = validation.check_rows_and_buffers(addresses, entries, source)
    if fault >= 0:
        return REFUSED, fault
    if record[at.ID] != worker:
        return GONE, 0
    if not is_paced:
        pacing_at = 0
    fresh, turn = seq > record[at.STATE] >> 2, control + 8 * at.SMALL_PUSH_LOCK
    elements = gradient_elements(entries)
    in_turn = journal != 0 and elements <= _SMALL_ELEMENTS
    if fresh:
        if own and _is_kept_out(words(control), journal):  # as `_begin` would find, but only after measuring the push
            return GONE, 0
        if record[at.STATE] & 3 == at.PHASE_OPEN:  # the worker gave up on its last push
            record[at.STATE] += at.PHASE_DONE - at.PHASE_OPEN
            fetch_add(control + 8 * at.ALL_PARTIAL, 1)
        for _ in range(_FEWEST_TRIES + elements // _ELEMENTS_A_TRY if in_turn else 0):
            if not atomic_swap(turn, 1):
                break
        # A process's threads take turns here. If two were killed while claiming step counts, one could be lost.
        while atomic_swap(claim_lock_at, 1):
            yield_core()
        begun = _begin(
            addresses, entries, groups, rule, control, slot, seq, based_on, claims_at, journal, split[0],
            source, pacing_at, own,
        )  # fmt: skip
        atomic_swap(claim_lock_at, 0)
        if not begun:
            return GONE, 0
    written = NO_TARGET  # where the new weights went as they were made
    if record[at.STATE] & 3 == at.PHASE_OPEN:
        lanes, factor = record[at.LANES], floats(_record(control, slot))[at.RATE_FACTOR]
        written = target if fresh else NO_TARGET
        # A worker's own pushes each start at a different tensor. Otherwise one just behind another would find
        # everything in cache, catch up, and race it for every element from then on.
        first = (scramble(worker + seq) >> 32 & 0xFFFFFF) % max(len(entries), 1) if own else 0
        job = (
            addresses, entries, groups, rule, factor, clipping, claims_at, journal, source, written, look_ahead,
            streamed, first, pacing_at, slot,
        )  # fmt: skip
        run_lanes((lanes, split[1], split[2]), update.apply, job)
        _commit(addresses, entries, control, slot, seq, source, written)
    latest = _version(control)
    if in_turn:
        atomic_swap(turn, 0)  # even if it never had the turn, whose holder may be dead
    if target != NO_TARGET:
        reading.read(addresses, entries, source, target, written == NO_TARGET, np.int64(0), np.int64(1))
    return DROPPED if record[at.STATE] & 3 == at.PHASE_DROPPED else APPLIED, latest
