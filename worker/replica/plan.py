"""The push plan: what a step sends and gets back, worked out once and kept until something changes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import clipping, faults
from hogwild.engine.lookups import summed
from hogwild.protocol import entries as column
from hogwild.protocol.entries import NO_TARGET, READ, STORED, WRITE, Clipping, Entry, as_array
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import Lookup
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.rows import ids_and_values
from hogwild.worker.threads import split_updating
from hogwild.worker.torch_internals import mark_edited

Gradients = Sequence[Any]  # for each trained tensor: None, a tensor, or for a table on the servers a `Lookup`


class Rows(NamedTuple):
    """A sparse gradient, for as long as it is being pushed."""

    local: LocalTensor
    ids: Tensor
    values: Tensor
    into: Tensor | None  # where the new rows arrive, if not in the tensor itself


class PushPlan:
    """The entries of a push, for as long as no tensor moves, and the same ones get the same kinds of gradient.

    Each step calls `load`, transfers `entries`, and calls `finish`.
    """

    def __init__(
        self, trained: Sequence[LocalTensor], gradients: Gradients, written: Sequence[LocalTensor],
        read: Sequence[LocalTensor], offsets: Mapping[LocalTensor, Tensor], checksums: Mapping[LocalTensor, int],
    ) -> None:  # fmt: skip
        """`written` are buffers to send whole, and `read` are received even with no gradient."""
        self.written, self._offsets, self._checksums = list(written), offsets, checksums
        self._tensors: list[LocalTensor] = []  # one for each entry
        self._planned: list[Entry] = []
        # The gradients by kind. Each starts with its position among them. A SOURCE cell is the flat index, in
        # `entries`, of the gradient's address.
        self._absent: list[int] = []
        self._in_place: list[tuple[int, torch.dtype, int, int]] = []  # then its type, its bytes and its SOURCE cell
        self._single: list[int] = []  # those of the above that have one element
        self._staged: list[tuple[int, LocalTensor, int]] = []  # then its tensor and its SOURCE cell
        self._sparse: list[tuple[int, LocalTensor, int]] = []  # then its tensor and its entry's number
        self._remote: list[tuple[int, LocalTensor]] = []
        self._updated: list[Tensor] = []
        self.lookups: list[Lookup] = []  # the gradients of the tables on the servers
        self.rows: list[Rows] = []

        for position, (local, gradient) in enumerate(zip(trained, gradients, strict=True)):
            self._add_gradient(position, local, gradient)
        for local in written:
            self._add(local, local.whole_entry(WRITE, local.reachable.data_ptr(), local.value_type))
        sent = set(self._tensors)
        for local in read:
            if local not in sent:
                self._add(local, local.whole_entry(READ))
        whole = [pair for pair in zip(self._tensors, self._planned, strict=True) if pair[1].rows < 0]
        self.received = [local for local, entry in whole if entry.action != WRITE]
        self._arrive_staged = [local for local, _ in whole if local.staged]
        self._use(as_array(self._planned))

    def _add(self, local: LocalTensor, entry: Entry) -> None:
        self._tensors.append(local)
        self._planned.append(entry)

    def _add_gradient(self, position: int, local: LocalTensor, gradient: Tensor | None) -> None:
        number = len(self._planned)
        if gradient is None:
            self._absent.append(position)
        elif local.remote:
            self._remote.append((position, local))
            self._add(local, Entry(local.index, local.group, 0, 0))
        elif gradient.layout is not torch.strided:
            self._sparse.append((position, local, number))
            self._add(local, Entry(local.index, local.group, 0, 0))
        else:
            value_type, cell = local.value_type_of(gradient), column.COLUMNS * number + column.SOURCE
            offsets = self._offsets[local].data_ptr() if local in self._offsets else NO_TARGET
            if value_type is None or gradient.shape != local.spec.shape:
                self._staged.append((position, local, cell))
                self._add(local, local.whole_entry(local.group, offsets=offsets))
            else:
                self._in_place.append((position, gradient.dtype, gradient.nbytes, cell))
                checksum = self._checksums.get(local, 0) if (local.staged, local.value_type) == (False, STORED) else 0
                self._add(local, local.whole_entry(local.group, 0, value_type, offsets)._replace(checksum=checksum))
                if local.count == 1:
                    self._single.append(position)
            self._updated.append(local.tensor)

    def _use(self, entries: np.ndarray) -> None:
        self.entries, self._cells = entries, entries.reshape(-1).data
        self._gradient_elements: int | None = None

    def load(self, gradients: Gradients) -> bool:
        """Points the entries at this step's gradients. False if they need another plan."""
        for position in self._absent:
            if gradients[position] is not None:
                return False
        if self._sparse and not self._load_rows(gradients):
            return False
        if self._remote and not self._load_lookups(gradients):
            return False
        for position in self._single:  # a longer view that torch negates lazily is never contiguous
            if (gradient := gradients[position]) is not None and gradient.is_neg():
                return False
        cells = self._cells
        try:
            for position, dtype, nbytes, cell in self._in_place:
                gradient = gradients[position]
                if (
                    gradient is None
                    or gradient.dtype is not dtype
                    or not gradient.is_cpu
                    or not gradient.is_contiguous()
                    or gradient.nbytes != nbytes
                    or (not (address := gradient.data_ptr()) and nbytes)
                ):
                    return False
                cells[cell] = address
        except RuntimeError:  # it has turned sparse
            return False
        for position, local, cell in self._staged:
            if (gradient := gradients[position]) is None or gradient.layout is not torch.strided:
                return False
            cells[cell] = local.copy_gradient_to_host(gradient)
            if local.value_type_of(gradient) is not None:  # it no longer needs staging
                return False
        for local in self.written if self._arrive_staged else ():
            local.copy_to_host()
        return True

    def _load_lookups(self, gradients: Gradients) -> bool:
        self.lookups = []
        for position, local in self._remote:
            if (lookup := gradients[position]) is None:
                return False
            lookup.tensor = local.index
            self.lookups.append(lookup)
        return True

    def _load_rows(self, gradients: Gradients) -> bool:
        entries, self.rows = self.entries.copy(), []  # a new array, since more than its sources change
        for position, local, number in self._sparse:
            if (gradient := gradients[position]) is None or gradient.layout is torch.strided:
                return False
            if gradient.shape != local.spec.shape:
                raise local.wrong_shape(gradient)
            ids, values = ids_and_values(gradient, local.stored)
            ids, values = ids.cpu().contiguous(), values.cpu().contiguous()
            into = torch.empty_like(values) if local.staged else None
            entries[number] = local.rows_entry(local.group, ids, values.data_ptr(), into)
            self.rows.append(Rows(local, ids, values, into))
        self._use(entries)
        return True

    def measure(self, clamp: tuple[float, float] | None, clip_norm: float | None) -> Clipping:
        """Makes the server's check of the gradients here, and works out how they are to be clipped."""
        if self._gradient_elements is None:
            self._gradient_elements = int(self.entries[self.entries[:, column.ACTION] >= 0, column.COUNT].sum())
        (low, high), entries = clamp or (-math.inf, math.inf), self.entries
        sums = {each.tensor: summed(each) for each in self.lookups}
        if sums:
            entries = entries.copy()
            for entry in entries:
                if rows := sums.get(entry[column.TENSOR]):
                    entry[column.COUNT], entry[column.SOURCE] = rows.values.size, rows.values.ctypes.data
            if clamp or clip_norm is not None:  # which apply to each row's sum
                self.lookups = list(sums.values())
        split = split_updating(self._gradient_elements)
        fault, norm = clipping.measure(entries, low, high, np.empty(split[0]), split)
        if fault >= 0:
            entry, reason = divmod(fault, 4)
            raise faults.refusal(self._tensors[entry].spec.name, reason)
        return low, high, clip_norm / norm if clip_norm is not None and norm > clip_norm else 1.0

    def check_rows_and_buffers(self) -> None:
        """Makes the rest of the server's checks here."""
        for local, ids, *_ in self.rows:
            named = ids.numpy()
            if len(named) and (named[0] < 0 or named[-1] >= local.spec.rows or (named[1:] <= named[:-1]).any()):
                raise faults.refusal(local.spec.name, faults.BAD_ROWS)
        floats = [local for local in self.written if local.stored.is_floating_point]
        if floats and not torch.cat([local.reachable.reshape(-1) for local in floats]).isfinite().all():
            for local in floats:
                is_valid = torch.isfinite if local.spec.is_statistic else lambda values: ~values.isnan()
                if (is_valid(local.base) & ~is_valid(local.data)).any():
                    raise faults.refusal(local.spec.name, faults.BAD_BUFFER)

    def finish(self) -> None:
        """Takes the reply to wherever the kernels could not."""
        for local in self._arrive_staged:
            local.copy_from_host()
        for local, ids, _, into in self.rows:
            if into is not None:
                local.copy_rows_from_host(ids, into)
        mark_edited(self._updated)  # as torch's optimizers do, so that a backward pass through old weights fails


