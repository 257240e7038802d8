"""A worker's copy of a shared model, and every way that values move between the two."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.entries import READ, Clipping, as_array
from hogwild.protocol.errors import HogwildError, RejectedError
from hogwild.protocol.rules import WEIGHTS, Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.plan import Gradients, PushPlan, put_rows
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.torch_internals import version_of

_open: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_process = os.getpid()  # kept up to date, to spare each step a system call


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Edit(NamedTuple):
    local: LocalTensor
    before: Tensor  # another object than `local.tensor`, if that was assigned


class Replica:
    def __init__(
        self,
        client: ModelClient,
        tensors: list[LocalTensor],
        clamp: tuple[float, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        self.client, self.tensors = client, tensors
        self._clamp, self._clip_norm = clamp, None if clip_norm is None else float(clip_norm)
        self._clips, self._sharded = clamp is not None or clip_norm is not None, len(client.shards) > 1
        self.lock = threading.RLock()  # a socket takes one thread at a time
        self.pid = _process
        self.closed = False
        self.outdated = False  # the next step must end with a full pull
        self.trained: list[LocalTensor] = []
        self._followed: list[LocalTensor] = []  # the dense parameters that every step refreshes
        self._buffers: list[LocalTensor] = []
        self._untrained: list[LocalTensor] = []  # the buffers, and the followed parameters that are in no group
        self._warned_of_rows = False
        self._plan: PushPlan | None = None
        _open.add(self)

    def check_usable(self) -> None:
        if _process != self.pid:
            raise HogwildError(
                "a hogwild optimizer belongs to the process that made it, and this is a fork: build it in the child"
            )
        if self.closed:
            raise HogwildError("this optimizer is closed")

    def close(self) -> None:
        if not self.closed and _process == self.pid:
            self.closed = True
            _open.discard(self)
            self.client.close()

    def classify(self) -> None:
        """Decides which tensors a step deals with. Weights that nobody trains cost it nothing."""
        self._plan = None
        self.trained = [local for local in self.tensors if local.group != READ]
        self._buffers = [local for local in self.tensors if local.spec.buffer]
        self._followed = [
            local
            for local in self.own()
            if local.index in self.client.live and not (local.by_rows or local.spec.buffer)
        ]
        self._untrained = [local for local in self._followed if local.group == READ] + self._buffers

    def own(self, remote: bool = False) -> list[LocalTensor]:
        """Leaves out what only another optimizer of this process trains, since our server's copy of that is old."""
        others = (other for other in list(_open) if other is not self and other.client.name != self.client.name)
        theirs = {id(local.tensor) for other in others for local in other.trained} if self.trained else set()
        return [
            local
            for local in self.tensors
            if (remote or not local.remote) and (local.group != READ or id(local.tensor) not in theirs)
        ]

    def transferred(self) -> list[int]:
        return [local.index for local in self._followed + self._buffers]

    def follow_moves(self, tensors: Iterable[LocalTensor]) -> list[Edit]:
        """Catches up with `.to()` and assignments. Returns the parameters that were edited or replaced."""
        edits = []
        for local in tensors:
            old = local.tensor
            tensor = local.holder.get(local.key, old)
            if tensor is None:  # taken out of its module, but still ours
                tensor = old
            in_place = tensor is old and old.data_ptr() == local.pointer
            if (version := version_of(tensor)) == local.version and in_place and not local.staged:
                continue
            if not local.spec.buffer and (tensor is not old or version != local.version):
                edits.append(Edit(local, old))
            if in_place and (old.shape, old.stride()) == local.layout:
                local.version = version
            else:
                self._plan = None
                local.bind(tensor)
        return edits

    def push(self, gradients: Gradients, groups: tuple[Options, ...]) -> bool:
        """Returns whether the push was dropped as stale. The caller has followed the trained tensors' moves."""
        if self._untrained:
            self.follow_moves(self._untrained)
        if (plan := self._plan) is None or not plan.load(gradients):
            plan = self._new_plan(gradients)
        clipping = self._check_first(plan) if self._clips or self._sharded else None
        try:
            dropped = self.client.transfer(plan.entries, groups, clipping)
        except RejectedError:
            self._revert_buffers()
            raise
        plan.finish()
        if self.client.caught_up() or self.outdated:
            self.pull(tables=False)
        return dropped

    def _new_plan(self, gradients: Gradients) -> PushPlan:
        self._plan = None
        for local, gradient in zip(self.trained, gradients, strict=True):
            # `p.data = p.data.t()` changes neither address nor version. It shows only in the gradient's layout.
            if local.tensor.stride() != local.layout[1]:
                local.bind(local.tensor)
            if gradient is not None and gradient.layout is not torch.strided and not (local.by_rows or local.remote):
                self._refresh_by_rows(local)
        plan = PushPlan(self.trained, gradients, self._followed, self._buffers, self.client.live)
        if not plan.load(gradients):
            raise HogwildError("a gradient or a buffer changed during step(), from another thread; nothing was applied")
        self._plan = plan
        return plan

    def _refresh_by_rows(self, local: LocalTensor) -> None:
        local.by_rows = True
        self.classify()
        if not self._warned_of_rows:
            self._warned_of_rows = True
            warnings.warn(
                f"parameter {local.spec.name!r} has sparse gradients but no Embedding module to hook, so only the"
                " rows that this worker pushes are refreshed. Pass the module to the optimizer, or call pull()",
                stacklevel=2,
            )

    def _check_first(self, plan: PushPlan) -> Clipping | None:
        """Clamping would hide a fault from the server, and shards must all take a push or none."""
        try:
            clipping = plan.measure(self._clamp, self._clip_norm)
            if self._sharded:
                plan.check_rows_and_buffers()
        except RejectedError:
            self.note_refusal()
            raise
        return clipping if self._clips else None

    def note_refusal(self) -> None:
        """After this worker has refused a push of its own."""
        self.client.report(rejected=True)
        self._revert_buffers()

    def _revert_buffers(self) -> None:
        """The batch that made a NaN gradient has usually spoilt running statistics too."""
        self.fetch(self._buffers)

    def read_rows(self, local: LocalTensor, ids: Tensor) -> Tensor:
        """The current values of some rows, whose ids are on the CPU, in range and increasing."""
        values = torch.empty((len(ids), *local.spec.shape[1:]), dtype=local.stored, device="cpu")
        self._read_rows(local, ids, values)
        return values

    def refresh_rows(self, local: LocalTensor, table: Tensor, ids: Tensor) -> None:
        """As `read_rows`, but each goes to its own place in the worker's table."""
        if not local.staged and table.data_ptr() == local.pointer:
            self._read_rows(local, ids, None)
        else:
            put_rows(table.data, ids, self.read_rows(local, ids))

    def _read_rows(self, local: LocalTensor, ids: Tensor, into: Tensor | None) -> None:
        with self.lock:
            self.check_usable()
            self.client.transfer(as_array([local.rows_entry(READ, ids, 0, into)]))
            if not self._followed:
                self.client.caught_up()

    def pull(self, tables: bool = True) -> None:
        """Takes everything. Without `tables`, it leaves those to be refreshed row by row."""
        self.outdated = False
        while True:
            # Through the transport first, which is quick, and recovers from a restore.
            self.classify()
            self.follow_moves(local for local in self._followed if local.group == READ)
            self.client.transfer(as_array(local.whole_entry(READ) for local in self._followed))
            for local in self._followed:
                local.unstage()
            if not self.client.caught_up():
                break
            self.client.refresh()
        done = set(self._followed)
        self.fetch([local for local in self.own() if local not in done and (tables or not local.by_rows)])

    def fetch(self, tensors: list[LocalTensor]) -> None:
        if tensors:
            self.follow_moves(local for local in tensors if local.group == READ)
            arrays = {(local.index, WEIGHTS): local.values() for local in tensors}
            self.client.fetch(arrays)
            for local in tensors:
                local.assign(arrays[local.index, WEIGHTS])

    def weights(self) -> dict[tuple[int, str], np.ndarray]:
        return {(local.index, WEIGHTS): local.values() for local in self.tensors if not local.remote}
