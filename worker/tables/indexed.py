"""A whole copy of a keyed table, whose rows can be changed at a cost that does not grow with the table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.engine import layout as at
from hogwild.engine.calls import admission
from hogwild.engine.keyed import order_for, rows_within
from hogwild.protocol.lookups import FREE_ID
from hogwild.worker.tables.given import GivenRows


class IndexedRows(GivenRows):
    """Each row has a slot, as on a server, and the same kind of index finds it. The rest goes by a sorted copy."""

    @torch.inference_mode(False)
    def __init__(self, columns: int, slots: int = 0) -> None:
        order = order_for(slots)
        self._rows = np.zeros((rows_within(order), columns), np.float32)  # it takes memory only as it is written
        self._ids, self._index = np.full(len(self._rows), FREE_ID), np.zeros(1 << order, np.uint32)
        self._header, self._descriptor = np.zeros(at.UNKNOWN + 1, np.int64), np.zeros(at.ADDRESS_COLUMNS, np.int64)
        arrays = {at.HEADER_AT: self._header, at.IDS_AT: self._ids, at.INDEX_AT: self._index}
        self._descriptor[[at.ORDER, *arrays]] = order, *(each.ctypes.data for each in arrays.values())
        self.weight, self.keys, self._used = torch.from_numpy(self._rows), torch.from_numpy(self._ids), 0

    def with_room(self, slots: int) -> "IndexedRows":
        """Itself, or else a larger copy."""
        if slots <= len(self._ids):
            return self
        larger, used = IndexedRows(self._rows.shape[1], slots), self._used
        larger.write(np.arange(used), self._ids[:used], self._rows[:used])
        return larger

    def write(self, slots: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
        """The slots are in rising order. FREE_ID frees one."""
        if len(slots):
            self._rows[slots] = rows  # first, since this checks the slots, and the kernel does not
            admission.assign_slots(self._descriptor, slots=slots, ids=ids)
            self._used = max(self._used, int(slots[-1]) + 1)

    def _places(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        admission.find(self._descriptor, ids=np.ascontiguousarray(ids), slots=(slots := np.empty(len(ids), np.int64)))
        return (known := slots >= 0), slots[known]

    def rows(self) -> int:
        return int(np.count_nonzero(self._ids[: self._used] != FREE_ID))

    def ids(self) -> np.ndarray:
        return np.unique((used := self._ids[: self._used])[used != FREE_ID])

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores, is_free = torch.from_numpy(queries) @ self.weight[: self._used].T, self._ids[: self._used] == FREE_ID
        scores[:, np.flatnonzero(is_free)] = -torch.inf
        best, slots = scores.topk(min(k, self._used - int(is_free.sum())))
        return best.numpy(), self._ids[slots.numpy()]

    def as_float32(self) -> np.ndarray:
        return self._rows[self._places(self.ids())[1]]

    @torch.inference_mode(False)
    def snapshot(self) -> GivenRows:
        return GivenRows(torch.from_numpy(self.as_float32()), torch.from_numpy(self.ids()))

    def traced(self, ids: Tensor) -> Tensor:
        return self.snapshot().traced(ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.snapshot().__reduce__()
