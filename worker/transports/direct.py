"""The `direct` transport: the worker maps the model and runs the engine itself. Messages are for control only."""

import time
from collections.abc import Sequence

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import bags, bases, fingerprints, loader, reading
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.splits import STREAM_REPLY_BYTES, Split
from hogwild.engine.lookups import read
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot, pull
from hogwild.protocol.entries import Clipping, PayloadLayout
from hogwild.protocol.errors import DetachedError, ExpiredError
from hogwild.protocol.lookups import PEEK, SEE, SUM, Lookup
from hogwild.protocol.messages import Attach, Done, Prepare, Pull, Report
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient
from hogwild.worker.threads import split_reading, split_updating
from hogwild.worker.transports.attach import attach_to_arena
from hogwild.worker.transports.lookup_payload import LookupPayload, call_with

_CHECK_IN_SECONDS = 1.0
_READABLE_SECONDS = 0.002  # so that the lookups of one forward pass share their checks


class Direct:
    name, maps_the_model = "direct", True
    units: tuple[Unit, ...] = reading.UNIT, bases.UNIT, fingerprints.UNIT  # that its first step needs, with the rule

    def __init__(self) -> None:
        self._slot: WorkerSlot | None = None
        self._revision = self._remaps = -1
        self._check_in_at = self._readable_until = 0.0
        self._done = Done()  # reused, since making one shows in a small model's step

    def attach(self, shard: ShardClient, size: int) -> None:
        loader.load_together(self._map(shard).model.unit, *self.units, *[bags.UNIT] * shard.looks_up)

    def detach(self) -> None:
        self._slot = None

    def _map(self, shard: ShardClient) -> WorkerSlot:
        reply, path = attach_to_arena(shard, Attach(model=shard.name, transport="direct", lookups=shard.looks_up))
        try:
            self._slot, self._revision = WorkerSlot(SharedModel.open(path), reply.slot), -1
        except FileNotFoundError:
            raise DetachedError("the server stopped") from None
        return self._slot

    def _ready(self, shard: ShardClient) -> WorkerSlot:
        """Mapped as the model is now."""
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

    def transfer(
        self, shard: ShardClient, entries: np.ndarray, groups: tuple[Options, ...] | None, clipping: Clipping | None,
        lookups: Sequence[Lookup],
    ) -> Done:  # fmt: skip
        """A push's lookups must all be gradients, and a pull has either entries or lookups."""
        if groups is None and lookups:
            missed = [each for each in lookups if not self.look_up(shard, each)]
            return _ask(shard, missed) if missed else self._done
        slot, self._readable_until = self._ready(shard), 0.0
        model, words = slot.model, slot.model.words
        if groups is None:
            version, dropped = pull(model, entries, 0, 0, split_reading(entries)), False
        else:
            if groups is not (layout := shard.layout(entries)).prepared.groups:
                if not layout.prepared.covers(model.spec.rule_record, groups):
                    shard.call(Prepare(model=shard.name, table=layout.table, groups=groups))
                    self._reload(model)
                layout.prepared.groups = groups
            if lookups and words[at.DRAWING]:
                _ask(shard, [_only_ids(each) for each in lookups])
            try:
                version, dropped = self._push(shard, slot, entries, layout, groups, clipping, lookups)
            except ExpiredError:
                raise DetachedError("the server has left this memory") from None
        done = self._done
        done.version, done.revision, done.stopped = version, self._revision, words[at.STOPPED] != 0
        done.dropped, done.look_ahead = dropped, model.looks_ahead
        return done

    def look_up(self, shard: ShardClient, lookup: Lookup) -> Done | None:
        """None if only the server can answer it."""
        model, done = self._ready(shard).model, self._done
        done.version, done.revision, done.stopped = model.version, self._revision, model.words[at.STOPPED] != 0
        if model.words[at.DRAWING]:
            return None
        self._readable_until = time.monotonic() + _READABLE_SECONDS
        return done if _read(model, lookup) else None

    def look_up_again(self, lookup: Lookup) -> bool | None:
        """Without the checks, if they have just been made. None if they are due."""
        slot = self._slot
        if slot is None or time.monotonic() > self._readable_until or slot.model.words[at.REMAPS] != self._remaps:
            return None
        return _read(slot.model, lookup)

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Renews the lease. If the server is dead this waits for it, and if it has left this memory it says so."""
        shard.call(Report(model=shard.name))

    def _push(
        self, shard: ShardClient, slot: WorkerSlot, entries: np.ndarray, layout: PayloadLayout,
        groups: tuple[Options, ...], clipping: Clipping | None, gradients: Sequence[Lookup],
    ) -> tuple[int, bool]:  # fmt: skip
        split, streamed = split_updating(layout.gradient_elements), layout.reply_size >= STREAM_REPLY_BYTES
        if gradients:
            entries = slot.scatter(entries, 0, gradients, split := split_with(layout, gradients))
        return slot.push(
            shard.seq, shard.based_on, entries, slot.scalars(groups), 0, 0, split, streamed, clipping, True, 0
        )


def split_with(layout: PayloadLayout, gradients: Sequence[Lookup]) -> Split:
    """Into no more lanes than have a journal and a pin."""
    elements = layout.gradient_elements
    for each in gradients:
        elements += len(each.ids) * each.values.shape[1]
    split = split_updating(elements)
    return split if split[0] <= at.MAX_LANES else (at.MAX_LANES, *split[1:])


def _read(model: SharedModel, lookup: Lookup) -> bool:
    split = split_updating(4 * len(lookup.ids) * lookup.values.shape[1])  # nearly all of its time is cache misses
    return read(model.addresses, lookup, bags.GIVES_UP if lookup.kind == SEE else bags.READS_ZEROS, split)


def _ask(shard: ShardClient, lookups: Sequence[Lookup]) -> Done:
    return call_with(shard, Pull(model=shard.name, table=b""), tuple, [], LookupPayload(lookups, None))


def _only_ids(gradient: Lookup) -> Lookup:
    """A small request that has the server draw a gradient's rows."""
    one_bag = np.empty((1, gradient.values.shape[1]), np.float32)
    return Lookup(gradient.tensor, PEEK, gradient.ids, SUM, np.zeros(1, np.int64), values=one_bag)
