"""Merges an edit with what other workers have done meanwhile. `protocol/edits.py` gives the rule.

Like a push, it writes each element just after reading it, so pushes need not wait for it.
"""

import math
from typing import Any

import numpy as np

from hogwild.engine.calls.merging import OLD_VALUE, POSITION, MergeArgs, Progress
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
def _merge_as(like: Any, edit: MergeArgs, progress: Any, start: int) -> None:
    weights, ids, mask = pointer(like, edit.weights.ctypes.data), edit.ids, edit.mask
    new, old = pointer(like, edit.new.ctypes.data), pointer(like, edit.old.ctypes.data)
    noted, resume_at, number = floats(progress.ctypes.data), progress[POSITION], -1
    for row in range(mask.shape[0]):
        first = (ids[row] if len(ids) else row) * mask.shape[1]
        for column in range(mask.shape[1]):
            if not mask[row, column]:
                continue
            number += 1
            begun, current = 2 * (start + number) + 1, np.float64(weights[first + column])
            # After a kill, the element that was being written is done if it no longer holds its old value.
            if begun < resume_at or (begun == resume_at and current != noted[OLD_VALUE]):
                continue
            progress[POSITION] = begun - 1
            fence()
            noted[OLD_VALUE] = current
            fence()
            progress[POSITION] = begun
            fence()
            before, after = np.float64(old[number]), np.float64(new[number])
            weights[first + column] = _merged(current, before, after, edit.adds, edit.rounding)
            fence()
    progress[POSITION] = max(2 * (start + number + 1), resume_at)


@kernel
def merge(edit: MergeArgs, progress: Progress, start: int) -> None:
    """Resumes from `progress`, in which this edit's elements are numbered from `start`."""
    if edit.itemsize == 4:
        _merge_as(np.float32(0), edit, progress, start)
    else:
        _merge_as(np.float64(0), edit, progress, start)
