"""One epoch of a framework's trainer. What the workers share is its steps, each with the batches that it accumulates.

Rank 0 begins the epoch and takes its first step, so that its hooks always have a batch to go by.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec

from hogwild.protocol.batches import Epoch
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Shared
from hogwild.worker.share import randomness
from hogwild.worker.share.data import Loaded, Order
from hogwild.worker.share.feed import Feed

_POLL_SECONDS = 0.005


class _Start(msgspec.Struct):
    """What rank 0 leaves for the others. Checkpoints store this."""

    states: list[bytes]  # that the order is drawn from
    skipped: int  # the steps that were made before the framework's checkpoint that the job began from


class FrameworkEpoch:
    def __init__(
        self, feed: Feed, source: Loaded, *, number: int, batches: int, per_step: int, skipped: int, leads: bool,
        while_idle: Callable[[], None],
    ) -> None:  # fmt: skip
        """It has the first so many `batches` of the source. `while_idle` is called before each wait."""
        self._feed, self._held, self._source, self._while_idle = feed, feed.held, source, while_idle
        self._number, self._batches, self._per_step, self._leads = number, batches, per_step, leads
        self.length = -(-batches // per_step)
        self._skipped = min(skipped, self.length)
        self._order: Order | None = None
        self._start: bytes | None = None
        self._reply = Shared()
        self._until = 0

    def steps(self, until: int) -> Generator[tuple[int, list[Any]], None, None]:
        """Yields this worker's steps, by their places in the epoch. It ends when all those before `until` are in.

        If the run has been stopped, it ends at once.
        """
        feed, held, self._until = self._feed, self._held, until
        self._reply = msgspec.structs.replace(self._reply, are_in=False)
        with feed.in_framework_loop():
            if self._order is not None:
                self._take_place()
            while not self._is_over:
                losses = held.losses
                batches = self._source.load(self._keys())
                for first in batches:
                    if held.losses != losses:  # what is being loaded may be another worker's by now
                        break
                    step = self._step_of(number := held.loading[0])
                    own = [first, *itertools.islice(batches, len(self._positions(step)) - 1)]
                    if held.losses != losses:
                        break
                    held.loading.popleft()
                    feed.use(number)
                    yield step, own
                    held.finish(held.used)  # a GradScaler may have skipped the step
                    if feed.client.stopped:
                        break
                held.granted.extendleft(reversed(held.loading))
                held.loading.clear()
                self._refill(waits=True)

    def finish(self) -> None:
        """When the epoch has run to its end."""
        if self._order:
            self._order.finish()

    def leave(self, waits: bool) -> None:
        """Sends any steps, and gives the rest back. If it `waits`, that is until no worker has a step under way."""
        feed, deadline = self._feed, time.monotonic() + self._feed.client.timeout
        feed.flush()
        self._held.place = {"number": self._number, "length": self.length, "until": 0}
        while feed.ask().held and waits and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    @property
    def _is_over(self) -> bool:
        return self._reply.are_in or self._reply.has_ended or self._feed.client.stopped

    def _step_of(self, number: int) -> int:
        assert self._held.epoch
        return self._skipped + number - self._held.epoch.first

    def _positions(self, step: int) -> range:
        return range(step * self._per_step, min((step + 1) * self._per_step, self._batches))

    def _keys(self) -> Iterator[Any]:
        """A DataLoader draws a seed before it first calls its sampler, so the epoch begins only here."""
        held = self._held
        if self._order is None:
            self._begin()
        losses = held.losses
        while self._order and (held.granted or self._refill(waits=not held.loading)) and held.losses == losses:
            held.loading.append(number := held.granted.popleft())
            yield from map(self._order.key, self._positions(self._step_of(number)))

    def _take_place(self) -> None:
        self._held.place |= {
            "number": self._number, "length": self.length - self._skipped, "is_inside": True,
            "until": max(self._until - self._skipped, 0), "lets_another_start": not self._leads,
        }  # fmt: skip

    def _begin(self) -> None:
        held = self._held
        held.epoch, held.place = None, {}
        self._take_place()
        if self._leads:
            self._start = msgspec.msgpack.encode(_Start(randomness.states_of(self._source.generators), self._skipped))
        while not (self._ask(waits=True).is_known or self._is_over):
            self._while_idle()
            time.sleep(_POLL_SECONDS)
        self._feed.reseed()

    def _ask(self, **fields: Any) -> Shared:
        start = None if self._reply.is_known else self._start
        self._reply = reply = self._feed.ask(start=start, **fields)
        if reply.epoch:
            self._enter(reply.epoch)
            reply.are_in = False  # it was asked before this worker knew how many steps the job had skipped
        return reply

    def _enter(self, epoch: Epoch) -> None:
        """That happens again if a server has come back without the epoch."""
        start = msgspec.msgpack.decode(epoch.start, type=_Start)
        if start.skipped + epoch.length != self.length:
            raise MismatchError(
                f"this worker's epoch {epoch.number} has {self.length:,} steps, but the job's has"
                f" {start.skipped + epoch.length:,}. Keep the data, the batch size and the accumulation the same in"
                " every worker, at every start. To start again, use a new folder or fresh=True"
            )
        is_own = self._order is None and start.states == randomness.states_of(self._source.generators)
        self._order, self._skipped = self._source.order(None if is_own else start.states), start.skipped
        self._held.epoch, self._start, self._held.may_take = epoch, epoch.start, False
        self._take_place()
        self._held.place["digest"] = self._order.digest

    def _refill(self, waits: bool) -> bool:
        """Returns whether there is a step to load. If it `waits`, False means the end."""
        held, feed = self._held, self._feed
        while not (self._is_over or held.granted or feed.take()):
            self._ask(wants=True, waits=waits and not held.stepped)
            if held.granted or self._is_over or not waits:
                break
            self._while_idle()
            feed.flush()
        return bool(held.granted) and not feed.client.stopped
