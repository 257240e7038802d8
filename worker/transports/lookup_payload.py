"""A request's lookups, as pieces of its payload and of the reply's."""

import itertools
from collections.abc import Sequence

import msgspec
import numpy as np

from hogwild.engine.lookups import grouped, summed
from hogwild.protocol.entries import Clipping
from hogwild.protocol.lookups import GRADIENT, Lookup
from hogwild.protocol.messages import Done, Pull
from hogwild.protocol.payload import as_bytes, from_bfloat16, padded, to_bfloat16, total_size
from hogwild.worker.client.connection import Pieces
from hogwild.worker.client.shard import ShardClient


class LookupPayload:
    def __init__(
        self, lookups: Sequence[Lookup], clipping: Clipping | None, bfloat16: bool = False, deduplicate: bool = True
    ) -> None:
        """With `clipping`, gradients must have been summed by id. With `deduplicate`, a repeated id is sent once."""
        self.pieces: list[memoryview] = []
        self.into: list[memoryview] = []
        # For each answer that needs converting or expanding: its destination, the rows as they arrive, and each id's
        # row among those.
        self._unfinished: list[tuple[np.ndarray, np.ndarray, np.ndarray | None]] = []
        headers = []
        for lookup in lookups:
            sent, places = _without_repeats(lookup) if deduplicate and not lookup.pooling else (lookup, None)
            headers.append(sent.header())
            self.pieces += [as_bytes(each) for each in (sent.ids, sent.offsets, sent.weights) if len(each)]
            if sent.kind == GRADIENT:
                values = sent.values.clip(*clipping[:2]) * clipping[2] if clipping else sent.values
                self.pieces.append(to_bfloat16(as_bytes(values)) if bfloat16 else as_bytes(values))
            elif bfloat16 or places is not None:
                arriving = np.empty((sent.bags, lookup.values.shape[1]), np.uint16 if bfloat16 else np.float32)
                self._unfinished.append((lookup.values, arriving, places))
                self.into.append(as_bytes(arriving))
            else:
                self.into.append(as_bytes(lookup.values))
        self.headers = tuple(headers)
        self.size, self.reply_size = total_size(self.pieces), total_size(self.into)

    def call(self, shard: ShardClient, request: Pull, pieces: Pieces, into: list[memoryview]) -> Done:
        """Sends a request with these lookups after its own pieces, and receives their answers."""
        request.lookups, request.size = self.headers, request.size + self.size
        done: Done = shard.call(request, lambda: itertools.chain(pieces(), self.pieces), into + self.into)
        if not done.unread:
            self._finish()
        return done

    def write_to(self, payload: np.ndarray) -> None:
        at = 0
        for piece in self.pieces:
            payload.data[at : at + len(piece)], at = piece, at + padded(len(piece))

    def read_from(self, payload: np.ndarray) -> None:
        """Takes the answers from a reply that is already in memory, and calls `_finish`."""
        at = 0
        for piece in self.into:
            piece[:], at = payload.data[at : at + len(piece)], at + padded(len(piece))
        self._finish()

    def _finish(self) -> None:
        for values, arrived, places in self._unfinished:
            rows = arrived if arrived.dtype == np.float32 else from_bfloat16(arrived)
            values[:] = rows if places is None else rows[places]


def _without_repeats(lookup: Lookup) -> tuple[Lookup, np.ndarray | None]:
    ids, places = grouped(lookup.ids)
    if len(ids) == len(places):
        return lookup, None
    if lookup.kind == GRADIENT:
        return summed(lookup), None
    return msgspec.structs.replace(lookup, ids=ids, weights=np.bincount(places).astype(np.float32)), places
