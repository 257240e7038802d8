"""`topk`: the rows with the largest dot products with some queries."""

import contextlib

import numpy as np

from hogwild.engine.keyed import IDS
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.lookups import FREE_ID
from hogwild.protocol.messages import TopK
from hogwild.protocol.payload import padded
from hogwild.protocol.rules import WEIGHTS

_SCORES_AT_ONCE, _QUERIES_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 20, 256, 1 << 14


def queries_of(shared: SharedModel, message: TopK, payload: np.ndarray) -> np.ndarray:
    shared.shard_spec.check_index(message.tensor, "tensor")
    tensor = shared.spec.tensors[message.tensor]
    if not tensor.takes_lookups:
        raise ProtocolError(f"tensor {tensor.name!r} is not a float32 matrix, so has no topk")
    if message.size != padded(4 * message.queries * tensor.row_length):
        raise ProtocolError(f"field 'size': {message.size} bytes are not {message.queries} queries")
    if max(message.queries, 1) * message.k > limits.TOP_SCORES:
        raise LimitError(f"one topk may return {limits.TOP_SCORES:,} scores; give it fewer queries at a time")
    return payload.view(np.float32)[: message.queries * tensor.row_length].reshape(-1, tensor.row_length)


def best_rows(shared: SharedModel, index: int, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns each query's best `k` ids and their scores, in no order, and how many of those columns it has filled.

    That is fewer than `k` only if the table has fewer rows.
    """
    keyed, length = shared.keyed.get(index), queries.shape[1]
    height = len(shared.shard_spec.rows[index]) if keyed is None else len(keyed)
    if keyed is None:
        weights, named, lock = shared.arrays[index, WEIGHTS], None, contextlib.nullcontext()
    else:
        keyed = shared.keyed[index]  # again, since the one before may have no room for `height` rows
        weights, named, lock = keyed.array(WEIGHTS, height), keyed.array(IDS, height), shared.growing  # type: ignore[assignment]
    table, first_id = weights.reshape(height, length), shared.shard_spec.rows[index].start
    ids, scores = np.zeros((len(queries), k), np.int64), np.zeros((len(queries), k), np.float32)
    filled = min(k, height)
    for first in range(0, len(queries) if k else 0, _QUERIES_AT_ONCE):
        some = queries[first : first + _QUERIES_AT_ONCE]
        best = _Best(len(some), k)
        step = max(min(_SCORES_AT_ONCE // len(some), _MOST_ROWS_AT_ONCE), k)
        for start in range(0, height, step):
            stop = min(start + step, height)
            with lock, np.errstate(all="ignore"):  # so that no row is evicted between reading its score and its id
                found = some @ table[start:stop].T
                their_ids = np.arange(first_id + start, first_id + stop) if named is None else named[start:stop].copy()
            if named is not None and not (has_row := their_ids != FREE_ID).all():
                their_ids, found = their_ids[has_row], found[:, has_row]
            best.consider(their_ids, found)
        kept = slice(first, first + len(some)), slice(best.ids.shape[1])
        ids[kept], scores[kept] = best.ids, best.scores
        filled = min(filled, best.ids.shape[1])
    return ids, scores, filled


class _Best:
    def __init__(self, queries: int, k: int) -> None:
        self._k, self.ids, self.scores = k, np.zeros((queries, 0), np.int64), np.zeros((queries, 0), np.float32)

    def consider(self, ids: np.ndarray, scores: np.ndarray) -> None:
        if self.ids.shape[1] == self._k:  # most rows now beat no query's worst
            better = ~(scores <= self.scores.min(axis=1, keepdims=True)).all(axis=0)
            ids, scores = ids[better], scores[:, better]
        self.ids = np.concatenate([self.ids, np.broadcast_to(ids, scores.shape)], axis=1)
        self.scores = np.concatenate([self.scores, scores], axis=1)
        if self.ids.shape[1] > self._k:
            top = np.argpartition(self.scores, -self._k, axis=1)[:, -self._k :]
            self.ids, self.scores = np.take_along_axis(self.ids, top, 1), np.take_along_axis(self.scores, top, 1)
