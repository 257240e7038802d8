"""One tensor's part in a refresh. It is gathered and checked first, and then applied in a moment."""

import numpy as np
import torch

from hogwild.protocol.errors import RejectedError
from hogwild.protocol.model import TensorSpec
from hogwild.worker.client.changes import Rows, Run
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.indexed import IndexedRows
from hogwild.worker.torch_internals import mark_edited


def checked(part: Run | Rows, shared: TensorSpec, is_trained: bool, is_pinned: bool) -> Run | Rows:
    if is_trained and (shared.trainable or shared.is_statistic) and not np.isfinite(part.values).all():
        raise RejectedError(f"{shared.name!r} has overflowed: it holds a NaN or an infinity. Roll the run back")
    if is_pinned and shared.dtype.endswith("float16"):  # as in an export, even if this module has more precision
        rounded = torch.from_numpy(part.values).to(getattr(torch, shared.dtype)).float()
        part.values[:] = torch.where(rounded.isinf(), torch.from_numpy(part.values), rounded).numpy()
    return part


class Update:
    """Of a tensor that the module holds."""

    def __init__(self, local: LocalTensor, earlier: GivenRows | None) -> None:
        """For a table, `earlier` is the copy that the parts change. With none, they are all of it."""
        self._local, self._runs, self._rows = local, list[Run](), list[Rows]()
        self.table = earlier

    def add(self, part: Run | Rows) -> None:
        is_narrow = self._local.data.dtype is torch.float16 and self._local.spec.trainable
        if is_narrow and (np.isfinite(part.values) & (np.abs(part.values) > np.finfo(np.float16).max)).any():
            raise RejectedError(
                f"{self._local.name!r} has values too large for float16. Serve it in bfloat16 or float32"
            )
        if isinstance(part, Run):
            self._runs.append(part)
        else:
            self._rows.append(part)

    def prepare(self) -> None:
        local, runs = self._local, self._runs
        local.rebind(local.tensor)
        if runs and len(runs[0].values) < local.count:  # on several pages or shards, of which some may not have changed
            is_all = sum(len(each.values) for each in runs) == local.count
            whole = np.empty(local.count, local.spec.stored) if is_all else local.values().copy()
            while runs:
                _, first, values = runs.pop()
                whole[first:][: len(values)] = values
            runs.append(Run(local.index, 0, whole))

    def apply(self) -> None:
        local, data = self._local, self._local.data
        for each in self._runs:
            local.assign(each.values)
        with torch.inference_mode(data.is_inference()):
            for rows in self._rows:
                values = torch.from_numpy(rows.values).view(-1, *data.shape[1:]).to(data)
                data.index_copy_(0, torch.from_numpy(rows.numbers).to(data.device), values)
        if (self._runs or self._rows) and not data.is_inference():
            mark_edited([local.tensor])


class TableUpdate(Update):
    """A whole new table is written as it comes, since no call can see that yet."""

    table: GivenRows

    def __init__(self, local: LocalTensor, earlier: GivenRows | None) -> None:
        self._is_new, (rows, columns) = earlier is None, local.spec.shape
        if earlier is None and local.spec.keyed:
            earlier = IndexedRows(columns)
        elif earlier is None:
            earlier = GivenRows(torch.from_numpy(np.empty((rows, columns), np.float32)))
        super().__init__(local, earlier)

    def add(self, part: Run | Rows) -> None:
        if isinstance(self.table, IndexedRows) and isinstance(part, Rows):
            self.table = self.table.with_room(part.slots)
        super().add(part)
        if self._is_new:
            self._write()

    def prepare(self) -> None:
        pass

    def _write(self) -> None:
        weights = self.table.weight.numpy()
        for _, first, values in self._runs:
            weights.reshape(-1)[first:][: len(values)] = values
        for each in self._rows:
            if isinstance(self.table, IndexedRows):
                self.table.write(each.numbers, each.ids, each.values)
            else:
                weights[each.numbers] = each.values
        self._runs, self._rows = [], []

    def apply(self) -> None:
        self._write()
        source = self._local.placeholder.source
        source.held, source.home, source.last_home, source.expects_rows = self.table, None, None, False
        source.forget_copies()
