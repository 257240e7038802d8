"""Merges an edit with what other workers have done meanwhile. `protocol/edits.py` gives the rule.

Each element is read and written at once, as a push does it, so pushes need not wait.
"""

import math
from typing import Any

import numpy as np

from hogwild.engine.calls.merging import OLD_VALUE, POSITION
from hogwild.engine.compiler.decorators import helper, kernel
from hogwild.engine.compiler.intrinsics import fence, floats, pointer


@helper
def _merged(current: float, old: float, new: float, adds: bool, rounding: float) -> float:
    others, edit = current - old, new - old
    if not (abs(others) > rounding * abs(old) and abs(others) + abs(edit) < math.inf):
        return new
    if adds or (others > 0) != (edit > 0) or edit == 0:
        return current + edit
    return new if abs(edit) >= abs(others) else current


@helper
def _merge_as(
    like: Any, weights_at: int, ids: Any, mask: Any, new_at: int, old_at: int, adds: bool, rounding: float,
    progress: Any, start: int,
) -> None:  # fmt: skip
    weights, new, old = pointer(like, weights_at), pointer(like, new_at), pointer(like, old_at)
    noted, resume_at, number = floats(progress.ctypes.data), progress[POSITION], -1
    for row in range(mask.shape[0]):
        first = (ids[row] if len(ids) else row) * mask.shape[1]
        for column in range(mask.shape[1]):
            if not mask[row, column]:
                continue
            number += 1
            begun, current = 2 * (start + number) + 1, np.float64(weights[first + column])
            if begun < resume_at or (begun == resume_at and current != noted[OLD_VALUE]):
                continue
            progress[POSITION] = begun - 1
            fence()
            noted[OLD_VALUE] = current
            fence()
            progress[POSITION] = begun
            fence()
            weights[first + column] = _merged(current, np.float64(old[number]), np.float64(new[number]), adds, rounding)
            fence()
    progress[POSITION] = max(2 * (start + number + 1), resume_at)


@kernel("void(i8, i8, i8[::1], u1[:, ::1], i8, i8, b1, f8, i8[::1], i8)")
def merge(
    weights_at: int, itemsize: int, ids: Any, mask: Any, new_at: int, old_at: int, adds: bool, rounding: float,
    progress: Any, start: int,
) -> None:  # fmt: skip
    """Goes on from where `progress` stands. With no `ids`, the mask covers every row."""
    edit = weights_at, ids, mask, new_at, old_at, adds, rounding, progress, start
    if itemsize == 4:
        _merge_as(np.float32(0), *edit)
    else:
        _merge_as(np.float64(0), *edit)
