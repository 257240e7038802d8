"""s += g;  p −= lr·g. On every `delay`-th push also b = μ·b + s;  s = 0;  p −= lr·μ·b. Liu et al. 2024, with c = 0.

So a round of pushes adds up to one step of Nesterov's method on their sum.
"""

from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.vectors import store
from hogwild.engine.rules.common import Coefficients, Location, Step, column, moves, read

PACED_BY_ROOT = False
_DELAY = column("delay")
_MOMENTUM = column("momentum")


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    ends_round = options[_MOMENTUM] != 0 and t % max(int(options[_DELAY]), 1) == 0
    return Coefficients(
        rate=rate, eps=0.0, first_decay=options[_MOMENTUM], first_gain=1.0, second_decay=0.0, floor=0.0,
        variant=ends_round,
    )  # fmt: skip


@helper
def move(g: Any, where: Location, step: Step) -> Any:
    if not step.arrays:
        return moves(step, g, g, 1.0)
    total = read(where, where.second) + g
    if not step.variant:
        store(where.second, total, where.size)
        return moves(step, g, g, 1.0)
    store(where.second, 0.0 * g, where.size)
    b = step.first_decay * read(where, where.first) + total
    store(where.first, b, where.size)
    return moves(step, g + step.first_decay * b, g, 1.0)
