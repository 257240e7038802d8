"""Dividing a push or pull among shards."""

import numpy as np

from hogwild.protocol.entries import SOURCE, WHOLE, Entry, Share, as_array, from_array, size_as
from hogwild.protocol.payload import memory


class Portion:
    """One shard's part of every entry. It gets even the empty parts, so that all shards count the same steps."""

    def __init__(self, whole: np.ndarray, share: Share) -> None:
        self._whole_sources = whole[:, SOURCE]
        self._entries = as_array(_part(entry, share) for entry in from_array(whole))
        self._sources = self._entries[:, SOURCE]
        self._skipped = self._sources - self._whole_sources

    def current(self) -> np.ndarray:
        """The entries, with their sources following the whole's."""
        np.add(self._whole_sources, self._skipped, out=self._sources)
        return self._entries


def _part(entry: Entry, share: Share) -> Entry:
    tensor, action, rows, _, ids, source, target, height, itemsize, source_type, target_type = entry
    held, row_length = share.rows[tensor], share.row_lengths[tensor]
    if rows == WHOLE:
        first, count = held.start, len(held)
    else:
        first, last = np.frombuffer(memory(ids, 8 * rows), np.int64).searchsorted((held.start, held.stop)).tolist()
        count = rows = last - first
        ids += 8 * first
    source += size_as(first * row_length * itemsize, source_type)
    if not height:
        target += size_as(first * row_length * itemsize, target_type)
    return Entry(
        tensor, action, rows, count * row_length, ids, source, target, height, itemsize, source_type, target_type
    )
