"""s += g²;  p −= lr / (1 + (t−1)·lr_decay) · g / (√s + ε). Duchi et al. 2011, as torch.optim.Adagrad."""

from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.vectors import mul_add, sqrt, store
from hogwild.engine.rules.common import Coefficients, Location, Step, column, moves, read

PACED_BY_ROOT = True
_EPS = column("eps")
_LR_DECAY = column("lr_decay")


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    rate /= 1 + (t - 1) * options[_LR_DECAY]
    return Coefficients(
        rate=rate, eps=options[_EPS], first_decay=0.0, first_gain=1.0, second_decay=0.0, floor=0.0, variant=False
    )


@helper
def move(g: Any, where: Location, step: Step) -> Any:
    s = mul_add(g, g, read(where, where.first))
    store(where.first, s, where.size)
    return moves(step, g, g, sqrt(s + step.eps_inside) + step.eps_outside)
