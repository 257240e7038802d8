"""Rows that a table holds itself: those that it is to start from, on whichever server it is given to next."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.lookups import Lookup


class GivenRows:
    """Until then it answers the table's calls. Users' pickled tables name this class, so it must stay importable."""

    is_open = needs_rows = has_been_trained = True

    def __init__(self, weight: Tensor, ids: Tensor | None = None) -> None:
        self.weight, self.ids = weight, ids

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenRows, (self.weight, self.ids)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GivenRows":
        return self

    def values(self) -> np.ndarray:
        """As they are registered."""
        weights = self.weight.to("cpu", torch.float32).contiguous().view(-1).numpy()
        if self.ids is None:
            return weights
        return np.concatenate([self.ids.numpy().view(np.uint8), weights.view(np.uint8)])

    @functools.cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        assert self.ids is not None
        ids, order = self.ids.sort()
        return ids, order

    def check_usable(self) -> None:
        pass

    def look_up(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        ids, rows = torch.from_numpy(lookup.ids), torch.from_numpy(lookup.values)
        if self.ids is None:
            rows.copy_(self.weight[ids])
        elif rows.zero_().numel() and len(self.ids):
            places = torch.searchsorted(self._sorted[0], ids).clamp(max=len(self.ids) - 1)
            known = self._sorted[0][places] == ids
            rows[known] = self.weight[self._sorted[1][places[known]]].to(rows)
        if not in_place:
            fill(result, lookup.values)
        return result

    def prefetch(self, lookup: Lookup) -> None:
        pass

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores = torch.from_numpy(queries) @ self.weight.to("cpu", torch.float32).T
        best, places = scores.topk(min(k, len(self.weight)))
        return best.numpy(), (places if self.ids is None else self.ids[places]).numpy()

    def rows(self) -> int:
        return len(self.weight)


def fill(result: Tensor, values: np.ndarray) -> None:
    with torch.inference_mode(result.is_inference()):
        result.data.copy_(torch.from_numpy(values).view(result.shape))  # autograd must not take it for an edit
