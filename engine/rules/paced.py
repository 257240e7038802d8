"""Any rule's step under `staleness="auto"`, given what `kernels.pacing` has measured."""

import math
from typing import NamedTuple

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.rules.common import Step
from hogwild.engine.rules.dispatch import PACED_BY_ROOT

# A gradient arrives a round late. Looking one round ahead makes up for that, and nearly another damps oscillation.
_ROUNDS_AHEAD = 2.0  # times the momentum
_GRADIENT_AHEAD = 0.25  # the fraction of the other workers that are expected to push a gradient like this one
# In steps of a single worker. Any further, and a worker's own gradients could amplify one another.
_MOST_GRADIENT_AHEAD, _MOST_GRADIENT_AHEAD_BY_ROOT = 0.5, 1.0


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
    return math.sqrt(share) if PACED_BY_ROOT >> rule & 1 else share


@helper
def step_for(rule: int, step: Step, measures: Measures, is_nesterov: bool) -> Step:
    """Momentum decays once a round. It stays on torch's scale, so that saved state suits any number of workers."""
    workers, weight, agreement, backoff = measures
    share, momentum, gain_scale, moves_ahead = rate_share(rule, workers, agreement), step.first_decay, 1.0, 0.0
    if 0 < step.first_decay < 1:
        momentum = step.first_decay ** (1 / workers)
        gain_scale = (1 - momentum) / (1 - step.first_decay)
        moves_ahead = _ROUNDS_AHEAD * step.first_decay * (workers - 1)
    most_ahead = _MOST_GRADIENT_AHEAD_BY_ROOT if PACED_BY_ROOT >> rule & 1 else _MOST_GRADIENT_AHEAD
    gain = step.first_gain * gain_scale
    gradient_ahead = min(_GRADIENT_AHEAD * (workers - 1), most_ahead / share) * step.first_gain
    if is_nesterov:
        # The worker gets no offsets, either because this is a row, which is read again before its next use, or because
        # it asked for none. So the weights themselves stay ahead: each step adds this gradient's effect on the offsets.
        gradient_ahead = moves_ahead * gain / momentum if moves_ahead else 0.0
        moves_ahead = -moves_ahead * (1 - momentum) / momentum if moves_ahead else 0.0
    share *= backoff
    adjusted = step.adjusted or weight != 1
    return Step(
        adjusted=adjusted, sign=step.sign * weight, decay=step.decay, keep=1 - (1 - step.keep) * share,
        rate=step.rate * share, eps_inside=step.eps_inside, eps_outside=step.eps_outside, first_decay=momentum,
        first_gain=gain, second_decay=step.second_decay, floor=step.floor, variant=step.variant, arrays=step.arrays,
        gain_scale=gain_scale, moves_ahead=moves_ahead, gradient_ahead=gradient_ahead, weights_follow=is_nesterov,
    )  # fmt: skip
