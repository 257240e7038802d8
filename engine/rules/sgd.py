"""b = μ·b + (1−dampening)·g;  p −= lr·b, or with Nesterov p −= lr·(g + μ·b). As torch.optim.SGD."""

from typing import Any

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.vectors import store
from hogwild.engine.rules.common import Coefficients, Location, Step, column, further, read

PACED_BY_ROOT = False
_DAMPENING = column("dampening")
_MOMENTUM = column("momentum")
_NESTEROV = column("nesterov")
# torch does not damp the gradient that starts the momentum, which may come late. A tensor's `bound` tracks that.
_UNPUSHED, _NEVER_HAD_MOMENTUM, _BEGINS_MOMENTUM, _HAS_MOMENTUM = 0.0, 1.0, 2.0, 3.0


@helper
def next_bound(bound: float, options: Any) -> float:
    if options[_MOMENTUM] == 0:
        return _NEVER_HAD_MOMENTUM if bound == _UNPUSHED or bound == _NEVER_HAD_MOMENTUM else _HAS_MOMENTUM  # noqa: SIM109
    return _BEGINS_MOMENTUM if bound == _NEVER_HAD_MOMENTUM else _HAS_MOMENTUM


@helper
def coefficients(options: Any, rate: float, t: int, bound: float) -> Coefficients:
    gain = 1 - options[_DAMPENING] if t > 1 and bound != _BEGINS_MOMENTUM else 1.0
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
        return step.rate * g, step.rate * step.gradient_ahead * g
    momentum = step.first_decay
    b = momentum * read(where, where.first) + step.first_gain * g
    store(where.first, b, where.size)
    direction = step.gain_scale * g + momentum * b if step.variant else b
    return step.rate * direction, step.rate * further(step, direction, g)