class CopiedPlan(PushPlan):
    """Sends copies, and receives into memory of its own, so that the script may use its tensors meanwhile."""

    def __init__(
        self, trained: Sequence[LocalTensor], gradients: Gradients, written: Sequence[LocalTensor],
        read: Sequence[LocalTensor], offsets: Mapping[LocalTensor, Tensor], _: Mapping[LocalTensor, int],
    ) -> None:  # fmt: skip
        pairs = zip(trained, gradients, strict=True)
        for local in (local for local, each in pairs if each is not None and each.layout is not torch.strided):
            raise HogwildError(f"{local.name!r} has a sparse gradient, which overlap=True cannot push. Leave that out")
        self._has_gradient = [each is not None for each in gradients]
        self._trained = list(itertools.compress(trained, self._has_gradient))
        self._sent = {local: local.new_staging() for local in (*self._trained, *written)}
        self._own_offsets = {local: torch.empty_like(each) for local, each in offsets.items() if local in self._sent}
        super().__init__(trained, [self._sent.get(local) for local in trained], written, read, self._own_offsets, {})
        self._replies, self._scripts_offsets = {local: local.new_staging() for local in self._tensors}, offsets
        for entry, local in zip(self.entries, self._tensors, strict=True):
            entry[column.SOURCE] = self._sent[local].data_ptr() if local in self._sent else 0
            entry[column.TARGET], entry[column.BASE_SHIFT] = self._replies[local].data_ptr(), 0
            entry[column.SOURCE_TYPE] = entry[column.TARGET_TYPE] = STORED

    def load(self, gradients: Gradients) -> bool:
        given = [each for each in gradients if each is not None and each.layout is torch.strided]
        if self._has_gradient != [each is not None for each in gradients] or len(given) != len(self._trained):
            return False
        for local, gradient in zip(self._trained, given, strict=True):
            if gradient.shape != local.spec.shape:
                raise local.wrong_shape(gradient)
            self._sent[local].copy_(gradient.detach())
        for local in self.written:
            local.copy_to_host()  # for `check_rows_and_buffers`
            self._sent[local].copy_(local.data)
        return True

    def take_reply(self, tensors: Iterable[LocalTensor]) -> None:
        for local in tensors:
            local.write(self._replies[local])
        for local, offsets in self._own_offsets.items():
            if local in self._scripts_offsets:
                self._scripts_offsets[local].copy_(offsets)
        mark_edited(self._updated)
