"""The `direct` transport: the worker maps the model and runs the engine itself. Messages are for control only."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from hogwild.engine import batches
from hogwild.engine import layout as at
from hogwild.engine.calls import bags, bases, fingerprints, loader, reading
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import STREAM_REPLY_BYTES
from hogwild.engine.lookups import read, room_for_slots
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot, pull
from hogwild.protocol.batches import Commit
from hogwild.protocol.entries import NO_CLIPPING, PayloadLayout
from hogwild.protocol.errors import DetachedError, ExpiredError
from hogwild.protocol.lookups import PEEK, SEE, SUM, Lookup
from hogwild.protocol.messages import Done, Prepare, Pull, Report
from hogwild.protocol.rules import Options
from hogwild.worker.client.shard import ShardClient, Transfer, Transport
from hogwild.worker.threads import split_reading, split_updating
from hogwild.worker.transports.lookup_payload import LookupPayload
from hogwild.worker.transports.new_ids import NewIdsClient

_CHECK_IN_SECONDS = 1.0
_READABLE_SECONDS = 0.002  # so that the lookups of one forward pass share their checks


class Direct(Transport):
    name, maps_the_model = "direct", True
    units: tuple[Unit, ...] = reading.UNIT, bases.UNIT, fingerprints.UNIT  # what a first step needs, beside the rule

    def __init__(self) -> None:
        self._slot: WorkerSlot | None = None
        self._hand: batches.Hand | None = None
        self._new_ids: NewIdsClient | None = None
        self._revision = self._remaps = -1
        self._check_in_at = self._readable_until = 0.0
        # These are reused, since making them is a measurable part of a small model's step.
        self._done = Done()
        self._push: PushArgs | None = None
        self._entries: np.ndarray | None = None  # those that `_push` was made for, along with this key
        self._push_key: tuple[object, ...] = ()

    def attach(self, shard: ShardClient, size: int) -> None:
        loader.load_together(self._map(shard).model.unit, *self.units, *[bags.UNIT] * shard.looks_up)

    def detach(self) -> None:
        self._slot = self._push = self._hand = self._new_ids = None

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
        if words[at.CLOSED]:  # it waits for the next server with nothing mapped, since that one needs the memory
            raise DetachedError("the server has left this memory")
        if (now := time.monotonic()) > self._check_in_at or slot.record[at.ID] != shard.worker:
            self._check_in(shard, slot)
            self._check_in_at = now + _CHECK_IN_SECONDS
        if words[at.REVISION] != self._revision or words[at.REMAPS] != self._remaps:
            self._reload(slot.model)
        return slot

    def _reload(self, model: SharedModel) -> None:
        seen, self._readable_until = (model.words[at.REVISION], model.words[at.REMAPS]), 0.0
        try:
            (model.remap if seen[0] == self._revision else model.reload)()
        except FileNotFoundError:
            raise DetachedError("the server has left this memory") from None
        self._revision, self._remaps = seen

    def transfer(self, shard: ShardClient, transfer: Transfer) -> Done:
        """A push's lookups must all be gradients, and a pull has either entries or lookups."""
        entries, groups, lookups, commit = transfer.entries, transfer.groups, transfer.lookups, transfer.commit
        if groups is None and lookups:
            missed = [each for each in lookups if not self._look_up(shard, each)]
            return _ask(shard, missed) if missed else self._done
        slot, self._readable_until = self._ready(shard), 0.0
        model, words = slot.model, slot.model.words
        if model.spec.shards and (reached := shard.reached()):
            model.reached[:] = reached
        if groups is None:
            version, dropped = pull(model, entries, split_reading(entries), source=0, target=0), False
        else:
            push, key = self._push, (groups, transfer.clipping is None, shard.shard_spec, torch.get_num_threads())
            if push is None or lookups or entries is not self._entries or key != self._push_key:
                push = self._push = self._prepare(shard, slot, transfer, groups)
                self._entries, self._push_key = None if lookups else entries, key
            push, clipping = self._load(slot, transfer, push), transfer.clipping or NO_CLIPPING
            if commit:
                batches.before_push(self._hand_for(commit), slot, commit, shard.seq)
            try:
                version, dropped = slot.push(push, clipping, seq=shard.seq, based_on=shard.gradients_from)
            except ExpiredError:
                raise DetachedError("the server has left this memory") from None
        if words[at.FREED]:  # what it has read may be zeros. The next server answers again, and applies nothing twice
            raise DetachedError("the server has left this memory")
        done = self._done
        done.version, done.revision, done.stopped = version, self._revision, words[at.STOPPED] != 0
        done.dropped, done.look_ahead, done.writes = dropped, model.looks_ahead, words[at.WRITES]
        done.batches = batches.after_push(self._hand_for(commit), commit) if commit else None
        done.unlike = words[at.UNLIKE] != 0
        return done

    def _hand_for(self, commit: Commit) -> batches.Hand | None:
        """The server makes a new file for a worker that it had taken for gone."""
        if (slot := self._slot) and not (self._hand and self._hand.generation == commit.generation):
            try:
                self._hand = batches.Hand(slot, batches.Counter(slot.model.folder))
            except FileNotFoundError:
                self._hand = None
        return self._hand

    def take_batches(self, commit: Commit) -> tuple[int, ...]:
        slot, hand = self._slot, self._hand_for(commit)
        if not (slot and hand) or slot.model.words[at.CLOSED] or slot.model.words[at.STOPPED]:
            return ()
        return hand.take(commit.generation, commit.known, commit.wanted)

    def _prepare(
        self, shard: ShardClient, slot: WorkerSlot, transfer: Transfer, groups: tuple[Options, ...]
    ) -> PushArgs:
        """Has the server make any state or rows that a push lacks, and returns the push's arguments."""
        layout, lookups = shard.layout(transfer.entries), transfer.lookups
        if groups is not layout.prepared.groups and not layout.prepared.covers(slot.model.spec.rule_record, groups):
            shard.call(Prepare(model=shard.name, table=layout.table, groups=groups))
            self._reload(slot.model)
        layout.prepared.groups = groups
        if lookups and slot.model.words[at.INITIALIZING]:
            _ask(shard, [_only_ids(each) for each in lookups])
        elements = layout.gradient_elements
        for each in lookups:
            elements += len(each.ids) * each.values.shape[1]
        split = split_updating(elements)
        if split.lanes > at.MAX_LANES and (slot.journal or lookups):  # only so many have a journal and pins
            split = split._replace(lanes=at.MAX_LANES)
        entries, source = self._entries_and_source(slot, layout, transfer)
        return PushArgs(
            entries=entries, groups=slot.scalars(groups), source=source, target=0, look_ahead=0,
            is_checked=bool(transfer.clipping or slot.push_copy), by_worker=True,
            streams_reply=layout.reply_size >= STREAM_REPLY_BYTES, split=split,
        )  # fmt: skip

    def _entries_and_source(
        self, slot: WorkerSlot, layout: PayloadLayout, transfer: Transfer
    ) -> tuple[np.ndarray, int]:
        return transfer.entries, 0

    def _load(self, slot: WorkerSlot, transfer: Transfer, push: PushArgs) -> PushArgs:
        """Puts this step's gradients where the push reads them."""
        return slot.scatter(push, transfer.lookups, push.split) if transfer.lookups else push

    def _look_up(self, shard: ShardClient, lookup: Lookup) -> Done | None:
        """None if only the server can answer it."""
        model, done = (slot := self._ready(shard)).model, self._done
        done.version, done.revision, done.stopped = model.version, self._revision, model.words[at.STOPPED] != 0
        done.writes = model.words[at.WRITES]
        if model.words[at.INITIALIZING]:
            return None
        self._readable_until = time.monotonic() + _READABLE_SECONDS
        return done if self._read(shard, slot, lookup) else None

    def look_up_here(self, shard: ShardClient, lookup: Lookup) -> bool:
        slot = self._slot
        if slot and time.monotonic() <= self._readable_until and slot.model.words[at.REMAPS] == self._remaps:
            return self._read(shard, slot, lookup)
        del slot  # or its memory would stay mapped while this waits for a server
        done = shard.with_retries(lambda each: self._look_up(shard, each) if shard.transport is self else None, lookup)
        return done is not None

    def _read(self, shard: ShardClient, slot: WorkerSlot, lookup: Lookup) -> bool:
        model = slot.model
        split = split_updating(4 * len(lookup.ids) * lookup.values.shape[1])  # nearly all of its time is cache misses
        if lookup.kind != SEE:
            return read(model.addresses, lookup, bags.READS_ZEROS, split) and not model.words[at.FREED]
        slot.last_reads[lookup.tensor] = lookup.ids, (slots := room_for_slots(lookup))
        if not (is_read := read(model.addresses, lookup, bags.GIVES_UP, split, slots)):
            self._new_ids = self._new_ids or NewIdsClient(slot)
            if self._new_ids.ask(lookup, slots, shard.seq):
                is_read = read(model.addresses, lookup, bags.GIVES_UP, split, slots)
            elif self._new_ids.is_unanswered:
                self._new_ids = None
        return is_read and not model.words[at.FREED]

    def _check_in(self, shard: ShardClient, slot: WorkerSlot) -> None:
        """Renews the lease. This waits for a server that is down, and raises if the server has left this memory."""
        shard.call(Report(model=shard.name))


def _ask(shard: ShardClient, lookups: Sequence[Lookup]) -> Done:
    return LookupPayload(lookups, None).call(shard, Pull(model=shard.name, table=b""), tuple, [])


def _only_ids(gradient: Lookup) -> Lookup:
    """Returns a small lookup that makes the server initialize a gradient's rows."""
    one_bag = np.empty((1, gradient.values.shape[1]), np.float32)
    return Lookup(gradient.tensor, PEEK, gradient.ids, SUM, np.zeros(1, np.int64), values=one_bag)
