"""Calls `kernels.rows`, which sorts a worker's row ids and sums the rows that repeat."""

import numpy as np

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import load
from hogwild.engine.calls.splits import Split

UNIT = Unit("rows")
DIGIT_BITS = 10
DIGITS = 1 << DIGIT_BITS

_Grouping = tuple[np.ndarray, np.ndarray, np.ndarray]
# A gradient usually has the same ids as a lookup that has just sorted them. The cache's key is the first few ids.
_recent: dict[bytes, tuple[bytes, _Grouping]] = {}
_KEY_BYTES, _MOST_RECENT, _MOST_RECENT_BYTES = 64, 64, 256 << 10


def distinct(ids: np.ndarray) -> np.ndarray:
    """Returns each id once, in rising order, except that negative ones come last."""
    if len(_recent) >= _MOST_RECENT:
        _recent.clear()
    grouping, named = _group(ids), ids.tobytes()
    if len(named) <= _MOST_RECENT_BYTES:
        _recent[named[:_KEY_BYTES]] = named, grouping
    return grouping[0]


def grouped(ids: np.ndarray) -> _Grouping:
    """Returns the distinct ids, and the two arrays that `sum_groups` needs."""
    named, grouping = _recent.pop(ids[: _KEY_BYTES // 8].tobytes(), (None, None))
    return grouping if grouping and named == ids.tobytes() else _group(ids)


def sum_groups(grouping: _Grouping, values: int, sums: int, row_bytes: int, itemsize: int, split: Split) -> None:
    """Writes the sum of each distinct id's rows to the address `sums`."""
    _, order, starts = grouping
    load(UNIT)["sum_runs"](
        split, order=order, starts=starts, values_at=values, sums_at=sums, row_bytes=row_bytes, itemsize=itemsize
    )


def _group(ids: np.ndarray) -> _Grouping:
    work = np.empty((3, max(len(ids), DIGITS) + 1), np.int64)
    count = load(UNIT)["sort"](ids, work)
    return work[2, :count], work[0], work[1, : count + 1]
