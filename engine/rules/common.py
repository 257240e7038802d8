"""The update rules, over one cache line of elements. They know only addresses and scalars.

A racing write may be lost, but must never make a step huge. So each rule reads an element once,
computes its step from those values, and never reads an accumulator back.
"""

import math
from typing import Any, NamedTuple

from hogwild.engine.llvm.intrinsics import helper, prefetch
from hogwild.engine.llvm.vectors import if_above, load, mul_add, sqrt, store
from hogwild.protocol.rules import Options

SGD, RMSPROP, ADAGRAD, ADAM, SPARSE_ADAM = range(5)
CODES = {"SGD": SGD, "RMSprop": RMSPROP, "Adagrad": ADAGRAD, "Adam": ADAM, "AdamW": ADAM, "SparseAdam": SPARSE_ADAM}

# A group's row of scalars follows the fields of Options.
(
    LR, WEIGHT_DECAY, EPS, MOMENTUM, DAMPENING, ALPHA, BETA1, BETA2, LR_DECAY, MAXIMIZE, DECOUPLED,
    EPS_INSIDE_SQRT, NESTEROV, CENTERED, AMSGRAD,
) = range(len(Options.__struct_fields__))  # fmt: skip

_SLACK = 1.001  # keeps rounding from tripping a guard that only races should


class Step(NamedTuple):
    """One tensor's scalars for one push."""

    adjusted: bool  # whether any of the next three has an effect
    sign: float
    decay: float  # of the weights into the gradient
    keep: float  # of the weights
    rate: float
    eps_inside: float
    eps_outside: float
    first_decay: float  # momentum or β₁
    first_gain: float
    second_decay: float  # α or β₂
    floor: float  # v is at least floor·m²
    variant: bool  # nesterov, centered or amsgrad
    arrays: int  # a bit for each state array that it writes


class Spot(NamedTuple):
    """Where a line of elements lies."""

    like: Any  # a value of their type
    weights: int
    first: int  # the rule's state arrays
    second: int
    third: int
    size: int  # in bytes: a line, or less at the end of a tensor or row
    ahead: int  # how much further on lie the elements to prefetch


@helper
def larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@helper
def next_moment_bound(bound: float, beta1: float, beta2: float) -> float:
    """The most that m²/v can be after one more serial step, by Cauchy-Schwarz; 52.9 in the end by default.

    Following it step by step keeps it true when a scheduler moves the betas, and it never falls, since
    a sparse row may have skipped steps.
    """
    fresh = (1 - beta1) ** 2 / (1 - beta2)
    if bound == 0 or beta1 == 0:
        return larger(bound, fresh)
    carried = beta1 * beta1 / beta2
    if bound < 0:
        return fresh / (1 - carried) if carried < 1 else math.inf
    return larger(bound, carried * bound + fresh)


@helper
def plan_step(rule: int, options: Any, t: int, bound: float, rate_factor: float, itemsize: int) -> Step:
    rate, eps, momentum = options[LR] * rate_factor, options[EPS], options[MOMENTUM]
    decay, keep = options[WEIGHT_DECAY], 1.0
    if options[DECOUPLED]:
        decay, keep = 0.0, 1 - rate * decay
    first_decay, first_gain, second_decay, floor = momentum, 1.0, options[ALPHA], 0.0
    if rule == SGD:
        variant, arrays = options[NESTEROV] != 0, 1 if momentum else 0
        if t > 1:
            first_gain = 1 - options[DAMPENING]
    elif rule == RMSPROP:
        variant = options[CENTERED] != 0
        arrays = 1 | (2 if variant else 0) | (4 if momentum else 0)
    elif rule == ADAGRAD:
        variant, arrays = False, 1
        rate /= 1 + (t - 1) * options[LR_DECAY]
    else:
        variant = options[AMSGRAD] != 0
        arrays = 7 if variant else 3
        first_decay, second_decay = options[BETA1], options[BETA2]
        first_gain = 1 - first_decay
        correction = math.sqrt(1 - second_decay ** float(t))
        rate *= correction / (1 - first_decay ** float(t))
        if rule == ADAM:
            eps *= correction
        floor = 1 / (bound * _SLACK) if bound > 0 else 0.0
    inside, outside = (eps, 0.0) if options[EPS_INSIDE_SQRT] else (0.0, eps)
    outside = larger(outside, 2e-19 if itemsize == 4 else 2e-154)  # with eps=0, 0/0 would be NaN
    sign = -1.0 if options[MAXIMIZE] else 1.0
    return Step(
        sign != 1 or decay != 0 or keep != 1, sign, decay, keep, rate, inside, outside, first_decay, first_gain,
        second_decay, floor, variant, arrays,
    )  # fmt: skip


