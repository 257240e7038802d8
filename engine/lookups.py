"""Answers lookups and scatters their gradients, in whichever process has the rows mapped."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from hogwild.engine.calls import bags
from hogwild.engine.calls.bags import lookup_args
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE, COPY_COST, Split, split_for
from hogwild.protocol.lookups import GRADIENT, NO_OFFSETS, Lookup

_MOST_CACHED_WORDS = 1 << 22  # a larger work array is freed after use
_cached = threading.local()
_NO_READ = NO_OFFSETS, NO_OFFSETS


def _work(words: int) -> np.ndarray:
    work: np.ndarray | None = getattr(_cached, "work", None)
    if work is None or len(work) < words:
        work = np.empty(words + words // 4, np.int64)
        _cached.work = work if words <= _MOST_CACHED_WORDS else None
    return work


def room_for_slots(lookup: Lookup) -> np.ndarray:
    """For `read` to leave the ids' slots in, so that a second read or their gradient need not search for them again."""
    slots = np.empty(len(lookup.ids) + 1 + lookup.values.shape[1], np.int64)
    slots[len(lookup.ids)] = -1
    return slots


def read(
    addresses: np.ndarray, lookup: Lookup, if_missing: int, split: Split = ALONE, slots: np.ndarray | None = None
) -> bool:
    """Fills the lookup's values. False if it has given up at an id that has no row."""
    if slots is None:
        slots = _work(len(lookup.ids) + 1 + lookup.values.shape[1])
        slots[len(lookup.ids)] = -1
    is_read: bool = bags.pool(addresses, lookup_args(lookup), slots, split, if_missing)
    return is_read


def scatter(
    addresses: np.ndarray, push: PushArgs, gradients: Sequence[Lookup], split: Split, *, start: int, end: int,
    last_reads: Mapping[int, tuple[np.ndarray, np.ndarray]],
) -> tuple[int, int]:  # fmt: skip
    """Writes rows from the address `start`, and points the entries at them. Returns the fault or -1, and their end.

    If that is past `end`, it must be called again with more room. `last_reads` has, by table, the ids and the
    slots of a read from these same files.
    """
    if not gradients:
        return -1, start
    costs = [COPY_COST * len(each.ids) * each.values.shape[1] for each in gradients]
    among = _split_among(costs, split)
    listed, most_ids = np.empty((len(gradients), bags.GRADIENT_WORDS), np.int64), 0
    for number, each in enumerate(gradients):
        ids, slots = last_reads.get(each.tensor, _NO_READ)
        own_split = split_for(costs[number], split.threads, split.pool) if among is ALONE else ALONE
        args, most_ids = lookup_args(each), max(most_ids, len(each.ids))
        is_listed = bags.list_gradient(args, slots if ids is each.ids else NO_OFFSETS, own_split, listed, number)
        assert is_listed
    work = _work(among.lanes * (6 * most_ids + 8))
    outcome: tuple[int, int] = bags.scatter(addresses, push, args, listed, work, among, start=start, end=end)
    return outcome


def _split_among(costs: Sequence[int], split: Split) -> Split:
    """Lanes that take whole gradients share nothing. ALONE if the largest gradient alone can use more lanes."""
    if split.lanes == 1 or len(costs) == 1:
        return ALONE
    total, largest = sum(costs), max(*costs, 1)
    among, within = (split_for(cost, split.threads, split.pool) for cost in (total, largest))
    lanes = min(among.lanes, total // largest)
    return Split(lanes, among.threads, among.pool) if lanes >= max(within.lanes, 2) else ALONE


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
