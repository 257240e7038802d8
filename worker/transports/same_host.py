"""The transports for a worker that can map its server's memory: `shm` and `direct`."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from hogwild.engine import layout as at
from hogwild.engine.kernels import copies, rows
from hogwild.engine.llvm.lanes import ALONE, ELEMENTS_A_POOL_THREAD, Split, split_for
from hogwild.engine.llvm.vectors import STREAM_OWN_BYTES
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot, pull
from hogwild.protocol.entries import PayloadLayout
from hogwild.protocol.errors import DetachedError, ExpiredError, LimitError
from hogwild.protocol.messages import Attach, Attached, Done, Prepare, Report
from hogwild.protocol.rules import Options
from hogwild.worker.sparse.rows import RowSorter
from hogwild.worker.transports import openmp
from hogwild.worker.transports.wire import NoSharedMemoryError, request_for

if TYPE_CHECKING:
    from hogwild.worker.client.shard import ShardClient

_CHECK_IN_SECONDS = 1.0
_ARENA_PATH = re.compile(r"(/(?:.*/)?hogwild-[0-9a-f]{16}/model-[0-9a-f]{16})(?:/buffer-[0-9]+)?")


def _attach(shard: "ShardClient", message: Attach) -> tuple[Attached, Path]:
    for _ in range(2):  # a server that stops between its answer and our look takes the folder with it
        try:
            reply: Attached = shard.call(message)
        except LimitError as error:
            raise NoSharedMemoryError(str(error)) from error
        # A server must not be able to point a worker at any other file.
        found = _ARENA_PATH.fullmatch(reply.path)
        with contextlib.suppress(OSError):
            if found and os.stat(found[1]).st_uid == os.geteuid():
                return reply, Path(reply.path)
    raise NoSharedMemoryError(
        f"transport={message.transport!r} needs the shared memory of the server at {shard.connection.endpoint}, which"
        " is on another machine, in another container or another user's; use transport='wire' or 'auto'"
    )


def _split(elements: int) -> Split:
    if elements < 2 * ELEMENTS_A_POOL_THREAD:
        return ALONE
    return split_for(elements, torch.get_num_threads(), openmp.pool())


def _copying_split(layout: PayloadLayout) -> Split:
    """Copying is several times quicker than updating, unless it is of rows, at a cache miss each."""
    return _split(layout.reply_size // (4 if layout.has_rows else 16))


class _KernelSorter(RowSorter):
    def distinct(self, ids: np.ndarray) -> np.ndarray:
        return rows.distinct(ids)

    def sum_repeats(self, ids: np.ndarray, values: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        values = values.contiguous()
        sums, row_bytes = torch.empty_like(values), values.nbytes // len(ids)
        found = rows.sum_repeats(
            ids, values.data_ptr(), sums.data_ptr(), row_bytes, values.itemsize, _split(values.numel())
        )
        return found, sums[: len(found)]


class Shm:
    """Messages carry only headers. Tensors go through a buffer: gradients in one half, replies in the other."""

    name, sorter = "shm", _KernelSorter()

    def __init__(self) -> None:
        self._buffer: Mapping | None = None
        self._buffer_id = self._half = 0

    def detach(self) -> None:
        self._buffer = None

    def reserve(self, shard: "ShardClient", size: int) -> Mapping:
        if self._buffer is None or size > self._half:
            self._buffer = None
            spare = size // 4 if size > self._half > 64 else 0  # sparse pushes vary in size
            reply, path = _attach(shard, Attach(model=shard.name, transport="shm", bytes=size + spare))
            try:
                self._buffer = Mapping(path)
            except FileNotFoundError:
                raise DetachedError("the server restarted") from None
            self._buffer_id, self._half = reply.buffer, len(self._buffer.bytes) // 2
        return self._buffer

    def exchange(self, shard: "ShardClient", entries: np.ndarray, groups: tuple[Options, ...] | None) -> Done:
        layout = shard.layout(entries)
        buffer = self.reserve(shard, layout.largest_size).address
        split = _copying_split(layout)
        copies.ferry(entries, layout.offsets, layout.sizes, buffer, True, split)
        done: Done = shard.call(request_for(shard, layout.table, groups, buffer=self._buffer_id))
        copies.ferry(entries, layout.offsets, layout.sizes, buffer + self._half, False, split)
        return done


class Direct:
    """The worker maps the model and runs the engine itself. Messages are for control only."""

    name, sorter = "direct", _KernelSorter()

    def __init__(self) -> None:
        self._slot: WorkerSlot | None = None
        self._revision = -1
        self._check_in_at = 0.0

    def detach(self) -> None:
        self._slot = None

    def reserve(self, shard: "ShardClient", size: int = 0) -> WorkerSlot:
        if self._slot is None:
            reply, path = _attach(shard, Attach(model=shard.name, transport="direct"))
            try:
                self._slot, self._revision = WorkerSlot(SharedModel.open(path), reply.slot), -1
            except FileNotFoundError:
                raise DetachedError("the server stopped") from None
        return self._slot

    def exchange(self, shard: "ShardClient", entries: np.ndarray, groups: tuple[Options, ...] | None) -> Done:
        slot = self._slot or self.reserve(shard)
        model, words = slot.model, slot.model.words
        if (now := time.monotonic()) > self._check_in_at or words[at.CLOSED] or slot.record[at.ID] != shard.worker:
            # Renews the lease. If the server is dead or has left this memory, this is where we wait or learn so.
            shard.call(Report(model=shard.name))
            self._check_in_at = now + _CHECK_IN_SECONDS
        layout = shard.layout(entries)
        if groups is not None and groups is not layout.prepared.groups:
            if not layout.prepared.covers(model.spec.rule_record, groups):
                shard.call(Prepare(model=shard.name, table=layout.table, groups=groups))
            layout.prepared.groups = groups
        try:
            if (revision := words[at.REVISION]) != self._revision:
                model.reload()
                self._revision = revision
            if groups is None:
                version, dropped = pull(model, entries, 0, 0, _copying_split(layout)), False
            else:
                split, streamed = _split(layout.gradient_elements), layout.reply_size >= STREAM_OWN_BYTES
                version, dropped = slot.push(shard.seq, shard.based_on, entries, groups, 0, 0, split, streamed)
        except (ExpiredError, FileNotFoundError):
            raise DetachedError("the server has left this memory") from None
        return Done(version=version, revision=revision, stopped=words[at.STOPPED] != 0, dropped=dropped)
