"""Adam, with ε added before the bias correction. As torch.optim.SparseAdam."""

from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.rules import adam
from hogwild.engine.rules.common import Coefficients, column

_EPS = column("eps")

move, next_bound, PACED_BY_ROOT = adam.move, adam.next_bound, adam.PACED_BY_ROOT


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    rate, _, beta1, gain, beta2, floor, amsgrad = adam.coefficients(options, rate, t, bound)
    return Coefficients(
        rate=rate,
        eps=options[_EPS],
        first_decay=beta1,
        first_gain=gain,
        second_decay=beta2,
        floor=floor,
        variant=amsgrad,
    )
