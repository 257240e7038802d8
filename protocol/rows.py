"""Writes to a table's rows other than by a push: what `assign`, `delete` and a load send."""

from typing import NamedTuple

import numpy as np

from hogwild.protocol.entries import ShardSpec
from hogwild.protocol.errors import ProtocolError, RejectedError
from hogwild.protocol.lookups import FREE_ID, row_limits, shard_of
from hogwild.protocol.messages import RowsWritten
from hogwild.protocol.model import TensorSpec
from hogwild.protocol.payload import PieceReader, as_bytes
from hogwild.protocol.rules import WEIGHTS

ASSIGN = 0  # writes these rows, and makes any that are missing
REPLACE = 1  # as ASSIGN, and removes every other row
DELETE = 2
UPDATE = 3  # writes those of these rows that exist


def check_not_reserved(tensor: TensorSpec, ids: np.ndarray) -> None:
    if (ids == FREE_ID).any():
        raise RejectedError(f"table {tensor.name!r}: the id {FREE_ID} is reserved, and can have no row")


class RowWrite(NamedTuple):
    tensor: int
    method: int
    ids: np.ndarray  # in increasing order
    arrays: dict[str, np.ndarray]  # weights or state, each with a row for each id
    limit: int = 0  # if set, this shard's new part of `max_rows`, so that a table which was full fits

    def part(self, shard_spec: ShardSpec) -> "RowWrite":
        tensor, held, limit = shard_spec.tensors[self.tensor], shard_spec.rows[self.tensor], 0
        if shard_spec.shards == 1:
            return self
        if tensor.keyed:
            own = (owners := shard_of(self.ids, shard_spec.shards)) == shard_spec.shard
            counts = np.bincount(owners, minlength=shard_spec.shards).tolist()
            limit = row_limits(tensor.keyed.max_rows, counts)[shard_spec.shard] if self.method == REPLACE else 0
        else:
            own = (held.start <= self.ids) & (self.ids < held.stop)
        arrays = {name: values[own] for name, values in self.arrays.items()}
        return self._replace(ids=self.ids[own], arrays=arrays, limit=limit)

    def header(self) -> RowsWritten:
        return RowsWritten(self.tensor, self.method, len(self.ids), tuple(self.arrays), self.limit)

    def pieces(self) -> list[memoryview]:
        return [as_bytes(array) for array in (self.ids, *self.arrays.values())]


def unpack(shard_spec: ShardSpec, headers: tuple[RowsWritten, ...], payload: np.ndarray) -> list[RowWrite]:
    """Checks all but the values."""
    writes, take = [], (pieces := PieceReader(payload, "rows")).take
    for each in headers:
        shard_spec.check_index(each.tensor, "rows")
        tensor, held = shard_spec.tensors[each.tensor], shard_spec.rows[each.tensor]
        if not (tensor.keyed or (tensor.takes_lookups and each.method == ASSIGN)):
            raise ProtocolError(f"tensor {tensor.name!r} has no rows that can be written in that way")
        if unknown := set(each.arrays) - {WEIGHTS, *shard_spec.rule.state_names}:
            raise ProtocolError(f"tensor {tensor.name!r} has no array {min(unknown)!r}")
        ids = take(8 * each.ids).view(np.int64)
        is_outside = len(ids) and not tensor.keyed and (ids[0] < held.start or ids[-1] >= held.stop)
        if is_outside or (ids[1:] <= ids[:-1]).any():
            raise RejectedError(f"tensor {tensor.name!r}: its row ids must be in range, and increasing")
        if each.method in (ASSIGN, REPLACE):
            check_not_reserved(tensor, ids)
        lengths = {name: shard_spec.row_length_of((each.tensor, name)) for name in each.arrays}
        arrays = {name: take(4 * len(ids) * n).view(np.float32).reshape(-1, n) for name, n in lengths.items()}
        writes.append(RowWrite(each.tensor, each.method, ids, arrays, limit=each.limit))
    pieces.check_ended()
    return writes
