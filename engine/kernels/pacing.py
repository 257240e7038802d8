"""`staleness="auto"`: what is measured as each push begins. docs/staleness.md gives the method and its sources.

A *round* is as many pushes as there are workers pushing. `rules.paced` uses these measures to make a round act like
one synchronous step. With one worker they change nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.push import PushArgs, SlotArgs
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.intrinsics import floats, mix, scramble, words
from hogwild.engine.kernels.elements import LEAST_SPACING, MOST_SAMPLES, element, sample_spacing
from hogwild.engine.kernels.gradient_samples import is_unlike
from hogwild.engine.kernels.spans import origin_of
from hogwild.engine.rules import paced
from hogwild.engine.rules.common import Step
from hogwild.engine.rules.dispatch import PACED_BY_ROOT
from hogwild.protocol.entries import ACTION, COUNT, IDS, ROWS, TENSOR, WHOLE
from hogwild.protocol.limits import WORKERS

_ON_TIME_ROUNDS = 2  # a gradient that is staler counts for less
_COUNTED_ROUNDS = 4  # staleness beyond this comes from a pause, and says nothing of the number of workers
_ROUNDS_OF_WORKERS, _ROUNDS_OF_AGREEMENT, _PUSHES_OF_INTERVAL = 2, 4, 8  # the spans of the moving means
_ROUNDS_OF_SIZE, _LEAST_RECENT = 64, 16.0
_SPIKE = 16  # the most usual gradients that one counts as, so that one bad batch does not look like lasting noise
_GROWTH = math.log(4)  # gradients whose energy has grown further are a sign of divergence
_LEAST_SIGNAL = 0.003  # so that growth can raise it
_OSCILLATION = 0.5  # a cosine: gradients two rounds apart that are more opposed than this start a backoff
_PROGRESS = 0.5  # gradients that are more alike than this may grow freely, as they do on leaving a plateau
_SNAPSHOTS_OF_OSCILLATION = 4
# Recovery is slow, or the oscillation would keep returning.
_BACKOFF_GAIN, _RECOVERY, _MOST_BACKOFF = 0.25, 0.1, math.log(32)
# If growth goes on at half the rate, the rate is not its cause. It becomes the usual size, and adds little backoff.
_FIRST_BACKOFF, _MOST_BACKOFF_FOR_GROWTH = 0.7, 1.1
_ALONE = 0.02  # a mean of fewer other workers than this counts as none, so that it can reach zero
_STEADY = 0.25  # a tensor that misses fewer pushes than this, for each that it gets, counts as being in all
_HOT = 1.5  # a row is hot if it is pushed more often than this in a round
_SAMPLES_A_ROW = 4
_SKIPPED_BY_TWO = 0b11000  # two workers need only a rough measure, so they use a quarter of a large model's sample


class Pace(NamedTuple):
    """What was measured as a push opened."""

    pacing_at: int
    workers: float
    weight: float  # of its gradient, which is less than 1 if it is very stale
    dense_agreement: float  # from 0, if consecutive gradients are all noise, to 1, if they are the same
    row_agreement: float
    dense_backoff: float  # a further factor on the rate, for the warm-up and while the weights oscillate
    row_backoff: float


class _Sampled(NamedTuple):
    """Elements of an entry's values, of which one in every `spacing` is sampled."""

    key: int  # of the first, in a table of samples
    start: int
    length: int
    spacing: int
    skipped: int  # a mask: slots of the table that have any of these bits are left alone


@helper
def _hash(key: int) -> int:
    """A product's low bits do not depend on the key's high ones, which name the tensor, so those are mixed in first."""
    return int(scramble(key ^ scramble(key >> 44)) >> 32 & 0x7FFFFFFF)


@helper
def _key(tensor: int, position: int) -> int:
    return (tensor + 1 << 44) + position


@helper
def _row_key(tensor: int, row: int, length: int) -> int:
    """Returns the key of the first of a row's `length` positions. Ids that are too large are hashed."""
    return int(_key(tensor, (row if 0 <= row < 1 << 32 else mix(row) >> 32 & 0xFFFFFFFF) * length))


@helper
def _hot_row(pacing: int, key: int) -> int:
    return pacing + 8 * (at.HOT_ROWS + (_hash(key) & at.HOT_ROW_SLOTS - 1) * at.HOT_ROW_WORDS)


