"""One loop of a script over shared data, which is one epoch of the job."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from hogwild.protocol.batches import Epoch
from hogwild.protocol.errors import HogwildError, MismatchError
from hogwild.protocol.messages import Shared
from hogwild.worker.share import randomness
from hogwild.worker.share.checks import BatchChecks
from hogwild.worker.share.data import Indexed, Loaded, Order, Source
from hogwild.worker.share.feed import Feed
from hogwild.worker.share.schedulers import Cadence, Schedulers, Start


class _Start(msgspec.Struct):
    """What the first worker in an epoch leaves for the others. Checkpoints store this."""

    states: list[bytes]
    schedulers: Start
    numbers: tuple[int, int, int] | None = None  # of a range


_SPARE_PADDING = 64  # batches. Steps at every n-th batch of the job come at uneven intervals in a worker

Ordered = tuple[Epoch, Order]


class Loop:
    _schedulers: Schedulers
    _checks: BatchChecks

    def __init__(self, feed: Feed, source: Source) -> None:
        self._feed, self._held, self.source = weakref.proxy(feed), feed.held, source
        last, feed.last_loop = feed.last_loop, self
        if last and (running := last.running()):
            running.close()
        if last:
            last.check_has_trained()
        # The epoch before, whose batches it can load too, if their worker has died with them.
        self._earlier: Ordered | None = last.ordered if last and last.source.data is source.data else None
        self._has_ended_last = bool(last and last.has_ended and last.last_reply.cut_at is None)
        self._length, self._held.has_gone_back = len(source.data), False
        self.ordered: Ordered | None = None
        self._order: Order | None = None
        self._start = b""
        self._told_cadence = self.has_ended = self.was_done = False
        self.position = 0  # in the epoch, of the batch that the script has
        self._count = 0  # of this worker's batches
        self._may_pad, self._padding = False, 0  # the second is the most batches that are due as padding
        self._steps_before, self._has_trained, self._has_missed_batches = feed.steps, False, False
        self.last_reply, self._was_passed = Shared(), True  # the second, by the job, as this worker came to it

    def check_has_trained(self) -> None:
        has_trained = self._has_trained or self._feed.steps != self._steps_before
        if self._has_missed_batches and isinstance(self.source, Loaded) and not has_trained:
            raise HogwildError(
                "the last loop over shared data made no gradient, and this worker saw only its own part of the batches."
                " To read them all, as for statistics or an evaluation, make that loop under torch.no_grad()."
                " If another optimizer trains on them, use that one's share()"
            )

    @property
    def reached_epoch(self) -> int | None:
        """A later one that the job has begun. For rank 0 that does not count if the job had waited for it."""
        counts = self._was_passed or not self._feed.saves.waiting.may_be_awaited
        return self.last_reply.reached_epoch if counts else None

    @property
    def was_overtaken(self) -> bool:
        """Whether the job had gone on by more than the moment that it takes to end a loop."""
        return self._was_passed or (self.last_reply.reached_epoch or 0) > self._held.place["number"] + 1

    @property
    def has_had_every_batch(self) -> bool:
        return self._count >= self._length

    def samples_at(self, position: int) -> int:
        assert self._order
        return self.source.samples(self._order.key(position))

    def start(self) -> Generator[Any, None, None]:
        self.running = weakref.ref(batches := self._run())
        return batches

    def _run(self) -> Generator[Any, None, None]:
        with self._feed.in_loop():
            if self._earlier and self._earlier[0].number != self._feed.loops - 1:
                self._earlier = None
            self._schedulers = self._feed.schedulers()
            self._checks = BatchChecks(self._feed, self._schedulers, isinstance(self.source, Loaded))
            try:
                yield from self._batches()
            finally:
                del self._schedulers, self._checks  # or they would keep their optimizer open
        self._feed.after_loop(self.reached_epoch)

    def _batches(self) -> Iterator[Any]:
        feed, version = self._feed, self._feed.client.version
        while not self.has_ended:
            yield from self._own_batches()
            if self._padding:
                yield from self._pad()
            self._refill(waits=True)
        self._held.give_back(self._held.granted)
        feed.flush()
        feed.catch_up()
        cut_at = self.last_reply.cut_at
        reached = self._length if cut_at is None else min(cut_at, self._length)
        self._has_trained |= bool(self._count) and feed.client.version != version
        if not self._count:
            epochs = max((self.last_reply.reached_epoch or 0) - feed.loops, 1)
            feed.note_missed(epochs * reached, self._length)
        if self._order and self._length and not (self._count or self._held.used):
            yield from self._repeat(self._order, reached)
        if self._order and not feed.client.stopped:
            self._order.finish()
            if (cadence := self._schedulers.cadence) and feed.steps_on_leftovers and self._count < self._length:
                reached += -reached % cadence.every
            self._schedulers.move_to(reached, is_end=True)
            self._has_missed_batches = 0 < self._count < self._length

    def _repeat(self, order: Order, reached: int) -> Iterator[Any]:
        """Sets the script's variables, for the code below its loop. Its steps change nothing.

        A sequence gives its last item. A loader goes on until the script trains, since it may be reading them all.
        """
        feed, steps, self.was_done = self._feed, self._feed.steps, self._was_passed or not self._feed.is_new_to_rank_0
        positions = range(reached or 1)[-1 if isinstance(self.source, Indexed) or feed.client.stopped else 0 :]
        with feed.repeating():
            for self.position, batch in zip(positions, self.source.load(map(order.key, positions)), strict=False):  # noqa: B020
                yield batch
                if feed.after_batch() or feed.steps != steps:
                    break

    def _own_batches(self) -> Iterator[Any]:
        """Until it has no more for now."""
        held, feed, schedulers = self._held, self._feed, self._schedulers
        losses = held.losses
        for batch in self.source.load(self._keys()):
            if held.losses != losses:  # what is being loaded may be another worker's by now
                break
            number, self._may_pad = held.loading.popleft(), True
            if self.ordered and self.ordered[0].has(number):
                self.position = number - self.ordered[0].first
                schedulers.move_to(self.position, is_last=self.position + 1 == self._length)
            if not self._count:
                feed.note_missed(self.position, self._length)
            feed.use(number)
            self._count += 1
            self._checks.before_batch()
            yield batch
            self._has_trained |= feed.after_batch()
            self._checks.after_batch(has_stepped=not held.used, has_skipped=self.position >= self._count)
            if schedulers.all:
                schedulers.note_batch(has_stepped=not held.used)
                if schedulers.cadence and not self._told_cadence:
                    self._ask()
            if held.losses != losses or feed.client.stopped:
                break
        held.granted.extendleft(reversed(held.loading))
        held.loading.clear()

    def _pad(self) -> Iterator[Any]:
        """Repeats batches, with no gradients, until the script's own count brings a step for those that it has."""
        assert self._order
        order, count, self._padding, self._may_pad = self._order, self._padding, 0, False
        # From its last batch down, so that a script which steps at every n-th batch of the job comes to one.
        positions = [(self.position - back) % self._length for back in range(count)]
        with self._feed.padding(), self._schedulers.unchanged():
            for self.position, batch in zip(positions, self.source.load(map(order.key, positions)), strict=False):  # noqa: B020
                yield batch
                if not self._held.used:
                    break

    def _keys(self) -> Iterator[Any]:
        """A DataLoader draws a seed before it first calls its sampler, so the epoch begins only here."""
        held = self._held
        if self._order is None:
            self._begin()
        losses = held.losses
        while (held.granted or self._refill(waits=not held.loading)) and held.losses == losses:
            held.loading.append(number := held.granted.popleft())
            epoch, order = next(each for each in (self.ordered, self._earlier) if each and each[0].has(number))
            yield order.key(number - epoch.first)

    def _begin(self) -> None:
        states = randomness.states_of(self.source.generators)
        self._start = msgspec.msgpack.encode(_Start(states, self._schedulers.start(), self.source.numbers))
        self._held.epoch = None
        if self.source.numbers is None:  # with only the steps shared, each worker may have data of its own
            self._feed.client.has_like_data = True
        self._held.place = {
            "number": self._feed.loops, "length": self._length, "is_inside": True,
            "reaches_back": self._earlier is not None, "has_schedulers": bool(self._schedulers.all),
            "has_ended_last": self._has_ended_last, "rank": self._feed.saves.rank(),
        }  # fmt: skip
        while not (reply := self._ask(start=self._start, waits=True)).has_ended and not reply.is_known:
            pass
        self._was_passed = reply.reached_epoch is not None
        if self._order is None:  # the epoch is long past
            self._order = self.source.order(None)

    def _ask(self, **fields: Any) -> Shared:
        schedulers = self._schedulers
        if schedulers.cadence and not self._told_cadence:
            fields["cadence"] = msgspec.msgpack.encode(schedulers.cadence)
        self._feed.share_edits_in_loop()
        self.last_reply = reply = self._feed.ask(**fields)
        if reply.cadence and not self._told_cadence:
            schedulers.cadence = msgspec.msgpack.decode(reply.cadence, type=Cadence)
        self._told_cadence = schedulers.cadence is not None
        if reply.epoch:
            self._enter(reply.epoch)
        return reply

    def _enter(self, epoch: Epoch) -> None:
        """That happens again if a server has come back without the epoch."""
        start, is_first = msgspec.msgpack.decode(epoch.start, type=_Start), self._order is None
        if isinstance(self.source, Indexed) and self._feed.client.version:
            self.source.resume(start.numbers)
        self._length = self._held.place["length"] = len(self.source.data)
        if self._length != epoch.length:
            raise MismatchError(
                f"this worker's data has {self._length:,} batches, but the job's epoch {epoch.number} has"
                f" {epoch.length:,}. Give share() the whole data in every worker, at every start, and make the same"
                " loops in each. To train for longer, add a loop. To start again, use a new folder or fresh=True"
            )
        if start.numbers and self.source.numbers and range(*start.numbers) != self.source.data:
            raise MismatchError(
                f"this worker shares {self.source.data}, but the job's epoch {epoch.number} is {range(*start.numbers)}."
                " Share the same ranges in every worker, at every start. To train for longer, add a loop over the"
                " further steps. To start again, use a new folder or fresh=True"
            )
        is_own = is_first and start.states == randomness.states_of(self.source.generators)
        self._order = self.source.order(None if is_own else start.states)
        self._held.epoch, self.ordered, self._start = epoch, (epoch, self._order), epoch.start
        self._held.place["digest"], self._held.may_take, self._told_cadence = self._order.digest, False, False
        if is_first:
            self._schedulers.begin_at(start.schedulers)
        elif not (self._held.has_gone_back and self._earlier and self._earlier[0].end == epoch.first):
            self._earlier, self._held.place["reaches_back"] = None, False

    def _refill(self, waits: bool) -> bool:
        """Returns whether there is a batch to load. If it `waits`, False means the end, or that padding is due."""
        held, feed = self._held, self._feed
        self.has_ended |= feed.client.stopped or not self.ordered
        if self.has_ended or held.granted or feed.take():
            return not self.has_ended
        while True:
            may_pad = self._may_pad and self._count < self._length and feed.has_part_of_a_step
            is_idle = waits and not (held.stepped or self._schedulers.is_watching or may_pad)
            parked = len(held.sending) + len(held.used) if is_idle else 0
            start = {} if self.last_reply.is_known else {"start": self._start}
            reply = self._ask(wants=True, waits=is_idle, parked=parked, **start)
            if held.granted or not waits:
                return bool(held.granted)
            if not is_idle:
                self._schedulers.settle_cadence()
                if may_pad and reply.per_step:
                    self._padding = 2 * reply.per_step + _SPARE_PADDING
                    return False
                self._may_pad = False
                feed.flush()
            elif reply.has_ended and not reply.epoch:
                self.has_ended = True
                return False
            if held.granted:
                return True
