"""The `direct` transport: the worker maps the model and runs the engine itself. Messages are for control only."""

import time
from collections.abc import Sequence

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import bags, bases, fingerprints, loader, reading
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import STREAM_REPLY_BYTES
from hogwild.engine.lookups import read
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot, pull
from hogwild.protocol.entries import NO_CLIPPING, PayloadLayout
from hogwild.protocol.errors import DetachedError, ExpiredError
from hogwild.protocol.lookups import PEEK, SEE, SUM, Lookup
from hogwild.protocol.messages import Done, Prepare, Pull, Report
from hogwild.worker.client.shard import ShardClient, Transfer, Transport
from hogwild.worker.threads import split_reading, split_updating
from hogwild.worker.transports.lookup_payload import LookupPayload

_CHECK_IN_SECONDS = 1.0
_READABLE_SECONDS = 0.002  # so that the lookups of one forward pass share their checks


class Direct(Transport):
    name, maps_the_model = "direct", True
    units: tuple[Unit, ...] = reading.UNIT, bases.UNIT, fingerprints.UNIT  # what a first step needs, beside the rule

    def __init__(self) -> None:
        self._slot: WorkerSlot | None = None
        self._revision = self._remaps = -1
        self._check_in_at = self._readable_until = 0.0
        # These are reused, since making them is a measurable part of a small model's step.
        self._done = Done()
        self._push: PushArgs | None = None
        self._push_key: tuple[object, ...] = ()

    def attach(self, shard: ShardClient, size: int) -> None:
        loader.load_together(self._map(shard).model.unit, *self.units, *[bags.UNIT] * shard.looks_up)

    def detach(self) -> None:
        self._slot, self._push, self._push_key = None, None, ()

    def _map(self, shard: ShardClient) -> WorkerSlot:
        reply, path = shard.attach_to_arena("direct")
        try:
            self._slot, self._revision = WorkerSlot(SharedModel.open(path), reply.slot), -1
        except FileNotFoundError:
            raise DetachedError("the server stopped") from None
        return self._slot

    def _ready(self, shard: ShardClient) -> WorkerSlot:
        """Returns the slot, once the model's current arrays are mapped."""
        slot = self._slot or self._map(shard)
        words = slot.model.words
        if (now := time.monotonic()) > self._check_in_at or words[at.CLOSED] or slot.record[at.ID] != shard.worker:
            self._check_in(shard, slot)
            self._check_in_at = now + _CHECK_IN_SECONDS
        if words[at.REVISION] != self._revision or words[at.REMAPS] != self._remaps:
            self._reload(slot.model)
        return slot

    def _reload(self, model: SharedModel) -> None:
        seen, self._readable_until = (model.words[at.REVISION], model.words[at.REMAPS]), 0.0
        try:
            model.reload()
        except FileNotFoundError:
            raise DetachedError("the server has left this memory") from None
        self._revision, self._remaps = seen

    def transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        """A push's lookups must all be gradients, and a pull has either entries or lookups."""
        entries, groups, lookups = transfer.entries, transfer.groups, transfer.lookups
        if groups is None and lookups:
            missed = [each for each in lookups if not self._look_up(shard, each)]
            return _ask(shard, missed) if missed else self._done
        slot, self._readable_until = self._ready(shard), 0.0
        model, words = slot.model, slot.model.words
        if groups is None:
            version, dropped = pull(model, entries, split_reading(entries), source=0, target=0), False
        else:
            if groups is not (layout := shard.layout(entries)).prepared.groups:
                if not layout.prepared.covers(model.spec.rule_record, groups):
                    shard.call(Prepare(model=shard.name, table=layout.table, groups=groups))
                    self._reload(model)
                layout.prepared.groups = groups
            if lookups and words[at.DRAWING]:
                _ask(shard, [_only_ids(each) for each in lookups])
            push = self._load(slot, layout, transfer, self._push_args(slot, layout, transfer))
            try:
                version, dropped = slot.push(push, seq=shard.seq, based_on=shard.based_on)
            except ExpiredError:
                raise DetachedError("the server has left this memory") from None
        done = self._done
        done.version, done.revision, done.stopped = version, self._revision, words[at.STOPPED] != 0
        done.dropped, done.look_ahead = dropped, model.looks_ahead
        return done

    def _push_args(self, slot: WorkerSlot, layout: PayloadLayout, transfer: Transfer) -> PushArgs:
        elements, groups, clipping = layout.gradient_elements, transfer.groups or (), transfer.clipping
        for each in transfer.lookups:
            elements += len(each.ids) * each.values.shape[1]
        split = split_updating(elements)
        if split.lanes > at.MAX_LANES and (slot.journal or transfer.lookups):  # only so many have a journal and pins
            split = split._replace(lanes=at.MAX_LANES)
        if (key := (id(transfer.entries), layout, groups, clipping, split)) != self._push_key or not self._push:
            entries, source = self._entries_and_source(slot, layout, transfer)
            self._push_key, self._push = key, PushArgs(
                entries=entries, groups=slot.scalars(groups), source=source, target=0, look_ahead=0,
                clipping=clipping or NO_CLIPPING, is_checked=bool(clipping or slot.push_copy), by_worker=True,
                streams_reply=layout.reply_size >= STREAM_REPLY_BYTES, split=split,
            )  # fmt: skip
        return self._push

    def _entries_and_source(
        self, slot: WorkerSlot, layout: PayloadLayout, transfer: Transfer
    ) -> tuple[np.ndarray, int]:
        return transfer.entries, 0

    def _load(self, slot: WorkerSlot, layout: PayloadLayout, transfer: Transfer, push: PushArgs) -> PushArgs:
        """Puts this step's gradients where the push reads them."""
        return slot.scatter(push, transfer.lookups, push.split) if transfer.lookups else push

    def _look_up(self, shard: ShardClient, lookup: Lookup) -> Done | None:
        """None if only the server can answer it."""
        model, done = self._ready(shard).model, self._done
        done.version, done.revision, done.stopped = model.version, self._revision, model.words[at.STOPPED] != 0
        if model.words[at.DRAWING]:
            return None
        self._readable_until = time.monotonic() + _READABLE_SECONDS
        return done if _read(model, lookup) else None

    def look_up_here(self, shard: ShardClient, lookup: Lookup) -> bool:
        slot = self._slot
        if slot and time.monotonic() <= self._readable_until and slot.model.words[at.REMAPS] == self._remaps:
            return _read(slot.model, lookup)
        return shard.with_retries(lambda: self._look_up(shard, lookup) if shard.transport is self else None) is not None

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Renews the lease. This waits for a server that is down, and raises if the server has left this memory."""
        shard.call(Report(model=shard.name))


def _read(model: SharedModel, lookup: Lookup) -> bool:
    split = split_updating(4 * len(lookup.ids) * lookup.values.shape[1])  # nearly all of its time is cache misses
    return read(model.addresses, lookup, bags.GIVES_UP if lookup.kind == SEE else bags.READS_ZEROS, split)


def _ask(shard: ShardClient, lookups: Sequence[Lookup]) -> Done:
    return LookupPayload(lookups, None).call(shard, Pull(model=shard.name, table=b""), tuple, [])


def _only_ids(gradient: Lookup) -> Lookup:
    """Returns a small lookup that makes the server initialize a gradient's rows."""
    one_bag = np.empty((1, gradient.values.shape[1]), np.float32)
    return Lookup(gradient.tensor, PEEK, gradient.ids, SUM, np.zeros(1, np.int64), values=one_bag)
