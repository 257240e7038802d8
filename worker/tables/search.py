"""`topk`, from each shard's best rows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError

NO_ID = -1
_QUERIES_AT_ONCE = 256  # as many as a server searches for in one pass

Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def best(search: Search, queries: np.ndarray, k: int) -> tuple[Tensor, Tensor]:
    if len(queries) * k > limits.TOP_SCORES:
        raise LimitError(f"one topk may return {limits.TOP_SCORES:,} scores; give it fewer queries at a time")
    found, ids = map(torch.from_numpy, search(queries, k))
    scores, places = found.topk(min(k, found.shape[1]))
    return scores, ids.gather(1, places)


def best_without(
    search: Search, queries: np.ndarray, k: int, excluded: Sequence[np.ndarray], rows: int
) -> tuple[Tensor, Tensor]:
    """It asks for as many more as a query excludes, so those that exclude about as many go together."""
    k, order = min(k, rows), np.argsort([-len(each) for each in excluded], kind="stable")
    scores, ids = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), NO_ID, np.int64)
    while len(order):
        wanted = min(k + len(excluded[order[0]]), rows)
        some, order = np.split(order, [min(_QUERIES_AT_ONCE, max(limits.TOP_SCORES // max(wanted, 1), 1))])
        found, their_ids = (each.numpy() for each in best(search, queries[some], wanted))
        for query, own_scores, own_ids in zip(some, found, their_ids, strict=True):
            kept = np.flatnonzero(~np.isin(own_ids, excluded[query]))[:k]
            scores[query, : len(kept)], ids[query, : len(kept)] = own_scores[kept], own_ids[kept]
    return torch.from_numpy(scores), torch.from_numpy(ids)
