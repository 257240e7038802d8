"""An edit: new values for some elements of a tensor, which leaves the rest to other workers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hogwild.protocol.entries import WHOLE, Share
from hogwild.protocol.errors import ProtocolError, RejectedError
from hogwild.protocol.messages import Edit, Edited
from hogwild.protocol.model import TensorSpec
from hogwild.protocol.payload import as_bytes, padded


class Change(NamedTuple):
    tensor: int
    ids: np.ndarray | None  # its rows, in increasing order, or None for all
    mask: np.ndarray  # [rows, row length]: which of their elements change
    values: np.ndarray  # of those alone, in the server's type
    repeated: bool = False

    def part(self, held: range) -> "Change":
        """For the shard that holds these rows."""
        bounds = held.start, held.stop
        first, last = bounds if self.ids is None else self.ids.searchsorted(bounds).tolist()
        mask, skipped = self.mask[first:last], np.count_nonzero(self.mask[:first])
        ids = None if self.ids is None else self.ids[first:last]
        return self._replace(ids=ids, mask=mask, values=self.values[skipped : skipped + np.count_nonzero(mask)])

    def header(self) -> Edited:
        return Edited(self.tensor, WHOLE if self.ids is None else len(self.ids), len(self.values), self.repeated)

    def pieces(self) -> list[memoryview]:
        arrays = self.ids, np.packbits(self.mask, bitorder="little"), self.values
        return [as_bytes(array) for array in arrays if array is not None]

    def spoils(self, tensor: TensorSpec) -> bool:
        if tensor.stored.kind != "f":
            return False
        may_be_a_mask = not tensor.is_statistic if tensor.buffer else tensor.frozen
        return bool(np.isnan(self.values).any() if may_be_a_mask else not np.isfinite(self.values).all())

    def check_values(self, tensor: TensorSpec) -> None:
        if self.spoils(tensor):
            raise RejectedError(f"tensor {tensor.name!r}: an edit made it NaN or infinite; nothing was applied")


def unpack(share: Share, message: Edit, payload: np.ndarray) -> Iterator[Change]:
    """Checks each change against the model. Its ids count from this shard's first row."""
    offset = 0

    def take(size: int) -> np.ndarray:
        nonlocal offset
        start, offset = offset, offset + padded(size)
        if offset > len(payload):
            raise ProtocolError(f"field 'size': the edits take more than {len(payload)} bytes")
        return payload[start : start + size]

    for edit in message.edits:
        share.check_index(edit.tensor, "edits")
        tensor, held, ids = share.tensors[edit.tensor], share.rows[edit.tensor], None
        if edit.rows != WHOLE:
            ids = take(8 * edit.rows).view(np.int64)
            if len(ids) and (ids[0] < held.start or ids[-1] >= held.stop or (ids[1:] <= ids[:-1]).any()):
                raise RejectedError(f"tensor {tensor.name!r}: its row ids must be in range, and increasing")
            ids = ids - held.start
        rows = len(held) if ids is None else len(ids)
        count = rows * tensor.row_length
        mask = np.unpackbits(take((count + 7) // 8), count=count, bitorder="little").view(bool)
        if np.count_nonzero(mask) != edit.elements:
            raise ProtocolError(f"tensor {tensor.name!r}: its mask does not have {edit.elements} bits set")
        values = take(edit.elements * tensor.stored.itemsize).view(tensor.stored)
        change = Change(edit.tensor, ids, mask.reshape(rows, tensor.row_length), values, edit.repeated)
        change.check_values(tensor)
        yield change
    if offset != len(payload):
        raise ProtocolError(f"field 'size': the edits take {offset} bytes, but {len(payload)} came")
