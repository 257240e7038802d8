"""A saved keyed table as a whole, whatever shards it was on."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from hogwild.engine.keyed import IDS, LAST_USED, USES
from hogwild.protocol.lookups import FREE_ID, row_limits, shard_of
from hogwild.protocol.model import ArrayKey
from hogwild.server.storage.files import CHUNK_BYTES
from hogwild.server.storage.manifest import WAITING_COUNTS, WAITING_IDS, SavedKeyed, SavedModel


class WholeKeyed:
    """Its rows are numbered through the shards, in their order."""

    def __init__(self, parts: Sequence[tuple[SavedModel, Mapping[ArrayKey, np.ndarray]]], index: int) -> None:
        self._figures = [entry.keyed[index] for entry, _ in parts]
        self._arrays = [
            {name: values for (tensor, name), values in each.items() if tensor == index} for _, each in parts
        ]
        self._rule, self._tensor = parts[0][0].spec.rule_record, parts[0][0].spec.tensors[index]

    def _joined(self, name: str) -> np.ndarray:
        return np.concatenate([arrays.get(name, np.zeros(0, np.int64)) for arrays in self._arrays])

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return self._joined(IDS)

    @functools.cached_property
    def by_id(self) -> np.ndarray:
        """The rows in order, without the free slots."""
        order = np.argsort(self.ids)
        return order[self.ids[order] != FREE_ID]

    def chunks(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields those rows of an array. Counts of uses are made relative to each shard's floor."""
        length = 1 if name in (IDS, USES, LAST_USED) else self._rule.row_length(name, self._tensor.row_length)
        starts, step = np.cumsum([0, *(each.rows for each in self._figures)]), CHUNK_BYTES // (8 * length) + 1
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            chunk = np.empty((len(some), length), self._arrays[0][name].dtype)
            shards = starts.searchsorted(some, "right") - 1
            for shard, (arrays, figures) in enumerate(zip(self._arrays, self._figures, strict=True)):
                found = arrays[name].reshape(-1, length)[some[shards == shard] - starts[shard]]
                chunk[shards == shard] = (found - figures.floor).clip(0) if name == USES else found
            yield chunk.reshape(-1)

    def part(self, shard: int, shards: int) -> tuple[SavedKeyed, Callable[[str], Iterator[np.ndarray]]]:
        """Returns the counts and the arrays' chunks for one of a new set of shards."""
        assert self._tensor.keyed
        owners = np.where(self.ids == FREE_ID, shards, shard_of(self.ids, shards))
        rows = np.flatnonzero(owners == shard)
        waiting = np.flatnonzero(shard_of(self._joined(WAITING_IDS), shards) == shard)
        limit = row_limits(self._tensor.keyed.max_rows, np.bincount(owners, minlength=shards)[:shards].tolist())[shard]
        evicted = sum(each.evicted for each in self._figures) if shard == 0 else 0

        def chunks(name: str) -> Iterator[np.ndarray]:
            is_waiting = name in (WAITING_IDS, WAITING_COUNTS)
            return iter([self._joined(name)[waiting]]) if is_waiting else self.chunks(name, rows)

        return SavedKeyed(len(rows), limit, len(waiting), evicted), chunks