@helper
def _read(spot: Spot, address: int) -> Any:
    prefetch(address + spot.ahead)
    return load(spot.like, address, spot.size)


@helper
def _at_least(a: Any, b: Any) -> Any:
    return if_above(a, b, a, b)


# Each rule updates its state, and returns what to take from the weights.


@helper
def sgd(g: Any, spot: Spot, step: Step) -> Any:
    """b = μ·b + (1−dampening)·g;  p −= lr·b, or with Nesterov p −= lr·(g + μ·b). As torch.optim.SGD."""
    if not step.arrays:
        return step.rate * g
    momentum = step.first_decay
    b = momentum * _read(spot, spot.first) + step.first_gain * g
    store(spot.first, b, spot.size)
    return step.rate * (g + momentum * b if step.variant else b)


@helper
def rmsprop(g: Any, spot: Spot, step: Step) -> Any:
    """v = α·v + (1−α)·g²;  p −= lr·g / (√v + ε). Centered, v less the squared mean. As torch.optim.RMSprop."""
    alpha, gain, old = step.second_decay, 1 - step.second_decay, _read(spot, spot.first)
    if step.variant:
        mean = _read(spot, spot.second)
        # Only a race leaves v below the squared mean. Take the v that one spike would have left.
        old = if_above(mean * mean, old * _SLACK, mean * mean * (1 / larger(gain, 1e-6)), old)
        v = alpha * old + gain * g * g
        change = g - mean
        mean = mean + gain * change
        store(spot.second, mean, spot.size)
        variance = _at_least(v - mean * mean, alpha * gain * change * change)
    else:
        v = variance = mul_add(gain * g, g, alpha * old)
    store(spot.first, v, spot.size)
    scale = sqrt(variance + step.eps_inside) + step.eps_outside
    if step.arrays == 1:
        return step.rate * g / scale
    move = g / scale
    if step.arrays & 4:
        move = move + step.first_decay * _read(spot, spot.third)
        store(spot.third, move, spot.size)
    return step.rate * move


@helper
def adagrad(g: Any, spot: Spot, step: Step) -> Any:
    """s += g²;  p −= lr / (1 + (t−1)·lr_decay) · g / (√s + ε). Duchi et al. 2011, as torch.optim.Adagrad."""
    s = mul_add(g, g, _read(spot, spot.first))
    store(spot.first, s, spot.size)
    return step.rate * g / (sqrt(s + step.eps_inside) + step.eps_outside)


@helper
def adam(g: Any, spot: Spot, step: Step) -> Any:
    """m, v = moving means of g, g²;  p −= lr·m̂ / (√v̂ + ε). Kingma and Ba 2015, as torch.optim.Adam.

    A race can keep one worker's m and another's v, so v is floored at the least that m implies.
    """
    beta2, m = step.second_decay, _read(spot, spot.first)
    m = mul_add(step.first_gain, g - m, m)
    v = _at_least(mul_add((1 - beta2) * g, g, beta2 * _read(spot, spot.second)), step.floor * m * m)
    store(spot.first, m, spot.size)
    store(spot.second, v, spot.size)
    if step.variant:
        v = _at_least(v, _read(spot, spot.third))
        store(spot.third, v, spot.size)
    return step.rate * m / (sqrt(v) + step.eps_outside)


@helper
def update(rule: int, gradient: int, spot: Spot, step: Step) -> Any:
    """Applies a rule to one line, and returns its new weights."""
    w = _read(spot, spot.weights)
    g = load(spot.like, gradient, spot.size)
    if step.adjusted:
        g, w = step.sign * g + step.decay * w, step.keep * w
    if rule >= ADAM:
        move = adam(g, spot, step)
    elif rule == RMSPROP:
        move = rmsprop(g, spot, step)
    elif rule == ADAGRAD:
        move = adagrad(g, spot, step)
    else:
        move = sgd(g, spot, step)
    w = w - move
    store(spot.weights, w, spot.size)
    return w
