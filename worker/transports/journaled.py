"""The `journaled` transport: as `direct`, but from a copy in shared memory and under the journal.

So the server can finish the push of a worker that dies. And the worker waits whenever its server is dead.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import push_copy
from hogwild.engine.calls.splits import STREAM_OWN_BYTES, STREAM_REPLY_BYTES, Split
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.presence import Presence
from hogwild.engine.repair import copied_entries, push_copy_size
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.entries import NO_CLIPPING, Clipping, PayloadLayout
from hogwild.protocol.errors import DetachedError, MismatchError
from hogwild.protocol.lookups import Lookup
from hogwild.protocol.messages import Attach, Fetch
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import NoSharedMemoryError, ShardClient
from hogwild.worker.threads import split_updating
from hogwild.worker.transports.attach import attach_to_arena
from hogwild.worker.transports.direct import Direct, split_with

_WAIT_SECONDS, _MOST_STUMBLES = 0.001, 300


class Journaled(Direct):
    name = "journaled"
    units = *Direct.units, push_copy.UNIT

    def __init__(self) -> None:
        super().__init__()
        self._presence: Presence | None = None
        self._copies: np.ndarray | None = None  # the entries of the kept push
        self._last_seen = 0, -1  # the server's ticks, and the revision
        self._stumbles = 0
        self._room = 0  # that it has asked for
        self._fitted: tuple[PayloadLayout | None, int] = None, 0  # what that is known to hold: entries, and groups

    def attach(self, shard: ShardClient, size: int) -> None:
        super().attach(shard, size)  # with no room yet, to find out cheaply whether the memory is in reach
        self._room = push_copy_size(size, len(shard.spec.tensors), 1)
        self._map(shard)

    def detach(self) -> None:
        if self._presence:
            self._presence.close()
        self._slot = self._presence = self._copies = None

    def _map(self, shard: ShardClient) -> WorkerSlot:
        self.detach()
        try:
            message = Attach(model=shard.name, transport="journaled", bytes=self._room, lookups=shard.looks_up)
            reply, folder = attach_to_arena(shard, message)
        except NoSharedMemoryError:
            self._room = 0  # so that a smaller push can go on
            raise
        except MismatchError as error:  # its policy needs the server to see each push
            raise NoSharedMemoryError(str(error)) from error
        try:
            self._claim(folder.parent, shard.worker)
            slot = WorkerSlot(SharedModel.open(folder), reply.slot)
            slot.journal, slot.push_copy = Mapping(slot.journal_path), Mapping(slot.push_copy_path)
        except FileNotFoundError as error:
            self._stumble(f"{error.filename} is gone")
            raise DetachedError("the server stopped") from None
        self._journal_at = slot.journal.address
        self._policy, self._fitted = slot.model.words[at.POLICY], (None, 0)
        self._slot, self._revision = slot, -1
        self._last_seen = slot.model.words[at.TICKS], slot.model.words[at.REVISION]  # the server has just answered
        return slot

    def _claim(self, arena: Path, worker: int) -> None:
        self._presence = Presence(arena)
        try:
            claimed = self._presence.claim(worker)
        except OSError as error:
            raise NoSharedMemoryError(f"transport='journaled' needs locks on {arena}: {error.strerror}") from None
        if not claimed:
            self._stumble("another process holds this worker's lock")
            raise DetachedError("the server is looking at this worker's slot")
        self._locks = self._presence.descriptor

    def _stumble(self, reason: str) -> None:
        """Such things pass while a server stops or starts. If one lasts, trying again would never end."""
        self._stumbles += 1
        if self._stumbles > _MOST_STUMBLES:
            raise NoSharedMemoryError(f"transport='journaled' cannot go on, since {reason}; restart the server")
        time.sleep(10 * _WAIT_SECONDS)

    def _ready(self, shard: ShardClient) -> WorkerSlot:
        slot, waited = self._slot or self._map(shard), False
        model = slot.model
        while not push_copy.may_push(model.control.address, slot.index, self._locks, self._journal_at):
            time.sleep(_WAIT_SECONDS * waited)
            shard.call(Fetch(model=shard.name, arrays=()))  # the server finishes dead workers' pushes before it answers
            waited = True
            if self._presence and not self._presence.is_claimed(at.SERVING):
                self._stumble("the server's lock file has been replaced")
        self._stumbles = 0
        if model.words[at.EPOCH] != shard.epoch or model.words[at.POLICY] != self._policy:
            raise DetachedError("the model has changed")
        return Direct._ready(self, shard)  # noqa: SLF001 (quicker than `super()`)

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Not while all is plainly well. With hundreds of workers to a core, the server's answer could take seconds."""
        words, record, (ticks, revision) = slot.model.words, slot.record, self._last_seen
        seen = words[at.TICKS], words[at.REVISION]  # a restart raises the latter
        is_known = record[at.PRESENT] and record[at.ID] == shard.worker and not words[at.CLOSED]
        if not (is_known and seen[0] != ticks and seen[1] == revision):
            super()._check_in(shard, slot)
        self._last_seen = seen

    def _fit(self, slot: WorkerSlot, layout: PayloadLayout, groups: int) -> None:
        assert slot.push_copy and slot.journal
        needed = push_copy_size(layout.request_size, len(layout.entries), groups)
        if needed > len(slot.push_copy.bytes):
            self._room = needed + (layout.request_size // 4 if layout.has_rows else 0)  # sparse pushes vary in size
        if needed > len(slot.push_copy.bytes) or len(slot.journal.bytes) < at.CLAIMS_AT + 8 * len(slot.model.addresses):
            raise DetachedError("the push needs more room")
        self._copies, self._copy_at = copied_entries(slot.push_copy, len(layout.entries)), slot.push_copy.address
        self._fitted, self._rows_from = (layout, groups), needed

    def _keep_rows(self, slot: WorkerSlot, copies: np.ndarray, gradients: Sequence[Lookup], split: Split) -> None:
        assert slot.push_copy
        start, room = self._copy_at + self._rows_from, len(slot.push_copy.bytes) - self._rows_from
        if (size := slot.scatter_into(copies, self._copy_at, gradients, start, room, split)) > room:
            self._room = self._rows_from + size + size // 4 + 64
            raise DetachedError("the push needs more room")

    def _push(
        self, shard: ShardClient, slot: WorkerSlot, entries: np.ndarray, layout: PayloadLayout,
        groups: tuple[Options, ...], clipping: Clipping | None, gradients: Sequence[Lookup],
    ) -> tuple[int, bool]:  # fmt: skip
        if (layout, len(groups)) != self._fitted:
            self._fit(slot, layout, len(groups))
        assert self._copies is not None
        split, size = split_updating(layout.gradient_elements), layout.reply_size
        scalars, clipping = slot.scalars(groups), clipping or NO_CLIPPING
        fault = push_copy.copy_push(
            entries, self._copies, scalars, clipping, self._copy_at, size >= STREAM_OWN_BYTES, split
        )
        if fault >= 0:
            raise slot.refuse(entries, fault)
        if gradients:
            self._keep_rows(slot, self._copies, gradients, split := split_with(layout, gradients))
        elif split[0] > at.MAX_LANES:
            split = at.MAX_LANES, *split[1:]
        streamed = size >= STREAM_REPLY_BYTES
        return slot.push(
            shard.seq, shard.based_on, self._copies, scalars, self._copy_at, 0, split, streamed, clipping, True, 0
        )
