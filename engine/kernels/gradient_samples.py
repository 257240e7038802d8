"""Samples of each worker's gradients: their norm, and whether they differ from the other workers'.

A gradient is compared with an earlier one of its own worker, and with the one that another worker pushed just after
that. If the workers' data are alike, it is as close to the one as to the other. docs/staleness.md has the method.
"""

import math
from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.push import PushArgs, SlotArgs
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.intrinsics import floats, mix, pointer, words, zeroed_stack
from hogwild.engine.kernels.elements import element, sample_spacing
from hogwild.engine.kernels.spans import gradient_elements, origin_of
from hogwild.protocol.entries import ACTION, COUNT, ROWS, TENSOR, WHOLE, Clipping

# Only some pushes are sampled, so that a step costs no more. The first ones are closer together, to decide early.
_FIRST_PUSHES, _FIRST_PERIOD, _PERIOD = 128, 2, 16
_STEPS_BETWEEN_ROUNDS = 25  # a local optimizer's momentum makes closer rounds alike, whatever the data
_NORM_SAMPLES, _NORMS_AVERAGED = 512, 4
_SKETCH_BYTES = 8 * at.SKETCH_SIZE  # while it is being summed
_UNIT = 63.0  # a sketch has length 1, and the difference of two must fit in int8
# Page's cumulative sum: evidence is the excess of own over others' cosine, less a margin. Rounds are less noisy.
_MARGIN, _ENOUGH = 0.25, 7.0
_MARGIN_OF_ROUNDS, _ENOUGH_OF_ROUNDS = 0.2, 1.0
# Gradients with few directions have cosines near ±1 by chance. So an excess is capped, and counts for less if its
# variance is so high that the odds of a false alarm, exp(−2·margin·enough / variance), would be over exp(−10).
_MOST_EXCESS, _LOG_ODDS = 1.0, 10
_USUAL_WORKERS = 16  # with more, each needs more evidence, since any one of them could have it by chance
# Gradients differ less as training goes on, though the data are as before. So the verdict is slow to be withdrawn.
_MARGIN_ONCE_UNLIKE, _MOST_EVIDENCE = 0.08, 3.0  # the latter is in multiples of enough


@helper
def _figures_at(slot: SlotArgs, number: int) -> int:
    return slot.control_at + 8 * (at.WORKER_FIGURES + number * at.FIGURE_WORDS)