@helper
def row_workers(pacing: int, tensor: int, row: int) -> float:
    """Returns how many workers contend for a row. For most rows it is 1."""
    key = _row_key(tensor, row, np.int64(1))
    address = _hot_row(pacing, key)
    return float(max(floats(address)[at.ROW_WORKERS], 1.0)) if words(address)[at.ROW_KEY] == key else 1.0


@helper
def row_step(rule: int, step: Step, pace: Pace, tensor: int, row: int) -> Any:
    workers = row_workers(pace.pacing_at, tensor, row)
    if workers == 1:
        return step
    measures = paced.Measures(workers, weight=pace.weight, agreement=pace.row_agreement, backoff=pace.row_backoff)
    return paced.step_for(rule, step, measures, is_nesterov=np.bool_(True))


@helper
def dense_step(rule: int, step: Step, pace: Pace, workers: float, is_nesterov: bool, is_first: bool) -> Any:
    """A push that would repeat the model's first step has no rate, except for a tensor whose own first step it is."""
    backoff = 1.0 if is_first and not pace.dense_backoff else pace.dense_backoff
    measures = paced.Measures(workers, weight=pace.weight, agreement=pace.dense_agreement, backoff=backoff)
    return paced.step_for(rule, step, measures, is_nesterov)


@helper
def tensor_workers(workers: float, words_at: int) -> float:
    """Returns how many workers push a dense tensor. One task's head, or one expert of many, has fewer than all."""
    missed = floats(words_at)[at.PUSH_INTERVAL]
    return workers if missed < _STEADY else float(max(workers / (1 + missed), 1.0))


