"""A worker's copy of a shared model, and every way that values move between the two."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.entries import COLUMNS, READ, WHOLE, WRITE
from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.plan import Routine
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.rows import PLAIN_SORTER, RowSorter, rows_to_send

_STRIDED, _increment_version = torch.strided, torch._C._increment_version
_open: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_process = os.getpid()  # kept up to date, to spare each step a system call


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Replica:
    def __init__(self, client: ModelClient, tensors: list[LocalTensor]) -> None:
        self.client, self.tensors = client, tensors
        self.lock = threading.RLock()  # a socket takes one thread at a time
        self.pid = _process
        self.closed = False
        self.outdated = False  # the next step must end with a full pull
        self.trained: list[LocalTensor] = []
        self._followed: list[LocalTensor] = []  # the dense parameters that every step refreshes
        self._buffers: list[LocalTensor] = []
        self._warned_of_rows = False
        self.routine: Routine | None = None  # the last push, if the next may well be the same
        _open.add(self)

    def check_usable(self) -> None:
        if _process != self.pid:
            raise HogwildError(
                "a hogwild optimizer belongs to the process that made it, and this is a fork: build it in the child"
            )
        if self.closed:
            raise HogwildError("this optimizer is closed")

    @property
    def sorter(self) -> RowSorter:
        return self.client.shards[0].transport.sorter or PLAIN_SORTER

    def close(self) -> None:
        if not self.closed and _process == self.pid:
            self.closed = True
            _open.discard(self)
            self.client.close()

    def sort(self) -> None:
        """Decides what a step exchanges. Weights that nobody trains cost it nothing."""
        self.routine = None
        self.trained = [local for local in self.tensors if local.group != READ]
        self._buffers = [local for local in self.tensors if local.spec.buffer]
        self._followed = [
            local
            for local in self.own()
            if local.index in self.client.live and not (local.by_rows or local.spec.buffer)
        ]

    def own(self, remote: bool = False) -> list[LocalTensor]:
        """Leaves out what only another optimizer of this process trains: our copy of that is out of date."""
        others = (other for other in list(_open) if other is not self and other.client.name != self.client.name)
        theirs = {id(local.tensor) for other in others for local in other.trained} if self.trained else set()
        return [
            local
            for local in self.tensors
            if (remote or not local.remote) and (local.group != READ or id(local.tensor) not in theirs)
        ]

    def exchanged(self) -> list[int]:
        return [local.index for local in self._followed + self._buffers]

    def follow_moves(self, tensors: Iterable[LocalTensor]) -> tuple[list[LocalTensor], dict[int, Tensor]]:
        """Catches up with `.to()` and assignments. Returns those edited, and new parameters by their old `id`."""
        edited, replaced = [], {}
        for local in tensors:
            tensor = local.holder.get(local.key)
            if tensor is None:
                tensor = local.tensor
            if tensor is not local.tensor or tensor._version != local.version:
                if tensor is not local.tensor:
                    replaced[id(local.tensor)] = tensor
                if not (local.spec.buffer or local.remote):
                    edited.append(local)
                local.bind(tensor)
            elif tensor.data_ptr() != local.pointer:
                local.bind(tensor)
        return edited, replaced

    def push(self, gradients: Mapping[LocalTensor, Tensor], groups: tuple[Options, ...]) -> bool:
        """Returns whether the push was dropped as stale."""
        self.routine = None
        table: list[int] = []
        staged, rows, written = [], [], []
        for local, gradient in gradients.items():
            if gradient.layout is not _STRIDED:
                ids, values = rows_to_send(gradient, local.stored, self.sorter)
                fresh = torch.empty_like(values) if local.staged or local.remote else None
                rows.append((local, ids, values, fresh))
                target = (local.pointer, local.spec.rows) if fresh is None else (fresh.data_ptr(), 0)
                table += local.index, local.group, len(ids), values.numel(), ids.data_ptr(), values.data_ptr(), *target
                continue
            if local.remote:
                raise HogwildError(f"{local.spec.name!r} lives on the servers, so only its module's forward can use it")
            if not local.can_send(gradient):
                gradient = local.stage_gradient(gradient)
            if local.staged:
                staged.append(local)
            table += local.index, local.group, WHOLE, local.count, 0, gradient.data_ptr(), local.address(), 0
            written.append(local.tensor)
        unpushed = [local for local in self._followed if local not in gradients]
        self._add_reads(unpushed, table, staged)
        if self._buffers:
            self._add_buffers(table, staged)
        entries = np.array(table, np.int64).reshape(-1, COLUMNS)
        dropped = self.client.exchange(entries, groups)
        for local in staged:
            local.arrived()
        for local, ids, _, fresh in rows:
            self._take_rows(local, ids, fresh)
        if not (staged or rows or self._buffers or any(local.group == READ for local in unpushed)):
            self.routine = Routine(
                entries, list(gradients), [local for local in self.trained if local not in gradients]
            )
        self._after_push(written)
        return dropped

    def push_routine(self, routine: Routine, groups: tuple[Options, ...]) -> bool:
        dropped = self.client.exchange(routine.entries, groups)
        self._after_push(routine.tensors)
        return dropped

    def _after_push(self, written: list[Tensor]) -> None:
        # As torch's optimizers do, so that a backward pass through the old weights fails loudly.
        _increment_version(written)
        for local in self.trained:
            local.version = local.tensor._version
        if self.client.caught_up() or self.outdated:
            self.pull(tables=False)

    def _add_reads(self, tensors: Iterable[LocalTensor], table: list[int], staged: list[LocalTensor]) -> None:
        for local in tensors:
            if local.group == READ:  # the trained ones have been looked at already
                self.follow_moves([local])
            table += local.index, READ, WHOLE, local.count, 0, 0, local.address(), 0
            if local.staged or local.spec.buffer:
                staged.append(local)

    def _add_buffers(self, table: list[int], staged: list[LocalTensor]) -> None:
        """Writes the buffers that this worker has changed, and reads those that others may have."""
        self.follow_moves(self._buffers)
        for local in self._buffers:
            values = local.outgoing()
            if not local.snapshot.startswith(values):
                if len(self.client.shards) > 1:
                    _check_buffer(local, values)
                table += local.index, WRITE, WHOLE, local.count, 0, local.address(), local.address(), 0
            elif local.index in self.client.live:
                table += local.index, READ, WHOLE, local.count, 0, 0, local.address(), 0
            else:
                continue
            staged.append(local)

    def _take_rows(self, local: LocalTensor, ids: Tensor, staged: Tensor | None) -> None:
        if local.remote:
            return
        if staged is not None:
            _put_rows(local.data, ids, staged)
        if not local.by_rows:
            local.by_rows = True
            self.sort()
            if not self._warned_of_rows:
                self._warned_of_rows = True
                warnings.warn(
                    f"parameter {local.spec.name!r} has sparse gradients but no Embedding module to hook, so only the"
                    " rows that this worker pushes are refreshed. Pass the module to the optimizer, or call pull()",
                    stacklevel=2,
                )

    def read_rows(self, local: LocalTensor, ids: Tensor) -> Tensor:
        """The current values of some rows, whose ids are on the CPU, in range and increasing."""
        values = torch.empty((len(ids), *local.spec.shape[1:]), dtype=local.stored, device="cpu")
        self._read_rows(local, ids, values.data_ptr(), 0)
        return values

    def refresh_rows(self, local: LocalTensor, table: Tensor, ids: Tensor) -> None:
        """As `read_rows`, into their places in the worker's table."""
        if not local.staged and table.data_ptr() == local.pointer:
            self._read_rows(local, ids, local.pointer, local.spec.rows)
        else:
            _put_rows(table.data, ids, self.read_rows(local, ids))

    def _read_rows(self, local: LocalTensor, ids: Tensor, target: int, height: int) -> None:
        with self.lock:
            self.check_usable()
            entry = local.index, READ, len(ids), len(ids) * local.spec.row_length, ids.data_ptr(), 0, target, height
            self.client.exchange(np.array([entry], np.int64), None)
            if not self._followed:
                self.client.caught_up()

    def pull(self, tables: bool = True) -> None:
        """Takes everything; without `tables`, leaves those to be refreshed row by row."""
        self.sort()
        self.outdated = False
        while True:
            # Through the transport first: that is quick, and recovers from a restore.
            table: list[int] = []
            staged: list[LocalTensor] = []
            quick = self._followed
            self._add_reads(quick, table, staged)
            self.client.exchange(np.array(table, np.int64).reshape(-1, COLUMNS), None)
            for local in staged:
                local.arrived()
            if not self.client.outdated:
                break
            self.client.refresh()
            self.sort()
        self.client.caught_up()
        done = set(quick)
        self.fetch([local for local in self.own() if local not in done and (tables or not local.by_rows)])

    def fetch(self, tensors: list[LocalTensor]) -> None:
        if tensors:
            self.follow_moves(local for local in tensors if local.group == READ)
            arrays = {(local.index, WEIGHTS): local.values() for local in tensors}
            self.client.fetch(arrays)
            for local in tensors:
                local.assign(arrays[local.index, WEIGHTS])

    def revert_buffers(self) -> None:
        """After a refusal. The batch that made a NaN gradient has usually spoilt running statistics too."""
        self.fetch(self._buffers)

    def weights(self) -> dict[tuple[int, str], np.ndarray]:
        return {(local.index, WEIGHTS): local.values() for local in self.tensors if not local.remote}


def _put_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    table.index_copy_(0, ids.to(table.device), rows.to(table))


def _check_buffer(local: LocalTensor, values: memoryview) -> None:
    new, old = np.frombuffer(values, local.spec.stored), np.frombuffer(local.snapshot, local.spec.stored)
    if new.dtype.kind == "f" and (np.isfinite(old) & ~np.isfinite(new)).any():
        raise RejectedError(f"tensor {local.spec.name!r}: the buffer would become NaN or infinite; nothing was applied")
