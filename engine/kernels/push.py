"""A push from end to end, in one kernel: validate, open, apply, commit, reply.

`engine/layout.py` lists its writes in order, and says what a kill between any two leaves.
"""

import math
from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import (
    Addresses,
)
from hogwild.engine.calls.push import APPLIED, DROPPED, LOCKED_OUT, REFUSED, WRONG_UNIT, PushArgs, SlotArgs
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler import DOUBLES, PACED
from hogwild.engine.compiler.decorators import apart, helper, kernel
from hogwild.engine.compiler.intrinsics import (
    atomic_swap,
    copy,
    fence,
    fetch_add,
    floats,
    scramble,
    words,
    yield_core,
)
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.kernels import gradient_samples, marks, pacing, reading, update, validation
from hogwild.engine.kernels.conversion import copy_as, size_as
from hogwild.engine.kernels.spans import gradient_elements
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
from hogwild.protocol.staleness import is_paced, keeps_level, rate_factor

# Two small pushes at once would race for most of their elements, and waiting for one takes only microseconds. So one
# spins for about as long as three such pushes take. If the lock is held longer, its holder has lost its core.
_SMALL_ELEMENTS, _ELEMENTS_A_TRY, _FEWEST_TRIES = 1 << 16, 4, 1000

_rate_factor, _is_paced, _keeps_level = helper(rate_factor), helper(is_paced), helper(keeps_level)
_apply_lane = apart(update.apply, Addresses, SlotArgs, PushArgs, update.Attempt)
_check_lane = apart(validation.check_gradients, validation.Gradients, int)


@helper
def _record_at(slot: SlotArgs) -> int:
    return slot.control_at + 8 * (at.RECORDS + slot.number * at.RECORD_WORDS)


@helper
def _version(header: Any) -> int:
    total = header[at.ORIGIN]
    for number in range(header[at.SLOTS_USED]):
        total += header[at.PUSHES + number]
    return int(total)


@helper
def _note_staleness(slot: SlotArgs, staleness: int) -> None:
    record = words(_record_at(slot))
    record[at.STALENESS] = staleness
    record[at.STALENESS_SUM] += staleness
    record[at.STALENESS_MAX] = max(record[at.STALENESS_MAX], staleness)
    bucket = 0
    while bucket < at.BUCKETS - 1 and staleness >> bucket:
        bucket += 1
    fetch_add(slot.control_at + 8 * (at.HISTOGRAM + bucket), 1)
    fetch_add(slot.control_at + 8 * at.ALL_STALENESS, staleness)


@helper
def _is_locked_out(slot: SlotArgs) -> bool:
    """Whether a worker must not begin a push of its own. A hold stops only those that have a journal."""
    header = words(slot.control_at)
    return bool(header[at.CLOSED] != 0) | ((slot.journal_at != 0) & bool(header[at.HELD]))


@helper
def _needs_another_unit(addresses: Any, entries: Any, paced: bool) -> bool:
    if not DOUBLES:
        for e in range(len(entries)):
            if entries[e, ACTION] >= 0 and addresses[entries[e, TENSOR], at.ITEMSIZE] == 8:
                return True
    return paced and not PACED


@helper
def _validate(addresses: Any, push: PushArgs) -> int:
    """Returns the fault, or -1."""
    if not push.is_checked:
        gradients = validation.Gradients(entries=push.entries, source=push.source, low=-math.inf, high=math.inf)
        fault: int = run_lanes(push.split, _check_lane, (gradients, 0))
        if fault >= 0:
            return fault
    return int(validation.check_rows_and_buffers(addresses, push.entries, push.source))


@helper
def _open(addresses: Any, slot: SlotArgs, push: PushArgs, seq: int, based_on: int, paced: bool) -> bool:
    """Drops a stale push, or opens it and claims a step count for each of its tensors. False if it is locked out."""
    header, record_at, claims, entries = words(slot.control_at), _record_at(slot), words(slot.claims_at), push.entries
    record, version = words(record_at), _version(header)
    staleness = max(version - based_on, 0)
    factor = _rate_factor(header[at.POLICY], header[at.POLICY_LIMIT], staleness)
    if factor == 0:
        record[at.STATE] = 4 * seq + at.PHASE_DROPPED
        record[at.DROPPED] += 1
        fetch_add(slot.control_at + 8 * at.ALL_DROPPED, 1)
        _note_staleness(slot, staleness)
        return True

    if PACED and paced:
        pacing.measure(addresses, slot, push, version=version + 1, based_on=based_on)
    record[at.PUSHES_AFTER] = header[at.PUSHES + slot.number] + 1
    record[at.LANES] = push.split.lanes
    floats(record_at)[at.RATE_FACTOR] = factor
    if slot.journal_at:
        for lane in range(push.split.lanes):
            words(slot.journal_at + lane * at.LANE_BYTES)[at.POSITION] = 0
    for e in range(len(entries)):
        tensor, group = entries[e, TENSOR], entries[e, ACTION]
        if group >= 0:
            words_at = addresses[tensor, at.WORDS_AT]
            claims[tensor] = words(words_at)[at.STEP] + 1  # a repair uses this if a kill prevents the add below
            bounds = floats(words_at)
            bounds[at.MOMENT_BOUND] = dispatch.next_bound(slot.rule, (bounds[at.MOMENT_BOUND], push.groups[group]))
    before = record[at.STATE]
    fence()
    # This add is a full fence, as is the server's add to CLOSED or HELD. So either the check below sees the server's
    # write, or the server sees that this push is open.
    fetch_add(record_at + 8 * at.STATE, 4 * seq + at.PHASE_OPEN - before)
    if push.by_worker and _is_locked_out(slot):
        record[at.STATE] = before
        return False
    for e in range(len(entries)):
        if entries[e, ACTION] >= 0:
            tensor = entries[e, TENSOR]
            claims[tensor] = fetch_add(addresses[tensor, at.WORDS_AT] + 8 * at.STEP, 1) + 1
    _note_staleness(slot, staleness)
    return True


