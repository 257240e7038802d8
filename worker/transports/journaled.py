"""The `journaled` transport: as `direct`, but from a copy in shared memory and under the journal.

The copy lets the server finish the push of a worker that dies. The worker waits whenever its server is down.
"""

import time
from pathlib import Path

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import push_copy
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import STREAM_OWN_BYTES
from hogwild.engine.memory import Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.presence import Presence
from hogwild.engine.repair import copied_entries, push_copy_size
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.entries import NO_CLIPPING, PayloadLayout
from hogwild.protocol.errors import DetachedError, MismatchError
from hogwild.protocol.messages import Fetch
from hogwild.worker.client.shard import NoSharedMemoryError, ShardClient, Transfer
from hogwild.worker.threads import split_updating
from hogwild.worker.transports.direct import Direct

_WAIT_SECONDS, _MOST_FAILURES = 0.001, 300


class Journaled(Direct):
    name = "journaled"
    units = *Direct.units, push_copy.UNIT

    def __init__(self) -> None:
        super().__init__()
        self._presence: Presence | None = None
        self._copies: np.ndarray | None = None  # the entries inside the push copy
        self._last_seen = 0, -1  # the server's ticks, and the revision
        self._failures = 0
        self._room = 0  # the size to ask for, for the push copy
        self._fitted: tuple[PayloadLayout | None, int] = None, 0  # the layout and the group count that are known to fit

    def attach(self, shard: ShardClient, size: int) -> None:
        super().attach(shard, size)  # with no push copy yet, to find out cheaply whether the memory is in reach
        self._room = push_copy_size(size, len(shard.spec.tensors), 1)
        self._map(shard)

    def detach(self) -> None:
        if self._presence:
            self._presence.close()
        super().detach()
        self._presence = self._copies = None

    def _map(self, shard: ShardClient) -> WorkerSlot:
        self.detach()
        try:
            reply, folder = shard.attach_to_arena("journaled", self._room)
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
            self._count_failure(f"{error.filename} is gone")
            raise DetachedError("the server stopped") from None
        self._slot_args = slot.args(len(slot.model.addresses))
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
            self._count_failure("another process holds this worker's lock")
            raise DetachedError("the server is looking at this worker's slot")
        self._locks = self._presence.descriptor

    def _count_failure(self, reason: str) -> None:
        """These failures are brief while a server stops or starts. One that lasts must not be retried for ever."""
        self._failures += 1
        if self._failures > _MOST_FAILURES:
            raise NoSharedMemoryError(f"transport='journaled' cannot go on, since {reason}; restart the server")
        time.sleep(10 * _WAIT_SECONDS)

    def _ready(self, shard: ShardClient) -> WorkerSlot:
        slot, waited = self._slot or self._map(shard), False
        model = slot.model
        while not push_copy.may_push(self._slot_args, self._locks):
            if model.words[at.CLOSED] or not (self._presence and self._presence.is_claimed(at.SERVING)):
                self._count_failure("the server's lock file has been replaced")
                raise DetachedError("the server has stopped")  # and the next may need the memory that is mapped here
            time.sleep(_WAIT_SECONDS * waited)
            shard.call(Fetch(model=shard.name, arrays=()))  # the server finishes dead workers' pushes before it answers
            waited = True
        self._failures = 0
        if model.words[at.EPOCH] != shard.epoch or model.words[at.POLICY] != self._policy:
            raise DetachedError("the model has changed")
        return Direct._ready(self, shard)  # noqa: SLF001 (quicker than `super()`)

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Skips the request while shared memory shows that the server is running and knows this worker.

        With hundreds of workers to a core, the server's answer could take seconds.
        """
        words, record, (ticks, revision) = slot.model.words, slot.record, self._last_seen
        seen = words[at.TICKS], words[at.REVISION]  # a restart raises the latter
        is_known = record[at.PRESENT] == at.IN_SESSION and record[at.ID] == shard.worker and not words[at.CLOSED]
        if not (is_known and seen[0] != ticks and seen[1] == revision):
            super()._check_in(shard, slot)
        self._last_seen = seen

    def _entries_and_source(
        self, slot: WorkerSlot, layout: PayloadLayout, transfer: Transfer
    ) -> tuple[np.ndarray, int]:
        assert slot.push_copy and slot.journal
        groups, room = len(transfer.groups or ()), len(slot.push_copy.bytes)
        if (layout, groups) != self._fitted or self._copies is None:
            if (needed := push_copy_size(layout.request_size, len(layout.entries), groups)) > room:
                self._room = needed + (layout.request_size // 4 if layout.has_rows else 0)  # sparse pushes vary in size
            if needed > room or len(slot.journal.bytes) < at.CLAIMS_AT + 8 * len(slot.model.addresses):
                raise DetachedError("the push needs more room")
            self._copies = copied_entries(slot.push_copy, len(layout.entries))
            self._fitted, self._rows_from = (layout, groups), needed
        self._streams, self._copy_split = (
            layout.reply_size >= STREAM_OWN_BYTES,
            split_updating(layout.gradient_elements),
        )
        return self._copies, slot.push_copy.address

    def _load(self, slot: WorkerSlot, transfer: Transfer, push: PushArgs) -> PushArgs:
        clipping = transfer.clipping or NO_CLIPPING
        if (fault := push_copy.copy_push(transfer.entries, push, clipping, self._streams, self._copy_split)) >= 0:
            raise slot.refuse(transfer.entries, fault)
        if transfer.lookups:
            assert slot.push_copy
            start, room = push.source + self._rows_from, len(slot.push_copy.bytes) - self._rows_from
            if (size := slot.scatter_into(push, transfer.lookups, push.split, start=start, room=room)) > room:
                self._room = self._rows_from + size + size // 4 + 64
                raise DetachedError("the push needs more room")
        return push
