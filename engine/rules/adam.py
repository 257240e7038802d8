"""m, v = moving means of g, g²;  p −= lr·m̂ / (√v̂ + ε). Kingma and Ba 2015, as torch.optim.Adam.

A race can keep one worker's m and another's v, so v is floored at the least that m implies.
"""

import math
from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.vectors import mul_add, sqrt, store
from hogwild.engine.rules.common import SLACK, Coefficients, Location, Step, at_least, column, larger, moves, read

PACED_BY_ROOT = NORMALIZED = True
_AMSGRAD = column("amsgrad")
_BETA1 = column("beta1")
_BETA2 = column("beta2")
_EPS = column("eps")


@helper
def next_bound(bound: float, options: Any) -> float:
    """The most that m²/v can be after one more serial step, by Cauchy-Schwarz. With the default betas it nears 52.9.

    It is advanced step by step, so that it stays true when a scheduler moves the betas. It never falls, because a
    sparse row may have skipped steps.
    """
    beta1, beta2 = options[_BETA1], options[_BETA2]
    fresh = (1 - beta1) ** 2 / (1 - beta2)
    if bound == 0 or beta1 == 0:
        return larger(bound, fresh)
    carried = beta1 * beta1 / beta2
    if bound < 0:
        return fresh / (1 - carried) if carried < 1 else math.inf
    return larger(bound, carried * bound + fresh)


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    beta1, beta2 = options[_BETA1], options[_BETA2]
    correction = math.sqrt(1 - beta2 ** float(t))  # moved out of the square root, onto the rate and ε
    rate *= correction / (1 - beta1 ** float(t))
    floor = 1 / (bound * SLACK) if bound > 0 else 0.0
    return Coefficients(
        rate=rate,
        eps=options[_EPS] * correction,
        first_decay=beta1,
        first_gain=1 - beta1,
        second_decay=beta2,
        floor=floor,
        variant=options[_AMSGRAD] != 0,
    )


@helper
def move(g: Any, where: Location, step: Step) -> Any:
    beta2, m = step.second_decay, read(where, where.first)
    m = mul_add(step.first_gain, g - m, m)
    v = at_least(mul_add((1 - beta2) * g, g, beta2 * read(where, where.second)), step.floor * m * m)
    store(where.first, m, where.size)
    store(where.second, v, where.size)
    if step.variant:
        v = at_least(v, read(where, where.third))
        store(where.third, v, where.size)
    return moves(step, m, g, sqrt(v) + step.eps_outside)
