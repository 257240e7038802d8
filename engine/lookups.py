"""Answering lookups and spreading their gradients, for whichever process has the rows mapped."""

import threading
from collections.abc import Sequence

import numpy as np

from hogwild.engine.calls import bags
from hogwild.engine.calls.splits import ALONE, COPY_COST, Split, split_for
from hogwild.protocol.lookups import GRADIENT, SEE, Lookup

_KEPT_WORDS = 1 << 22  # more than this is freed after use
_kept = threading.local()


def _work(words: int) -> np.ndarray:
    work: np.ndarray | None = getattr(_kept, "work", None)
    if work is None or len(work) < words:
        work = np.empty(words + words // 4, np.int64)
        _kept.work = work if words <= _KEPT_WORDS else None
    return work


def read(addresses: np.ndarray, lookup: Lookup, if_missing: int, split: Split = ALONE) -> bool:
    """Fills its values. False if it has given up, at an id that has no row."""
    ids, values = lookup.ids, lookup.values
    work = _work(len(ids) + values.shape[1])
    found: bool = bags.pool(
        addresses, lookup.tensor, ids, lookup.pooling, lookup.offsets, lookup.weights, values, lookup.kind == SEE,
        if_missing, work, split,
    )  # fmt: skip
    return found


def scatter(
    addresses: np.ndarray, entries: np.ndarray, source: int, gradients: Sequence[Lookup], start: int, end: int,
    split: Split,
) -> tuple[int, int]:  # fmt: skip
    """Writes rows from the address `start`, and points the entries at them. Returns the fault, and where they end.

    If that is past `end`, it must be done again with more room.
    """
    for each in gradients:
        own_split = split_for(COPY_COST * len(each.ids) * each.values.shape[1], split[1], split[2])
        fault, start = bags.scatter(
            addresses, entries, source, each.tensor, each.ids, each.pooling, each.offsets, each.weights, each.values,
            _work(6 * len(each.ids) + 8), start, end, own_split,
        )  # fmt: skip
        if fault >= 0:
            return fault, start
    return -1, start


def grouped(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in the order that they come, and the place of each id among them."""
    work = np.empty(6 * len(ids) + 8, np.int64)
    count = bags.group(ids, work)
    return work[len(ids) :][:count], work[: len(ids)]


def summed(gradient: Lookup) -> Lookup:
    """The same gradient, as one row for each distinct id."""
    ids, places = grouped(gradient.ids if len(gradient.values) else gradient.ids[:0])
    sums = np.empty((len(ids), gradient.values.shape[1]), np.float32)
    bags.add_up(
        places, gradient.pooling, gradient.offsets, gradient.weights, gradient.values, sums, _work(len(ids)), ALONE
    )
    return Lookup(gradient.tensor, GRADIENT, ids, values=sums)
