"""Any rule's step under `staleness="auto"`, given what `kernels.pacing` has measured."""

import math
from typing import NamedTuple

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.rules.common import Step
from hogwild.engine.rules.dispatch import NORMALIZED, PACED_BY_ROOT

# A gradient arrives a round late. Looking one round ahead makes up for that, and looking further damps oscillation.
_ROUNDS_AHEAD = 2.0  # times the momentum
# Of offsets. Their second term damps too, and with many workers the two would overshoot.
_MOST_ROUNDS_AHEAD, _MOST_ROUNDS_AHEAD_NORMALIZED = 1.6, 1.4
# The fraction of the other workers that are expected to push a gradient like this one, and what momentum adds to that.
_GRADIENT_AHEAD, _GRADIENT_AHEAD_OF_MOMENTUM = 0.25, 0.4
# Of all that a gradient would ever move a single worker. Any further, and a worker's own could amplify one another.
_MOST_GRADIENT_AHEAD, _MOST_GRADIENT_AHEAD_BY_ROOT = 0.5, 1.0
_WARM_UP_ROUNDS = 8
_FIRST_PUSHES = 16  # by then the count of workers, and so the warm-up, has caught up enough
_FEW = 4  # workers. So few do not oscillate, and damping them only slows them
_NOISIEST = 9  # workers. If more add up their noise at the whole rate, normalized steps end further from the minimum


class Measures(NamedTuple):
    """The fields of a `kernels.pacing.Pace` that apply to one tensor or row."""

    workers: float
    weight: float
    agreement: float
    backoff: float


@helper
def rate_share(rule: int, workers: float, agreement: float) -> float:
    """Returns the factor on the rate: 1 for gradients that are all noise, and less the more they agree."""
    share = 1 / (1 + (workers - 1) * agreement)
    if NORMALIZED >> rule & 1:
        share = min(share, _NOISIEST / workers)
    return math.sqrt(share) if PACED_BY_ROOT >> rule & 1 else share


@helper
def damping(workers: float) -> float:
    """Returns how far the measures for many workers apply: not at all for few, and wholly for twice as many."""
    return min(max(workers / _FEW - 1, 0.0), 1.0)


@helper
def warm_up(rule: int, workers: float, version: int, based_on: int) -> float:
    """Returns a further factor on a new model's rate.

    A round is like one synchronous step at √n times the rate. That is too much for many workers' first rounds. The
    first push, before any staleness has been seen, makes the whole first round's step.
    """
    repeats_first_step = based_on == 0 and 1 < version <= _FIRST_PUSHES
    times = 0.0 if repeats_first_step else 2 - damping(workers) + version / workers / _WARM_UP_ROUNDS
    return min(times / math.sqrt(workers), 1.0) if NORMALIZED >> rule & 1 else 1.0


@helper
def step_for(rule: int, step: Step, measures: Measures, is_nesterov: bool) -> Step:
    """Momentum decays once a round. It stays on torch's scale, so that saved state suits any number of workers."""
    workers, weight, agreement, backoff = measures
    beta, share = step.first_decay if 0 < step.first_decay < 1 else 0.0, rate_share(rule, workers, agreement)
    momentum, gain_scale = step.first_decay, 1.0
    if beta:
        momentum = beta ** (1 / workers)
        # A push with no rate repeats the first step, which has already filled the momentum for its round.
        gain_scale = (1 - momentum) / (1 - beta if backoff else 1.0)
    gain, pushes_ahead = step.first_gain * gain_scale, _ROUNDS_AHEAD * (workers - 1)
    if is_nesterov:
        # The worker gets no offsets, either because this is a row, which is read again before its next use, or because
        # it asked for none. So the weights themselves stay ahead: each step adds this gradient's effect on the offsets.
        moves = beta * pushes_ahead / momentum if beta else 0.0
        moves_ahead, gradient_ahead = -moves * (1 - momentum), moves * gain
    else:
        most = (_MOST_GRADIENT_AHEAD_BY_ROOT if PACED_BY_ROOT >> rule & 1 else _MOST_GRADIENT_AHEAD) / (1 - beta)
        expected = (_GRADIENT_AHEAD + _GRADIENT_AHEAD_OF_MOMENTUM * beta * damping(workers)) * (workers - 1)
        most_rounds = _MOST_ROUNDS_AHEAD_NORMALIZED if NORMALIZED >> rule & 1 else _MOST_ROUNDS_AHEAD
        moves_ahead = beta * (pushes_ahead - damping(workers) * max(pushes_ahead - most_rounds * workers, 0.0))
        gradient_ahead = min(expected, most / share) * step.first_gain
    share *= backoff
    adjusted = step.adjusted or weight != 1
    return Step(
        adjusted=adjusted, sign=step.sign * weight, decay=step.decay, keep=1 - (1 - step.keep) * share,
        rate=step.rate * share, eps_inside=step.eps_inside, eps_outside=step.eps_outside, first_decay=momentum,
        first_gain=gain, second_decay=step.second_decay, floor=step.floor, variant=step.variant, arrays=step.arrays,
        gain_scale=gain_scale, moves_ahead=moves_ahead, gradient_ahead=gradient_ahead, weights_follow=is_nesterov,
    )  # fmt: skip
