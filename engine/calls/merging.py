"""Calls `kernels.merging`, which applies an edit to weights that other workers may be updating."""

from typing import Annotated, NamedTuple

import numpy as np

from hogwild.engine.calls import loader
from hogwild.engine.calls.arguments import Array, Bytes, Int64s
from hogwild.engine.calls.cache import Unit
from hogwild.protocol.edits import ADD, ASSIGN, Change

UNIT = Unit("merging")

# Merging an element twice would change it twice, so a merge records its progress in these words. POSITION is twice the
# number of elements done, plus one while the next is being written. OLD_VALUE is what that element held, as a float64.
POSITION, OLD_VALUE, PROGRESS_WORDS = range(3)
Progress = Annotated[np.ndarray, Array("int64", (PROGRESS_WORDS,))]
_ALL_ROWS = np.empty(0, np.int64)


class MergeArgs(NamedTuple):
    """A `protocol.edits.Change`, and the weights that it is merged into."""

    weights: Bytes
    itemsize: int
    ids: Int64s  # empty if the mask covers every row
    mask: Annotated[np.ndarray, Array("bool", (None, None))]
    new: Bytes
    old: Bytes
    adds: bool  # the method is ADD, not MERGE
    rounding: float


def apply(change: Change, weights: np.ndarray, progress: np.ndarray | None = None, start: int = 0) -> None:
    """Changes a flat array in place. `progress` numbers this change's elements from `start`."""
    if not len(change.values):
        return
    if change.method != ASSIGN:
        progress = np.zeros(PROGRESS_WORDS, np.int64) if progress is None else progress
        loader.load(UNIT)["merge"](_merge_args(change, weights), progress, start)
    elif change.ids is None:
        weights[change.mask.reshape(-1)] = change.values
    else:
        rows, columns = change.mask.nonzero()
        weights[change.ids[rows] * change.mask.shape[1] + columns] = change.values


def _merge_args(change: Change, weights: np.ndarray) -> MergeArgs:
    if not (weights.dtype == change.values.dtype == change.old.dtype and weights.dtype in (np.float32, np.float64)):
        raise TypeError("a merge's weights, new values and old values must be all float32 or all float64")
    return MergeArgs(
        weights=weights.view(np.uint8),
        itemsize=weights.itemsize,
        ids=_ALL_ROWS if change.ids is None else change.ids,
        mask=np.ascontiguousarray(change.mask),
        new=change.values.view(np.uint8),
        old=change.old.view(np.uint8),
        adds=change.method == ADD,
        rounding=change.rounding,
    )
