"""One loop of a script over shared data, which is one epoch of the job."""

import contextlib
import inspect
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from hogwild.protocol.batches import Epoch
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Shared
from hogwild.worker.share import randomness
from hogwild.worker.share.data import Order, Source, source_of
from hogwild.worker.share.feed import Feed
from hogwild.worker.share.schedulers import Cadence, Schedulers, Start


class _Start(msgspec.Struct):
    """What the first worker in an epoch leaves for the others. Checkpoints store this."""

    states: list[bytes]
    schedulers: Start


Ordered = tuple[Epoch, Order]


class Loop:
    _schedulers: Schedulers

    def __init__(self, feed: Feed, source: Source) -> None:
        self._feed, self._held, self.source = weakref.proxy(feed), feed.held, source
        last, feed.last_loop = feed.last_loop, self
        if last and (running := last.running()):
            running.close()
        # The epoch before, whose batches it can load too, if their worker has died with them.
        self._earlier: Ordered | None = last.ordered if last and last.source.data is source.data else None
        self._length = len(source.data)
        self.ordered: Ordered | None = None
        self._order: Order | None = None
        self._start = b""
        self._told_cadence = self._has_had_a_batch = self.has_ended = self.was_done = False
        self.last_reply = Shared()

    def start(self) -> Generator[Any, None, None]:
        self.running = weakref.ref(batches := self._run())
        return batches

    def _run(self) -> Generator[Any, None, None]:
        with self._feed.in_loop():
            if self._earlier and self._earlier[0].number != self._feed.loops - 1:
                self._earlier = None
            self._schedulers = self._feed.schedulers()
            try:
                yield from self._batches()
            finally:
                del self._schedulers  # or they would keep their optimizer open
        self._feed.unfinished = self.last_reply.unfinished

    def _batches(self) -> Iterator[Any]:
        held, feed, schedulers = self._held, self._feed, self._schedulers
        while not self.has_ended:
            losses, loaded = held.losses, self.source.load(self._keys())
            for batch in loaded:
                if held.losses != losses:  # what is being loaded may be another worker's by now
                    break
                number, self._has_had_a_batch = held.loading.popleft(), True
                if self.ordered and self.ordered[0].has(number):
                    schedulers.move_to(number - self.ordered[0].first)
                feed.use(number)
                yield batch
                feed.after_batch()
                if schedulers.all:
                    schedulers.note_batch(has_stepped=not held.used)
                    if schedulers.cadence and not self._told_cadence:
                        self._ask()
                if held.losses != losses or feed.client.stopped:
                    break
            del loaded
            held.granted.extendleft(reversed(held.loading))
            held.loading.clear()
            self._refill(waits=True)
        held.give_back(held.granted)
        feed.flush()
        feed.catch_up()
        cut_at = self.last_reply.cut_at
        reached = self._length if cut_at is None else min(cut_at, self._length)
        if self._order and self._length and not (self._has_had_a_batch or held.used):
            self.was_done = True
            with feed.repeating():  # so that the script's variables are set, for the code below its loop
                yield next(self.source.load([self._order.key(max(reached - 1, 0))]))
        if self._order and not feed.client.stopped:
            self._order.finish()
            schedulers.move_to(reached)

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
        self._start = msgspec.msgpack.encode(_Start(states, self._schedulers.start()))
        self._held.epoch = None
        self._held.place = {
            "number": self._feed.loops, "length": self._length, "is_inside": True,
            "reaches_back": self._earlier is not None, "has_schedulers": bool(self._schedulers.all),
        }  # fmt: skip
        while not (reply := self._ask(start=self._start, waits=True)).has_ended and not reply.is_known:
            pass
        if self._order is None:  # the epoch is long past
            self._order = self.source.order(None)

    def _ask(self, **fields: Any) -> Shared:
        schedulers = self._schedulers
        if schedulers.cadence and not self._told_cadence:
            fields["cadence"] = msgspec.msgpack.encode(schedulers.cadence)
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
        is_own = is_first and start.states == randomness.states_of(self.source.generators)
        self._order = self.source.order(None if is_own else start.states)
        self._held.epoch, self.ordered, self._start = epoch, (epoch, self._order), epoch.start
        self._held.place["digest"], self._held.may_take, self._told_cadence = self._order.digest, False, False
        if is_first:
            self._schedulers.begin_at(start.schedulers)
        else:
            self._earlier, self._held.place["reaches_back"] = None, False

    def _refill(self, waits: bool) -> bool:
        """Returns whether there is a batch to load. If it `waits`, False means that the epoch has ended."""
        held, feed = self._held, self._feed
        self.has_ended |= feed.client.stopped or not self.ordered
        if self.has_ended or held.granted or feed.take():
            return not self.has_ended
        while True:
            is_idle = waits and not (held.stepped or self._schedulers.is_watching)
            parked = len(held.sending) + len(held.used) if is_idle else 0
            start = {} if self.last_reply.is_known else {"start": self._start}
            reply = self._ask(wants=True, waits=is_idle, parked=parked, **start)
            if held.granted or not waits:
                return bool(held.granted)
            if not is_idle:
                self._schedulers.settle_cadence()
                feed.flush()
            elif reply.has_ended and not reply.epoch:
                self.has_ended = True
                return False
            if held.granted:
                return True


class SharedData:
    """What `share` returns. It has the length and the attributes of the data."""

    def __init__(self, data: Any, feed: Feed, owner: object) -> None:
        self._source: Source = data._source if isinstance(data, SharedData) else source_of(data)  # noqa: SLF001
        self._feed, self._owner = feed, owner

    def __len__(self) -> int:
        return len(self._source.data)

    @property
    def was_done(self) -> bool:
        """Whether other workers had done all of the last loop's epoch, as they have after a restart."""
        return bool(self._feed.last_loop and self._feed.last_loop.was_done)

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(Loop(self._feed, self._source).start()) as batches:
            for batch in batches:
                yield batch
                if inspect.getgeneratorstate(batches) == inspect.GEN_CLOSED:
                    raise HogwildError(
                        "another loop over shared data has begun inside this one, and an optimizer can be in only one"
                        " epoch at a time. Share only the batches that it trains on. To use two loaders together,"
                        " share one: `zip(opt.share(first), second)`"
                    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source.data, name)
