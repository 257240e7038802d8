"""An edit: a script's change to some elements of a tensor, which leaves the rest to other workers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hogwild.protocol.entries import WHOLE, ShardSpec
from hogwild.protocol.errors import ProtocolError, RejectedError
from hogwild.protocol.messages import Edit, Edited
from hogwild.protocol.model import TensorSpec
from hogwild.protocol.payload import PieceReader, as_bytes

# How an edit is combined with what other workers have done to an element since its worker last received that.
ASSIGN = 0  # the new value replaces it
MERGE = 1  # of two changes in the same direction the larger counts; opposite ones are added
ADD = 2  # both count in full


class Change(NamedTuple):
    tensor: int
    ids: np.ndarray | None  # its rows, in increasing order, or None for all
    mask: np.ndarray  # [rows, row length]: which of their elements change
    values: np.ndarray  # the new values of just those elements, in the server's type
    old: np.ndarray  # the values that the worker had before. Empty under ASSIGN
    method: int = ASSIGN
    rounding: float = 0.0  # the relative error of `old`, if the worker has less precision than the server

    def part(self, held: range) -> "Change":
        """Returns the part for the shard that holds these rows."""
        bounds = held.start, held.stop
        first, last = bounds if self.ids is None else self.ids.searchsorted(bounds).tolist()
        mask, skipped = self.mask[first:last], np.count_nonzero(self.mask[:first])
        ids, kept = None if self.ids is None else self.ids[first:last], slice(skipped, skipped + np.count_nonzero(mask))
        return self._replace(ids=ids, mask=mask, values=self.values[kept], old=self.old[kept])

    def header(self) -> Edited:
        rows = WHOLE if self.ids is None else len(self.ids)
        return Edited(self.tensor, rows, len(self.values), self.method, self.rounding)

    def pieces(self) -> list[memoryview]:
        arrays = self.ids, np.packbits(self.mask, bitorder="little"), self.values, self.old
        return [as_bytes(array) for array in arrays if array is not None]

    def is_invalid(self, tensor: TensorSpec) -> bool:
        if tensor.stored.kind != "f":
            return False
        may_be_a_mask = not tensor.is_statistic if tensor.buffer else tensor.frozen
        return bool(np.isnan(self.values).any() if may_be_a_mask else not np.isfinite(self.values).all())

    def check_values(self, tensor: TensorSpec) -> None:
        if self.is_invalid(tensor):
            raise RejectedError(f"tensor {tensor.name!r}: an edit made it NaN or infinite; nothing was applied")


def unpack(shard_spec: ShardSpec, message: Edit, payload: np.ndarray) -> Iterator[Change]:
    """Checks each change against the model. The ids that it yields count from this shard's first row."""
    take = (pieces := PieceReader(payload, "edits")).take
    for edit in message.edits:
        shard_spec.check_index(edit.tensor, "edits")
        tensor, held, ids = shard_spec.tensors[edit.tensor], shard_spec.rows[edit.tensor], None
        if edit.method != ASSIGN and not tensor.trainable:
            raise ProtocolError(f"tensor {tensor.name!r}: only a floating-point parameter's edits can be merged")
        if edit.rows != WHOLE:
            ids = take(8 * edit.rows).view(np.int64)
            if len(ids) and (ids[0] < held.start or ids[-1] >= held.stop or (ids[1:] <= ids[:-1]).any()):
                raise RejectedError(f"tensor {tensor.name!r}: its row ids must be in range, and increasing")
            ids = ids - held.start
        rows = len(held) if ids is None else len(ids)
        count, size = rows * tensor.row_length, edit.elements * tensor.stored.itemsize
        mask = np.unpackbits(take((count + 7) // 8), count=count, bitorder="little").view(bool)
        if np.count_nonzero(mask) != edit.elements:
            raise ProtocolError(f"tensor {tensor.name!r}: its mask does not have {edit.elements} bits set")
        values, old = (take(each).view(tensor.stored) for each in (size, 0 if edit.method == ASSIGN else size))
        change = Change(
            edit.tensor, ids, mask.reshape(rows, tensor.row_length), values, old, edit.method, edit.rounding
        )
        change.check_values(tensor)
        yield change
    pieces.check_ended()
