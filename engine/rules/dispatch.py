"""Calls whichever rule a model has, and does the part that all rules share."""

import importlib
from typing import Any

import numpy as np

from hogwild.engine.calls.push import KERNELS, STATE_BITS
from hogwild.engine.compiler import RULE
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.restartable import shrink_and_move
from hogwild.engine.rules.common import Location, Step, column, larger, read

_DECOUPLED = column("decoupled_weight_decay")
_EPS_INSIDE_SQRT = column("eps_inside_sqrt")
_LR = column("lr")
_MAXIMIZE = column("maximize")
_WEIGHT_DECAY = column("weight_decay")

_MODULES = {
    index: importlib.import_module(f"hogwild.engine.rules.{name}")
    for index, name in enumerate(KERNELS)
    if RULE in ("", name)
}
PACED_BY_ROOT = sum(module.PACED_BY_ROOT << index for index, module in _MODULES.items())  # a bit for each rule
NORMALIZED = sum(getattr(module, "NORMALIZED", False) << index for index, module in _MODULES.items())


def _switch(functions: dict[int, Any]) -> Any:
    """Makes `call(index, arguments)`. It compiles to a chain of tests, with one copy of each function inlined."""
    function = next(iter(functions.values()))
    others = {index: other for index, other in functions.items() if other is not function}
    if not others:
        return helper(lambda index, arguments: function(*arguments))
    indices, call_others = sum(1 << index for index in functions.keys() - others.keys()), _switch(others)
    return helper(
        lambda index, arguments: function(*arguments) if indices >> index & 1 else call_others(index, arguments)
    )


def copied_for_each_rule(function: Any) -> Any:
    """Makes `call(rule, arguments)`, with a copy of `function(rule, *arguments)` compiled for each rule."""

    if len(_MODULES) == 1:
        return helper(lambda rule, arguments: function(rule, *arguments))

    def copy_for(index: int) -> Any:
        return helper(lambda *arguments: function(np.int64(index), *arguments))

    copies = {module.move: copy_for(index) for index, module in _MODULES.items()}
    return _switch({index: copies[module.move] for index, module in _MODULES.items()})


@helper
def _same_bound(bound: float, options: Any) -> float:
    return bound


_coefficients = _switch({index: module.coefficients for index, module in _MODULES.items()})
_move = _switch({index: module.move for index, module in _MODULES.items()})
next_bound = _switch({index: getattr(module, "next_bound", _same_bound) for index, module in _MODULES.items()})


@helper
def make_step(rule: int, options: Any, t: int, bound: float, rate_factor: float, itemsize: int) -> Step:
    rate, decay, keep = options[_LR] * rate_factor, options[_WEIGHT_DECAY], 1.0
    if options[_DECOUPLED]:
        decay, keep = 0.0, 1 - rate * decay
    own = _coefficients(rule, (options, rate, t, bound))
    inside, outside = (own.eps, 0.0) if options[_EPS_INSIDE_SQRT] else (0.0, own.eps)
    outside = larger(outside, 2e-19 if itemsize == 4 else 2e-154)  # with eps=0, 0/0 would be NaN
    sign = -1.0 if options[_MAXIMIZE] else 1.0
    is_adjusted = sign != 1 or decay != 0 or keep != 1
    return Step(
        adjusted=is_adjusted, sign=sign, decay=decay, keep=keep, rate=own.rate, eps_inside=inside, eps_outside=outside,
        first_decay=own.first_decay, first_gain=own.first_gain, second_decay=own.second_decay, floor=own.floor,
        variant=own.variant, arrays=int(options[STATE_BITS]), gain_scale=1.0, moves_ahead=0.0, gradient_ahead=0.0,
        weights_follow=False,
    )  # fmt: skip


@helper
def adjusted(g: Any, w: Any, step: Step) -> Any:
    return step.sign * g + step.decay * w if step.adjusted else g


@helper
def take(move: Any, further: Any, weights_at: int, size: int, step: Step) -> tuple[Any, Any]:
    """Updates a line of weights. Returns them, and their look-ahead offsets."""
    follows = step.weights_follow and step.gradient_ahead != 0
    w = shrink_and_move(weights_at, step.keep, move + further if follows else move, size)
    return w, (-1.0 if step.gradient_ahead and not follows else 0.0) * further


@helper
def update(rule: int, g: Any, where: Location, step: Step) -> tuple[Any, Any]:
    """Applies one line of a gradient. Returns the weights, and their look-ahead offsets."""
    move, further = _move(rule, (adjusted(g, read(where, where.weights), step), where, step))
    return take(move, further, where.weights, where.size, step)
