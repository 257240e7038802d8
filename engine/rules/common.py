"""What every rule's equation is written with."""

from typing import Any, NamedTuple

from hogwild.engine import layout as at
from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.intrinsics import prefetch
from hogwild.engine.compiler.vectors import if_above, load, mul_add
from hogwild.protocol.rules import Options

column = Options.__struct_fields__.index  # in a group's row of scalars

SLACK = 1.001  # keeps rounding from triggering a guard that is meant for races


class Coefficients(NamedTuple):
    """What a rule works out once for each tensor of a push. Any that it does not use is zero."""

    rate: float
    eps: float
    first_decay: float  # momentum or β₁
    first_gain: float  # the gradient's coefficient in the momentum
    second_decay: float  # α or β₂
    floor: float  # v is at least floor·m²
    variant: bool  # nesterov, centered, amsgrad, or the end of a round


class Step(NamedTuple):
    """A rule's coefficients, with the scalars that all rules share."""

    adjusted: bool  # whether any of the next three has an effect
    sign: float
    decay: float  # the multiple of the weights that is added to the gradient
    keep: float  # what decoupled weight decay multiplies the weights by
    rate: float
    eps_inside: float
    eps_outside: float
    first_decay: float
    first_gain: float
    second_decay: float
    floor: float
    variant: bool
    arrays: int  # a bit for each state array that it writes
    # These come from pacing. Without it they are 1, 0, 0 and false.
    gain_scale: float  # the factor that pacing has already applied to `first_gain`
    moves_ahead: float  # the look-ahead is this many moves like this one,
    gradient_ahead: float  # plus this many along the gradient alone
    weights_follow: bool  # the look-ahead is added to the weights, and not returned as offsets


NO_STEP = Step(False, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, False, 0, 1.0, 0.0, 0.0, False)


class Location(NamedTuple):
    """Where a line of elements lies."""

    like: Any  # a value of their type
    weights: int
    first: int  # the rule's state arrays
    second: int
    third: int
    size: int  # in bytes: a line, or less at the end of a tensor or row
    ahead: int  # how much further on lie the elements to prefetch


@helper
def locate(like: Any, descriptor: Any) -> Location:
    """Returns where a tensor's arrays begin."""
    return Location(
        like=like, weights=descriptor[at.WEIGHTS_AT], first=descriptor[at.STATE_0], second=descriptor[at.STATE_1],
        third=descriptor[at.STATE_2], size=0, ahead=0,
    )  # fmt: skip


@helper
def shifted(where: Location, offset: int, size: int, ahead: int) -> Location:
    return Location(
        like=where.like, weights=where.weights + offset, first=where.first + offset, second=where.second + offset,
        third=where.third + offset, size=size, ahead=ahead,
    )  # fmt: skip


@helper
def larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@helper
def read(where: Location, address: int) -> Any:
    prefetch(address + where.ahead)
    return load(where.like, address, where.size)


@helper
def further(step: Step, direction: Any, g: Any) -> Any:
    return mul_add(step.moves_ahead, direction, step.gradient_ahead * g)


@helper
def moves(step: Step, direction: Any, g: Any, scale: Any) -> tuple[Any, Any]:
    """Returns what to subtract from the weights, and what more to subtract for the look-ahead.

    The second is meaningless if `gradient_ahead` is zero.
    """
    if step.gradient_ahead:
        rate = step.rate / scale  # a second division would take half as long again
        return rate * direction, rate * further(step, direction, g)
    return step.rate * direction / scale, g


@helper
def at_least(a: Any, b: Any) -> Any:
    return if_above(a, b, a, b)
