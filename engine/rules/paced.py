"""Any rule's step under `staleness="auto"`, given what `kernels.pacing` has measured."""

import math

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.rules.common import Step
from hogwild.engine.rules.dispatch import PACED_BY_ROOT

# A gradient arrives a round late. Looking one round ahead makes up for that, and nearly another damps the swings.
_ROUNDS_AHEAD = 2.0  # times the momentum
_GRADIENT_AHEAD = 0.25  # the share of the other workers that are expected to push a gradient like this one
# In single-worker steps. Further, and a worker's own gradients could feed on one another.
_MOST_GRADIENT_AHEAD, _MOST_GRADIENT_AHEAD_BY_ROOT = 0.5, 1.0


@helper
def rate_share(rule: int, workers: float, agreement: float) -> float:
    """Gradients that are all noise keep the whole rate, and ones that are all alike share it."""
    share = 1 / (1 + (workers - 1) * agreement)
    return math.sqrt(share) if PACED_BY_ROOT >> rule & 1 else share


@helper
def step_for(
    rule: int, step: Step, workers: float, weight: float, agreement: float, backoff: float, is_nesterov: bool
) -> Step:
    """Momentum decays by the round. It keeps torch's scale, so that saved state suits any number of workers."""
    share, momentum, gain_scale, moves_ahead = rate_share(rule, workers, agreement), step.first_decay, 1.0, 0.0
    if 0 < step.first_decay < 1:
        momentum = step.first_decay ** (1 / workers)
        gain_scale, moves_ahead = (
            (1 - momentum) / (1 - step.first_decay),
            _ROUNDS_AHEAD * step.first_decay * (workers - 1),
        )
    most_ahead = _MOST_GRADIENT_AHEAD_BY_ROOT if PACED_BY_ROOT >> rule & 1 else _MOST_GRADIENT_AHEAD
    gain, gradient_ahead = (
        step.first_gain * gain_scale,
        min(_GRADIENT_AHEAD * (workers - 1), most_ahead / share) * step.first_gain,
    )
    if is_nesterov:
        # Its worker takes no offsets: it is a row, which is read afresh before its next use, or has not asked for any.
        # So the weights themselves stay ahead: each step adds the change that this gradient makes to the look-ahead.
        moves_ahead, gradient_ahead = (
            (-moves_ahead * (1 - momentum) / momentum, moves_ahead * gain / momentum) if moves_ahead else (0.0, 0.0)
        )
    share *= backoff
    return Step(
        step.adjusted or weight != 1, step.sign * weight, step.decay, 1 - (1 - step.keep) * share, step.rate * share,
        step.eps_inside, step.eps_outside, momentum, gain, step.second_decay, step.floor, step.variant, step.arrays,
        gain_scale, moves_ahead, gradient_ahead, is_nesterov,
    )  # fmt: skip
