"""Which of a Box's action bounds are real, and which only stand for "none"."""

import numpy as np
from gymnasium import spaces

from hogwild.worker.a3c.settings import NEVER_A_BOUND, UNBOUNDED_FROM
from hogwild.worker.warn import warn

_DOUBTFUL = 1e4


def has_real_bounds(space: spaces.Box, unbounded_from: float) -> np.ndarray:
    """For each action, whether it has one on both sides."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    finite = np.maximum(-low, high) < np.finfo(space.dtype.name).max
    # Measured against the nearer bound, so that a range such as 1e9 to 2e9 is real.
    nearest = np.abs(np.clip(0, low, high)).clip(min=1)
    return finite & (np.maximum(-low, high) / nearest < unbounded_from)


def warn_of_doubtful_bounds(space: spaces.Space, now: float, before: float) -> None:
    """`now` and `before` are `unbounded_from` for this worker, and for the model that it has joined."""
    if not isinstance(space, spaces.Box):
        return
    real = has_real_bounds(space, now)
    if (real != has_real_bounds(space, before)).any():
        text = f"were read differently when this model was trained. To go on as then, pass --unbounded-from {before:g}"
    elif (~real & has_real_bounds(space, NEVER_A_BOUND)).any():
        text = "are so wide that actions start at a scale of 1. To spread them over the range, raise --unbounded-from"
    elif now in (UNBOUNDED_FROM, NEVER_A_BOUND) and (real & ~has_real_bounds(space, _DOUBTFUL)).any():
        text = f'are taken as real. If they only mean "no bounds", train anew with --unbounded-from {_DOUBTFUL:g}'
    else:
        return
    warn(f"the action bounds of {space} {text}")
