"""Listing and reading a keyed table's rows, on all of its shards."""

from collections.abc import Mapping

import numpy as np

from hogwild.protocol import limits
from hogwild.protocol.lookups import FREE_ID, shard_of
from hogwild.protocol.messages import FindRows, ListRows
from hogwild.protocol.payload import as_bytes
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.shard import ShardClient

_BYTES_A_READ = 4 << 20  # the table gains no rows during one


def count(client: ModelClient, index: int) -> int:
    return sum(client.each(lambda shard: shard.request(ListRows(model=client.name, tensor=index)).rows))


def ids(client: ModelClient, index: int) -> np.ndarray:
    """In rising order."""

    def listed(shard: ShardClient) -> np.ndarray:
        found = np.empty(shard.request(ListRows(model=client.name, tensor=index)).slots, np.int64)
        for start in range(0, len(found), limits.LISTED_SLOTS):
            part = found[start : start + limits.LISTED_SLOTS]
            shard.request(ListRows(model=client.name, tensor=index, start=start, count=len(part)), (), [as_bytes(part)])
        return found[found != FREE_ID]

    (found := np.concatenate(client.each(listed))).sort()
    return found[np.diff(found, prepend=~found[:1]) != 0]  # a row that was evicted meanwhile may have come back


def read(client: ModelClient, index: int, wanted: np.ndarray, into: Mapping[str, np.ndarray]) -> np.ndarray:
    """Fills each array with a row for each id, and returns which of the ids have one."""
    known = np.empty(len(wanted), bool)
    step = _BYTES_A_READ // (8 + sum(4 * array.shape[1] for array in into.values())) + 1

    def read_own(shard: ShardClient) -> None:
        for start in range(0, len(wanted), step):
            own = start + np.flatnonzero(shard_of(wanted[start : start + step], len(client.shards)) == shard.index)
            arrays = [known, *into.values()]
            parts = [np.empty((len(own), *array.shape[1:]), array.dtype) for array in arrays]
            message = FindRows(model=client.name, tensor=index, ids=len(own), arrays=tuple(into))
            shard.request(message, [as_bytes(wanted[own])], list(map(as_bytes, parts)))
            for array, part in zip(arrays, parts, strict=True):
                array[own] = part

    client.each(read_own)
    return known
