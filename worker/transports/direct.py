"""The `direct` transport: the worker maps the model and runs the engine itself. Messages are for control only."""

import time

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import fingerprints, loader, reading
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.splits import STREAM_REPLY_BYTES
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot, pull
from hogwild.protocol.entries import Clipping, PayloadLayout
from hogwild.protocol.errors import DetachedError, ExpiredError
from hogwild.protocol.messages import Attach, Done, Prepare, Report
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient
from hogwild.worker.threads import split_reading, split_updating
from hogwild.worker.transports.attach import attach_to_arena

_CHECK_IN_SECONDS = 1.0


class Direct:
    name = "direct"
    units: tuple[Unit, ...] = reading.UNIT, fingerprints.UNIT  # that its first step needs, beside the model's own

    def __init__(self) -> None:
        self._slot: WorkerSlot | None = None
        self._revision = -1
        self._check_in_at = 0.0
        self._done = Done()  # reused, since making one shows in a small model's step

    def attach(self, shard: ShardClient, size: int) -> None:
        loader.load_together(self._map(shard).model.unit, *self.units)

    def detach(self) -> None:
        self._slot = None

    def _map(self, shard: ShardClient) -> WorkerSlot:
        reply, path = attach_to_arena(shard, Attach(model=shard.name, transport="direct"))
        try:
            self._slot, self._revision = WorkerSlot(SharedModel.open(path), reply.slot), -1
        except FileNotFoundError:
            raise DetachedError("the server stopped") from None
        return self._slot

    def transfer(
        self, shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None
    ) -> Done:
        slot = self._slot or self._map(shard)
        model, words = slot.model, slot.model.words
        if (now := time.monotonic()) > self._check_in_at or words[at.CLOSED] or slot.record[at.ID] != shard.worker:
            self._check_in(shard, slot)
            self._check_in_at = now + _CHECK_IN_SECONDS
        if groups is not None and groups is not (layout := shard.layout(entries)).prepared.groups:
            if not layout.prepared.covers(model.spec.rule_record, groups):
                shard.call(Prepare(model=shard.name, table=layout.table, groups=groups))
            layout.prepared.groups = groups
        try:
            if (revision := words[at.REVISION]) != self._revision:
                model.reload()
                self._revision = revision
            if groups is None:
                version, dropped = pull(model, entries, 0, 0, split_reading(entries)), False
            else:
                version, dropped = self._push(shard, slot, entries, layout, groups, clipping)
        except (ExpiredError, FileNotFoundError):
            raise DetachedError("the server has left this memory") from None
        done = self._done
        done.version, done.revision, done.stopped, done.dropped = version, revision, words[at.STOPPED] != 0, dropped
        return done

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Renews the lease. If the server is dead this waits for it, and if it has left this memory it says so."""
        shard.call(Report(model=shard.name))

    def _push(
        self, shard: ShardClient, slot: WorkerSlot, entries: np.ndarray, layout: PayloadLayout,
        groups: tuple[Options, ...], clipping: Clipping | None,
    ) -> tuple[int, bool]:  # fmt: skip
        split, streamed = split_updating(layout.gradient_elements), layout.reply_size >= STREAM_REPLY_BYTES
        return slot.push(
            shard.seq, shard.based_on, entries, slot.scalars(groups), 0, 0, split, streamed, clipping, True
        )
