"""Any rule's step under `staleness="auto"`, given what `kernels.pacing` has measured."""

import math

from hogwild.engine.llvm.compiler import helper
from hogwild.engine.rules.common import Step
from hogwild.engine.rules.dispatch import PACED_BY_ROOT

# A gradient arrives a round late. Looking one round ahead makes up for that, and nearly another damps the swings.
_ROUNDS_AHEAD = 2.0  # times the momentum
_LEAN = 0.25  # the share of the other workers that are expected to push a gradient like this one
_MOST_LEAN = 1.0  # in single-worker steps. Further, and a worker's own gradients could feed on one another


@helper
def rate_share(kernel: int, workers: float, agreement: float) -> float:
    """Gradients that are all noise keep the whole rate, and ones that are all alike share it."""
    share = 1 / (1 + (workers - 1) * agreement)
    return math.sqrt(share) if PACED_BY_ROOT >> kernel & 1 else share


@helper
def _changed(
    step: Step, share: float, weight: float, momentum: float, intake: float, reach: float, lean: float
) -> Step:
    return Step(
        step.adjusted or weight != 1, step.sign * weight, step.decay, 1 - (1 - step.keep) * share, step.rate * share,
        step.eps_inside, step.eps_outside, momentum, step.first_gain * intake, step.second_decay, step.floor,
        step.variant, step.arrays, intake, reach, lean,
    )  # fmt: skip


@helper
def for_row(kernel: int, step: Step, workers: float, weight: float, agreement: float) -> Step:
    """A row is read afresh before its next use, so looking ahead would be lost on it. Slower momentum needs that."""
    return _changed(step, rate_share(kernel, workers, agreement), weight, step.first_decay, 1.0, 0.0, 0.0)


@helper
def for_tensor(kernel: int, step: Step, workers: float, weight: float, agreement: float) -> Step:
    """Momentum decays by the round. It keeps torch's scale, so that saved state suits any number of workers."""
    share, momentum, intake, reach = rate_share(kernel, workers, agreement), step.first_decay, 1.0, 0.0
    if 0 < step.first_decay < 1:
        momentum = step.first_decay ** (1 / workers)
        intake, reach = (1 - momentum) / (1 - step.first_decay), _ROUNDS_AHEAD * step.first_decay * (workers - 1)
    lean = min(_LEAN * (workers - 1), _MOST_LEAN / share) * step.first_gain
    return _changed(step, share, weight, momentum, intake, reach, lean)
