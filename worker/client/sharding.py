"""Dividing a push or pull among shards."""

from collections.abc import Sequence

import numpy as np

from hogwild.protocol.entries import (
    NO_TARGET,
    SOURCE,
    WHOLE,
    Entry,
    ShardSpec,
    as_array,
    from_array,
    offsets_size,
    size_as,
)
from hogwild.protocol.lookups import GRADIENT, MEAN, Lookup, shard_of
from hogwild.protocol.payload import memory


class ShardEntries:
    """One shard's part of every entry. Empty parts are included, so that all shards count the same steps."""

    def __init__(self, whole: np.ndarray, shard_spec: ShardSpec) -> None:
        self._whole_sources = whole[:, SOURCE]
        self._entries = as_array(_part(entry, shard_spec) for entry in from_array(whole))
        self._sources = self._entries[:, SOURCE]
        self._skipped = self._sources - self._whole_sources

    def current(self) -> np.ndarray:
        """Returns the entries, with their sources updated from the whole model's."""
        np.add(self._whole_sources, self._skipped, out=self._sources)
        return self._entries


class ShardLookups:
    """Each shard's part of some lookups. A shard pools its own rows, and `gather` adds up the results."""

    def __init__(self, lookups: Sequence[Lookup], shard_specs: Sequence[ShardSpec]) -> None:
        self._lookups, self._owners = lookups, [_owners(each, shard_specs) for each in lookups]
        self.parts: list[list[Lookup]] = [[] for _ in shard_specs]
        for whole, owners in zip(lookups, self._owners, strict=True):
            divisible = whole.as_sum() if whole.pooling == MEAN else whole
            for shard, parts in enumerate(self.parts):
                parts.append(part := divisible.only(owners == shard))
                if part.kind != GRADIENT:
                    part.values = np.empty((part.bags, whole.values.shape[1]), np.float32)

    def gather(self) -> None:
        for whole, owners, parts in zip(self._lookups, self._owners, zip(*self.parts, strict=True), strict=True):
            if whole.kind == GRADIENT:
                continue
            if whole.pooling:
                np.sum([part.values for part in parts], axis=0, out=whole.values)
            for shard, part in enumerate(() if whole.pooling else parts):
                whole.values[owners == shard] = part.values


def _owners(lookup: Lookup, shard_specs: Sequence[ShardSpec]) -> np.ndarray:
    if shard_specs[0].tensors[lookup.tensor].keyed:
        return shard_of(lookup.ids, len(shard_specs))
    return np.searchsorted([shard_spec.rows[lookup.tensor].stop for shard_spec in shard_specs], lookup.ids, "right")


def _part(entry: Entry, shard_spec: ShardSpec) -> Entry:
    held, row_length, rows, ids = (
        shard_spec.rows[entry.tensor],
        shard_spec.row_lengths[entry.tensor],
        entry.rows,
        entry.ids,
    )
    if rows == WHOLE:
        first, count = held.start, len(held)
    else:
        first, last = np.frombuffer(memory(ids, 8 * rows), np.int64).searchsorted((held.start, held.stop)).tolist()
        count = rows = last - first
        ids += 8 * first
    skipped = first * row_length * entry.itemsize
    return entry._replace(
        rows=rows,
        elements=count * row_length,
        ids=ids,
        source=entry.source + size_as(skipped, entry.source_type),
        target=entry.target + (0 if entry.height else size_as(skipped, entry.target_type)),
        look_ahead=entry.look_ahead + (0 if entry.look_ahead == NO_TARGET else offsets_size(skipped, entry.itemsize)),
    )
