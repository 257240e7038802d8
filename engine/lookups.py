"""Answers lookups and scatters their gradients, in whichever process has the rows mapped."""

import threading
from collections.abc import Sequence

import numpy as np

from hogwild.engine.calls import bags
from hogwild.engine.calls.bags import lookup_args
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE, COPY_COST, Split, split_for
from hogwild.protocol.lookups import GRADIENT, Lookup

_MOST_CACHED_WORDS = 1 << 22  # a larger work array is freed after use
_cached = threading.local()


def _work(words: int) -> np.ndarray:
    work: np.ndarray | None = getattr(_cached, "work", None)
    if work is None or len(work) < words:
        work = np.empty(words + words // 4, np.int64)
        _cached.work = work if words <= _MOST_CACHED_WORDS else None
    return work


def read(addresses: np.ndarray, lookup: Lookup, if_missing: int, split: Split = ALONE) -> bool:
    """Fills the lookup's values. False if it has given up at an id that has no row."""
    work = _work(len(lookup.ids) + lookup.values.shape[1])
    found: bool = bags.pool(addresses, lookup_args(lookup), work, split, if_missing)
    return found


def scatter(
    addresses: np.ndarray, push: PushArgs, gradients: Sequence[Lookup], split: Split, *, start: int, end: int
) -> tuple[int, int]:
    """Writes rows from the address `start`, and points the entries at them. Returns the fault or -1, and their end.

    If that is past `end`, it must be called again with more room.
    """
    for each in gradients:
        own_split = split_for(COPY_COST * len(each.ids) * each.values.shape[1], split.threads, split.pool)
        work = _work(6 * len(each.ids) + 8)
        fault, start = bags.scatter(addresses, push, lookup_args(each), work, own_split, start=start, end=end)
        if fault >= 0:
            return fault, start
    return -1, start


def grouped(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct ids in the order that they first appear, and each id's number among them."""
    work = np.empty(6 * len(ids) + 8, np.int64)
    count = bags.group(ids, work)
    return work[len(ids) :][:count], work[: len(ids)]


def summed(gradient: Lookup) -> Lookup:
    """Returns the same gradient, with one row for each distinct id."""
    ids, places = grouped(gradient.ids if len(gradient.values) else gradient.ids[:0])
    sums = np.empty((len(ids), gradient.values.shape[1]), np.float32)
    bags.add_up(lookup_args(gradient), ALONE, places=places, rows=sums, work=_work(len(ids)))
    return Lookup(gradient.tensor, GRADIENT, ids, values=sums)
