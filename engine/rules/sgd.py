"""b = μ·b + (1−dampening)·g;  p −= lr·b, or with Nesterov p −= lr·(g + μ·b). As torch.optim.SGD."""

from typing import Any

from hogwild.engine.llvm.compiler import helper
from hogwild.engine.llvm.vectors import store
from hogwild.engine.rules.common import Coefficients, Location, Step, column, read

_DAMPENING = column("dampening")
_MOMENTUM = column("momentum")
_NESTEROV = column("nesterov")


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    gain = 1 - options[_DAMPENING] if t > 1 else 1.0
    return Coefficients(
        rate=rate,
        eps=0.0,
        first_decay=options[_MOMENTUM],
        first_gain=gain,
        second_decay=0.0,
        floor=0.0,
        variant=options[_NESTEROV] != 0,
    )


@helper
def move(g: Any, where: Location, step: Step) -> Any:
    if not step.arrays:
        return step.rate * g
    momentum = step.first_decay
    b = momentum * read(where, where.first) + step.first_gain * g
    store(where.first, b, where.size)
    return step.rate * (g + momentum * b if step.variant else b)