@helper
def _apply(
    addresses: Any, slot: SlotArgs, push: PushArgs, clipping: Clipping, seq: int, target: int, paced: bool
) -> None:
    """Applies the gradients from where the journal stands, in as many lanes as the push was opened with."""
    record_at = _record_at(slot)
    # Each of a worker's own pushes starts at a different entry. Otherwise a push just behind another would find
    # everything in cache, catch up, and then race the other for every element.
    first = (scramble(slot.worker + seq) >> 32 & 0xFFFFFF) % max(len(push.entries), 1) if push.by_worker else 0
    attempt = update.Attempt(
        rate_factor=floats(record_at)[at.RATE_FACTOR],
        clipping=clipping,
        first_entry=first,
        target=target,
        is_paced=paced,
    )
    split = Split(words(record_at)[at.LANES], push.split.threads, push.split.pool)
    run_lanes(split, _apply_lane, (addresses, slot, push, attempt))


@helper
def _commit(addresses: Any, slot: SlotArgs, push: PushArgs, seq: int, target: int) -> None:
    """Writes the model's buffers and marks, counts the push and closes it. Safe to repeat from any point."""
    for e in range(len(push.entries)):
        entry = push.entries[e]
        descriptor = addresses[entry[TENSOR]]
        if entry[ACTION] == WRITE:
            values, size = push.source + entry[SOURCE], entry[COUNT] * descriptor[at.ITEMSIZE]
            copy_as(descriptor[at.WEIGHTS_AT], np.int64(STORED), values, entry[SOURCE_TYPE], size)
            if target != NO_TARGET and entry[TARGET] != NO_TARGET and target + entry[TARGET] != values:
                copy_as(target + entry[TARGET], entry[TARGET_TYPE], values, entry[SOURCE_TYPE], size)
            if target != NO_TARGET and entry[BASE_SHIFT]:
                copy(target + entry[TARGET] + entry[BASE_SHIFT], values, size_as(size, entry[SOURCE_TYPE]))
    marks.mark_push(addresses, push.entries, push.source)
    record = words(_record_at(slot))
    fence()
    words(slot.control_at)[at.PUSHES + slot.number] = record[at.PUSHES_AFTER]
    fence()
    record[at.STATE] = 4 * seq + at.PHASE_DONE


@kernel
def push(
    addresses: Addresses, slot: SlotArgs, push: PushArgs, clipping: Clipping, *, seq: int, based_on: int
) -> tuple[int, int]:
    """Applies a new push, finishes an open one, or repeats the reply to one that is done. `seq` tells which.

    Returns the outcome, and with it the model's version or, if the push is REFUSED, the fault.
    """
    header, record = words(slot.control_at), words(_record_at(slot))
    paced = _is_paced(header[at.POLICY])
    if _needs_another_unit(addresses, push.entries, paced):
        return WRONG_UNIT, 0
    fault = _validate(addresses, push)
    if fault >= 0:
        return REFUSED, fault
    if record[at.ID] != slot.worker:
        return LOCKED_OUT, 0

    paced = paced and slot.pacing_at != 0
    is_new, elements = seq > record[at.STATE] >> 2, gradient_elements(push.entries)
    is_small, small_lock_at = (
        slot.journal_at != 0 and elements <= _SMALL_ELEMENTS,
        slot.control_at + 8 * at.SMALL_PUSH_LOCK,
    )
    if is_new:
        if push.by_worker and _is_locked_out(slot):  # `_open` checks too, but only after pacing has counted the push
            return LOCKED_OUT, 0
        if record[at.STATE] & 3 == at.PHASE_OPEN:  # the worker gave up on its last push
            record[at.STATE] += at.PHASE_DONE - at.PHASE_OPEN
            fetch_add(slot.control_at + 8 * at.ALL_PARTIAL, 1)
        gradient_samples.measure(addresses, slot, push, clipping, _keeps_level(header[at.POLICY]))
        for _ in range(_FEWEST_TRIES + elements // _ELEMENTS_A_TRY if is_small else 0):
            if not atomic_swap(small_lock_at, 1):
                break
        # One thread of a process claims step counts at a time. If a kill caught two doing so, a count could be lost.
        while atomic_swap(slot.claim_lock_at, 1):
            yield_core()
        opened = _open(addresses, slot, push, seq, based_on, paced)
        atomic_swap(slot.claim_lock_at, 0)
        if not opened:
            return LOCKED_OUT, 0

    written_to = NO_TARGET  # a new push writes its reply as it updates. Any other reads all of its reply afterwards
    if record[at.STATE] & 3 == at.PHASE_OPEN:
        written_to = push.target if is_new else NO_TARGET
        _apply(addresses, slot, push, clipping, seq, written_to, paced)
        _commit(addresses, slot, push, seq, written_to)
    version = _version(header)
    if is_small:
        atomic_swap(small_lock_at, 0)  # even if this push never got the lock, since its holder may be dead
    if push.target != NO_TARGET:
        reply = reading.Read(push.entries, source=push.source, target=push.target, all_entries=written_to == NO_TARGET)
        reading.read(addresses, reply, lane=np.int64(0), lanes=np.int64(1))
    return DROPPED if record[at.STATE] & 3 == at.PHASE_DROPPED else APPLIED, version