@helper
def pace_of(pacing: int, slot: int) -> Pace:
    """Returns the pace of a slot's open push."""
    if not pacing:
        return Pace(pacing, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    noted = floats(pacing + 8 * (at.PACES + slot * at.PACE_WORDS))
    return Pace(pacing, noted[0], noted[1], noted[2], noted[3], noted[4], noted[5])


@helper
def _count_workers(pacing: int, staleness: int) -> float:
    """Every other worker misses each push once, so the mean staleness is their number, whatever their speeds."""
    others = floats(pacing)[at.OTHERS]
    others += (min(staleness, _COUNTED_ROUNDS * (1 + others) - 1) - others) / (_ROUNDS_OF_WORKERS * (1 + others))
    others = floats(pacing)[at.OTHERS] = 0.0 if others < _ALONE else min(others, WORKERS - 1.0)
    return float(1 + others)


@helper
def _note_tensor(words_at: int, version: int, workers: float) -> None:
    last, words(words_at)[at.LAST_PUSHED] = words(words_at)[at.LAST_PUSHED], version
    if last:
        missed, means = min(version - last - 1, _COUNTED_ROUNDS * workers), floats(words_at)
        means[at.PUSH_INTERVAL] += (missed - means[at.PUSH_INTERVAL]) / _PUSHES_OF_INTERVAL


@helper
def _note_row(pacing: int, key: int, version: int, based_on: int, workers: float) -> float:
    """Updates a row's frequency, an estimate of its pushes in a round. Returns how many workers contend for it."""
    address = _hot_row(pacing, key)
    marks, figures = words(address), floats(address)
    last = marks[at.ROW_PUSHED]
    frequency = figures[at.ROW_FREQUENCY] * min(max(1 - (version - last) / workers, 0.0), 1.0)
    if marks[at.ROW_KEY] != key:
        if frequency > _HOT:  # the many cold rows must not evict the few hot ones
            return 1.0
        marks[at.ROW_KEY], frequency = key, 0.0
    frequency = min(frequency + 1, workers)
    marks[at.ROW_PUSHED], figures[at.ROW_FREQUENCY] = version, frequency
    figures[at.ROW_WORKERS] = frequency if last > based_on else 1.0
    return float(figures[at.ROW_WORKERS])


@helper
def _compare(table: int, entry: Any, source: int, sampled: _Sampled, sums: tuple[float, ...]) -> tuple[float, ...]:
    """Replaces a table's old samples with new ones. Returns the sums of new × old, new² and old², with these added."""
    (key, start, count, spacing, skipped), (both, new, old) = sampled, sums
    first = _hash(key)
    for number in range((count + spacing - 1) // spacing):
        if first + number & skipped:
            continue
        # Not evenly spaced, or the sample of a matrix could all lie in one column.
        position = number * spacing + (_hash(first + number) & spacing - 1)
        if position < count:
            address = table + 16 * (first + number & at.SAMPLE_SLOTS - 1)
            value, before = element(entry, source, start + position), floats(address)[1]
            if words(address)[0] == key + position:
                both, new, old = both + value * before, new + value * value, old + before * before
            words(address)[0], floats(address)[1] = key + position, value
    return both, new, old


@helper
def _growth(means_at: int) -> float:
    """The log of how far the gradients' energy has grown beyond what is harmless."""
    means = floats(means_at)
    return float(max(means[at.RECENT_SIZE] - means[at.USUAL_SIZE] - _GROWTH, 0.0))


@helper
def _agreement(means_at: int, sums: tuple[float, ...], workers: float, rule: int) -> float:
    """Consecutive gradients share their signal but not their noise, so their product estimates the signal."""
    means, energy = floats(means_at), sums[1] / 2 + sums[2] / 2
    if 0 < energy < math.inf:
        gain, usual = 1 / (_ROUNDS_OF_AGREEMENT * workers), means[at.ENERGY]
        counted = min(_SPIKE * usual / energy, 1.0) if usual else 1.0
        means[at.SHARED] += gain * (counted * sums[0] - means[at.SHARED])
        means[at.ENERGY] += gain * (counted * energy - usual)
        count, size = means[at.SAMPLED] + 1, math.log(energy)
        means[at.SAMPLED] = count
        means[at.RECENT_SIZE] += (size - means[at.RECENT_SIZE]) / min(count, max(workers, _LEAST_RECENT))
        backing_off = 0 < means[at.BACKOFF] < _FIRST_BACKOFF and _growth(means_at) > 0
        if size < means[at.USUAL_SIZE] or not backing_off:  # or a slow divergence would become the usual size
            means[at.USUAL_SIZE] += (size - means[at.USUAL_SIZE]) / min(count, _ROUNDS_OF_SIZE * workers)
    if not means[at.ENERGY] > 0:
        return 1.0
    signal = min(max(means[at.SHARED] / means[at.ENERGY], 0.0), 1.0)
    if PACED_BY_ROOT >> rule & 1:
        return float(signal)
    # When SGD starts to diverge, its noise grows with its signal. So noise that has grown must not raise the rate.
    discount = math.exp(-2 * _growth(means_at))
    signal = max(signal, _LEAST_SIGNAL)
    return float(signal / (signal + (1 - signal) * discount))


@noinline
def _sample(addresses: Any, entries: Any, source: int, pacing: int, number: int) -> tuple[tuple[float, ...], ...]:
    """Compares a push with a table of samples. Returns the sums for its dense tensors, and for its contended rows."""
    table, spacing = pacing + 8 * (at.SAMPLES + 2 * at.SAMPLE_SLOTS * number), sample_spacing(entries)
    skipped = _SKIPPED_BY_TWO if floats(pacing)[at.OTHERS] < 1.5 and spacing > LEAST_SPACING else 0
    dense_sums = row_sums = (0.0, 0.0, 0.0)
    rows_left = MOST_SAMPLES // _SAMPLES_A_ROW
    for e in range(len(entries)):
        entry, tensor = entries[e], entries[e, TENSOR]
        if entry[ACTION] < 0:
            continue
        if entry[ROWS] == WHOLE:
            whole = _Sampled(
                key=_key(tensor, np.int64(0)), start=0, length=entry[COUNT], spacing=spacing, skipped=skipped
            )
            dense_sums = _compare(table, entry, source, whole, dense_sums)
            continue
        ids, length, row_spacing = words(source + entry[IDS]), addresses[tensor, at.ROW_LENGTH], 1
        while length > row_spacing * _SAMPLES_A_ROW:
            row_spacing *= 2
        for row in range(entry[ROWS]):
            if rows_left and row_workers(pacing, tensor, ids[row]) > _HOT:
                key, rows_left = _row_key(tensor, ids[row], length), rows_left - 1
                start = origin_of(entry, source, row) * length
                one_row = _Sampled(key=key, start=start, length=length, spacing=row_spacing, skipped=0)
                row_sums = _compare(table, entry, source, one_row, row_sums)
    return dense_sums, row_sums


@helper
def _snapshot_due(pacing: int, version: int, workers: float) -> int:
    """Returns the snapshot table that is due, or 0 for none. Each is due once in two rounds."""
    due, taken = floats(pacing)[at.SNAPSHOT_DUE], words(pacing)[at.SNAPSHOTS_TAKEN]
    if version < due:
        return 0
    floats(pacing)[at.SNAPSHOT_DUE] = max(due, version - 1.0) + 2 * workers / at.SNAPSHOTS
    words(pacing)[at.SNAPSHOTS_TAKEN] = taken + 1
    return int(1 + taken % at.SNAPSHOTS)


@helper
def _backoff(means_at: int, sums: tuple[float, ...], workers: float, rule: int) -> float:
    """Returns a further factor on the rate, since a rate that suits one worker may be too high for stale gradients.

    The weights then oscillate with a period of four or five rounds, so a gradient opposes the one from two rounds
    before. Noise and steady progress do not. Quicker oscillations look like noise, and show only as growth.
    """
    means, size = floats(means_at), math.sqrt(sums[1]) * math.sqrt(sums[2])
    if workers == 1:
        means[at.BACKOFF] = 0.0
    elif 0 < size < math.inf:
        oscillation = means[at.OSCILLATION] = (
            means[at.OSCILLATION] - (sums[0] / size + means[at.OSCILLATION]) / _SNAPSHOTS_OF_OSCILLATION
        )
        pressure = (oscillation - _OSCILLATION) * (1.0 if oscillation > _OSCILLATION else _RECOVERY)
        if oscillation > -_PROGRESS and means[at.BACKOFF] < _MOST_BACKOFF_FOR_GROWTH and not PACED_BY_ROOT >> rule & 1:
            pressure += min(_growth(means_at), 2.0)
        means[at.BACKOFF] = min(max(means[at.BACKOFF] + _BACKOFF_GAIN * pressure, 0.0), _MOST_BACKOFF)
    return math.exp(-means[at.BACKOFF] * (1 - 1 / workers))


@noinline
def measure(addresses: Any, slot: SlotArgs, push: PushArgs, version: int, based_on: int) -> None:
    """Stores the pace of the push that will make `version`. A retry reads it back, so both attempts use the same."""
    entries, source, rule, pacing = push.entries, push.source, slot.rule, slot.pacing_at
    staleness = max(version - 1 - based_on, 0)
    workers = _count_workers(pacing, staleness)
    weight = min(_ON_TIME_ROUNDS * workers / (1 + staleness), 1.0)
    has_dense, most_for_a_row = False, 1.0
    for e in range(len(entries)):
        entry, tensor = entries[e], entries[e, TENSOR]
        if entry[ACTION] >= 0 and entry[ROWS] == WHOLE:
            has_dense = True
            _note_tensor(addresses[tensor, at.WORDS_AT], version, workers)
        elif entry[ACTION] >= 0:
            ids = words(source + entry[IDS])
            for row in range(entry[ROWS]):
                contenders = _note_row(pacing, _row_key(tensor, ids[row], np.int64(1)), version, based_on, workers)
                most_for_a_row = max(most_for_a_row, contenders)
    with_last = with_snapshot = ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0))
    if workers > 1 and weight == 1:
        with_last = _sample(addresses, entries, source, pacing, np.int64(0))
        table = _snapshot_due(pacing, version, workers)
        if table:
            with_snapshot = _sample(addresses, entries, source, pacing, table)
    noted = floats(pacing + 8 * (at.PACES + slot.number * at.PACE_WORDS))
    noted[0], noted[1] = workers, weight
    for kind in range(2):  # dense, then rows
        means_at = pacing + 8 * (at.ROW_MEANS if kind else at.DENSE_MEANS)
        noted[2 + kind] = _agreement(means_at, with_last[kind], workers, rule)
        noted[4 + kind] = _backoff(means_at, with_snapshot[kind], workers, rule)
    noted[4] *= paced.warm_up(rule, workers, version, based_on)
    if is_unlike(slot) and not PACED_BY_ROOT >> rule & 1:
        # Unlike workers' gradients look like noise, but raising the rate for that makes the weights swing each round.
        noted[2] = max(noted[2], 1 / (1 + math.sqrt(workers)))
    shown = 0 if has_dense else 1
    share = paced.rate_share(rule, workers if has_dense else most_for_a_row, noted[2 + shown])
    floats(pacing)[at.RATE_CUT] = 1 - share * noted[4 + shown]
