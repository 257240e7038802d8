"""v = α·v + (1−α)·g²;  p −= lr·g / (√v + ε). If centered, v − mean(g)² replaces v. As torch.optim.RMSprop."""

from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.vectors import if_above, mul_add, sqrt, store
from hogwild.engine.rules.common import (
    SLACK,
    Coefficients,
    Location,
    Step,
    at_least,
    column,
    further,
    larger,
    moves,
    read,
)

PACED_BY_ROOT = False  # its first steps are ten times the rate, so with the root it oscillates
_ALPHA = column("alpha")
_CENTERED = column("centered")
_EPS = column("eps")
_MOMENTUM = column("momentum")


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    return Coefficients(
        rate=rate,
        eps=options[_EPS],
        first_decay=options[_MOMENTUM],
        first_gain=1.0,
        second_decay=options[_ALPHA],
        floor=0.0,
        variant=options[_CENTERED] != 0,
    )


@helper
def move(g: Any, where: Location, step: Step) -> Any:
    alpha, gain, old = step.second_decay, 1 - step.second_decay, read(where, where.first)
    if step.variant:
        mean = read(where, where.second)
        # Only a race leaves v below the squared mean. Use the v that a single large gradient would have left.
        old = if_above(mean * mean, old * SLACK, mean * mean * (1 / larger(gain, 1e-6)), old)
        v = alpha * old + gain * g * g
        change = g - mean
        mean = mean + gain * change
        store(where.second, mean, where.size)
        variance = at_least(v - mean * mean, alpha * gain * change * change)
    else:
        v = variance = mul_add(gain * g, g, alpha * old)
    store(where.first, v, where.size)
    scale = sqrt(variance + step.eps_inside) + step.eps_outside
    if step.arrays == 1:
        return moves(step, g, g, scale)
    move = scaled = g / scale
    if step.arrays & 4:
        move = step.first_gain * scaled + step.first_decay * read(where, where.third)
        store(where.third, move, where.size)
    return step.rate * move, step.rate * further(step, move, scaled)
