"""`kernels.merging`, which applies an edit to weights that other workers may be updating."""

import numpy as np

from hogwild.engine.calls import loader
from hogwild.engine.calls.cache import Unit
from hogwild.protocol.edits import ADD, ASSIGN, Change

UNIT = Unit("merging")

# A merge cannot be repeated, so it records its progress in these words. POSITION is twice the number of elements
# done, plus one while the next is being written. OLD_VALUE is what that one held, as a float.
POSITION, OLD_VALUE, PROGRESS_WORDS = range(3)
_ALL_ROWS = np.empty(0, np.int64)


def apply(change: Change, weights: np.ndarray, progress: np.ndarray | None = None, start: int = 0) -> None:
    """Changes a flat array in place. `progress` numbers this change's elements from `start`."""
    if not len(change.values):
        return
    if change.method != ASSIGN:
        loader.load(UNIT)["merge"](
            weights.ctypes.data, weights.itemsize, _ALL_ROWS if change.ids is None else change.ids,
            np.ascontiguousarray(change.mask).view(np.uint8), change.values.ctypes.data, change.old.ctypes.data,
            change.method == ADD, change.rounding, np.zeros(PROGRESS_WORDS, np.int64) if progress is None else progress,
            start,
        )  # fmt: skip
    elif change.ids is None:
        weights[change.mask.reshape(-1)] = change.values
    else:
        rows, columns = change.mask.nonzero()
        weights[change.ids[rows] * change.mask.shape[1] + columns] = change.values