@noinline
def _sum_of_squares(addresses: Any, push: PushArgs, clipping: Clipping, seed: int) -> float:
    """Estimates it from other elements each time, and from some of every tensor."""
    entries, source, (low, high, factor) = push.entries, push.source, clipping
    spacing, total = gradient_elements(entries) // _NORM_SAMPLES + 1, 0.0
    for e in range(len(entries)):
        entry, count = entries[e], entries[e, COUNT]
        if entry[ACTION] < 0 or not count:
            continue
        length, first, squares = addresses[entry[TENSOR], at.ROW_LENGTH], mix(seed + (e << 40)) >> 8, 0.0
        samples = (count + spacing - 1) // spacing
        width = count / samples
        for number in range(samples):
            position = min(int((number + (mix(first + number) & 0xFFFFFF) / (1 << 24)) * width), count - 1)
            if entry[ROWS] != WHOLE:
                position = origin_of(entry, source, position // length) * length + position % length
            value = min(max(element(entry, source, position), low), high) * factor
            squares += value * value
        total += squares * width
    return total


@noinline
def _sketch(entries: Any, source: int, sketch_at: int) -> bool:
    """Adds a fixed sample of the dense gradients into a few sums, and scales those to length 1. False if they are 0."""
    sketch, spacing = floats(sketch_at), sample_spacing(entries)
    for e in range(len(entries)):
        entry, count = entries[e], entries[e, COUNT]
        if entry[ACTION] >= 0 and entry[ROWS] == WHOLE:
            for start in range(0, count, spacing):
                bits = mix((entry[TENSOR] + 1 << 44) + start)
                position = start + (bits >> 8 & spacing - 1)
                if position < count:
                    sketch[bits & at.SKETCH_SIZE - 1] += element(entry, source, position) * ((bits >> 6 & 2) - 1)
    squares = 0.0
    for i in range(at.SKETCH_SIZE):
        squares += sketch[i] * sketch[i]
    if not 0 < squares < math.inf:
        return False
    scale = 1 / math.sqrt(squares)
    for i in range(at.SKETCH_SIZE):
        sketch[i] *= scale
    return True


@helper
def _weigh(figures_at: int, excess: float, variance: float, workers: int) -> None:
    figures, numbers = words(figures_at), floats(figures_at)
    margin, enough = (_MARGIN_OF_ROUNDS, _ENOUGH_OF_ROUNDS) if figures[at.ROUND_STEPS] else (_MARGIN, _ENOUGH)
    weight = 1 / max(variance * _LOG_ODDS / (2 * margin * enough), 1.0)
    enough *= max(math.log(workers) / math.log(_USUAL_WORKERS), 1.0)
    margin = _MARGIN_ONCE_UNLIKE if figures[at.DIFFERS] else margin
    if not figures[at.ROUND_STEPS]:  # rounds of local steps are too few to wait for a second sample
        excess = min(excess, _MOST_EXCESS)
    evidence = numbers[at.EVIDENCE] + weight * (excess - margin)
    numbers[at.EVIDENCE] = min(max(evidence, 0.0), _MOST_EVIDENCE * enough)
    if evidence >= enough:
        figures[at.DIFFERS] = 1
    elif evidence <= 0:
        figures[at.DIFFERS] = 0


@noinline
def _compare(slot: SlotArgs, push: PushArgs, is_due: bool, unpaired: int) -> None:
    """Subtracts this push from the sketch of the slot `unpaired`, if any. If it `is_due`, it is weighed and kept."""
    header, own_at = words(slot.control_at), _figures_at(slot, slot.number)
    sketch_at = zeroed_stack(_SKETCH_BYTES)
    if not _sketch(push.entries, push.source, sketch_at):
        return
    sketch, own = floats(sketch_at), words(own_at)
    if unpaired >= 0:
        header[at.UNPAIRED] = 0
        other_at = _figures_at(slot, unpaired)
        if words(other_at)[at.SKETCH_STATE] == at.SKETCH_OWN:
            theirs = pointer(np.int8(0), other_at + 8 * at.SKETCH)
            for i in range(at.SKETCH_SIZE):
                theirs[i] -= np.int8(np.rint(_UNIT * sketch[i]))
            words(other_at)[at.SKETCH_STATE] = at.SKETCH_PAIRED
    if is_due:
        kept, excess, variance = pointer(np.int8(0), own_at + 8 * at.SKETCH), 0.0, 0.0
        for i in range(at.SKETCH_SIZE):
            term = sketch[i] * kept[i] / _UNIT
            excess, variance = excess + term, variance + term * term
            kept[i] = np.int8(np.rint(_UNIT * sketch[i]))
        if own[at.SKETCH_STATE] == at.SKETCH_PAIRED:
            _weigh(own_at, excess, variance, max(header[at.WORKERS_PRESENT], 1))
        own[at.SKETCH_STATE], header[at.UNPAIRED] = at.SKETCH_OWN, slot.number + 1
        if own[at.DIFFERS]:
            header[at.UNLIKE] = 1


@helper
def measure(addresses: Any, slot: SlotArgs, push: PushArgs, clipping: Clipping, keeps_level: bool) -> None:
    """Called once for each new push."""
    header, figures_at = words(slot.control_at), _figures_at(slot, slot.number)
    figures, numbers = words(figures_at), floats(figures_at)
    count, steps = figures[at.MEASURED], figures[at.ROUND_STEPS]
    period = 2 + (_STEPS_BETWEEN_ROUNDS - 1) // steps if steps else _FIRST_PERIOD if count < _FIRST_PUSHES else _PERIOD
    # Even gaps could keep in step with an oscillation of the weights, which would then look like a worker's own data.
    is_due = count % period == (0 if steps or count < period else (mix(count // period) >> 8 & 0xFFFFFF) % period)
    if is_due or steps:
        squares = _sum_of_squares(addresses, push, clipping, count)
        if squares < math.inf:
            span = min(count // (1 if steps else period) + 1, _NORMS_AVERAGED)
            numbers[at.MEAN_SQUARES] += (squares - numbers[at.MEAN_SQUARES]) / span
    figures[at.MEASURED] = count + 1
    if (keeps_level or steps != 0) and header[at.WORKERS_PRESENT] > 1 and not figures[at.EXEMPT]:
        unpaired = header[at.UNPAIRED] - 1
        if unpaired == slot.number or not 0 <= unpaired < header[at.SLOTS_USED]:
            unpaired = -1
        if is_due or unpaired >= 0:
            _compare(slot, push, is_due, unpaired)


@helper
def is_unlike(slot: SlotArgs) -> bool:
    """Whether this worker is one of several whose data differ."""
    return bool(words(slot.control_at)[at.UNLIKE] != 0 and words(_figures_at(slot, slot.number))[at.EXEMPT] == 0)
