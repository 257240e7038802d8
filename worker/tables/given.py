"""Rows that a table holds itself: from `from_pretrained`, a load or a copy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hogwild.engine.calls import fingerprints
from hogwild.protocol.errors import LimitError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.shortage import available_memory

_WAYS_TO_SAVE = (
    "To save it, give the run a folder, and use the optimizer's checkpoint() and `hogwild export`. Give the table"
    " in_state_dict=False to leave its rows out of state_dict(), copies and pickles"
)


def check_room(name: str, size: int) -> None:
    """Rows may take half of the memory that is left, since whoever asks for them usually copies them."""
    if size > (spare := available_memory() // 2):
        raise LimitError(
            f"table {name!r} is too large to hold here: it takes {size:,} bytes, and this process can spare {spare:,}."
            f" {_WAYS_TO_SAVE}"
        )


class GivenRows:
    """It answers the table's calls. Users' pickled tables name this class, so it must stay importable."""

    needs_rows, has_been_trained = True, False

    def __init__(self, weight: Tensor, ids: Tensor | None = None) -> None:
        """A keyed table's `ids` are distinct, and on the CPU."""
        if ids is not None and not (np.all(ids.numpy()[1:] > ids.numpy()[:-1])):
            ids, order = ids.sort()
            weight = weight[order]
        self.weight, self.keys, self._count = weight, ids, len(weight)

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenRows, (self.weight, self.keys)

    def as_float32(self) -> np.ndarray:
        return self.weight.detach().to("cpu", torch.float32).contiguous().numpy()

    def values(self) -> np.ndarray:
        """As they are registered."""
        weights = self.as_float32().reshape(-1)
        return weights if self.keys is None else np.concatenate([self.ids().view(np.uint8), weights.view(np.uint8)])

    def digest(self) -> int:
        """Below 2**59, and never zero."""
        arrays = [self.as_float32(), *(() if self.keys is None else [self.ids()])]
        return sum(int(fingerprints.of_memory(each.ctypes.data, each.nbytes)) for each in arrays) % ((1 << 59) - 1) + 1

    def rows(self) -> int:
        return len(self.weight)

    def ids(self) -> np.ndarray:
        return np.arange(len(self.weight)) if self.keys is None else self.keys.numpy()

    def _places(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each id has a row, and where the rows of those are."""
        if self.keys is None:
            return np.ones(len(ids), bool), ids
        places = self.ids().searchsorted(ids)
        known = places < len(self.keys)
        known[known] = self.ids()[places[known]] == ids[known]
        return known, places[known]

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return self._places(ids)[0]

    def snapshot(self) -> "GivenRows":
        return self

    def look_up(self, lookup: Lookup, result: Tensor, in_place: bool) -> Tensor:
        known, places = self._places(lookup.ids)
        lookup.values[~known] = 0
        lookup.values[known] = self.weight[torch.from_numpy(places)].to("cpu", torch.float32).numpy()
        if not in_place:
            fill(result, lookup.values)
        return result

    def traced(self, ids: Tensor) -> Tensor:
        """As `look_up`, in operations that torch can record."""
        weight = self.weight.to(ids.device)
        if self.keys is None:
            return functional.embedding(ids, weight)
        if not self._count:
            return weight.new_zeros((*ids.shape, weight.shape[1]))
        keys = self.keys.to(ids.device)
        places = torch.searchsorted(keys, ids.contiguous()).clamp(max=self._count - 1)
        return torch.where((keys[places] == ids).unsqueeze(-1), functional.embedding(places, weight), 0.0)

    def prefetch(self, lookup: Lookup) -> None:
        pass

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores = torch.from_numpy(queries) @ self.weight.to("cpu", torch.float32).T
        best, places = scores.topk(min(k, len(self.weight)))
        return best.numpy(), (places if self.keys is None else self.keys[places]).numpy()

    @torch.inference_mode(False)
    def written(self, ids: np.ndarray, rows: np.ndarray | None) -> "GivenRows":
        """Returns new ones, in which these ids have these rows, or none."""
        weight = self.as_float32()
        if self.keys is None:
            (weight := weight.copy())[ids] = rows
            return GivenRows(torch.from_numpy(weight))
        kept = ~np.isin(self.ids(), ids)
        keys, weight = self.ids()[kept], weight[kept]
        if rows is not None:
            places = keys.searchsorted(ids)
            keys, weight = np.insert(keys, places, ids), np.insert(weight, places, rows, axis=0)
        return GivenRows(torch.from_numpy(weight), torch.from_numpy(keys))


def fill(result: Tensor, values: np.ndarray) -> None:
    with torch.inference_mode(result.is_inference()):
        result.data.copy_(torch.from_numpy(values).view(result.shape))  # autograd must not take it for an edit
