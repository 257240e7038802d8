"""Makes the batches due again whose updates to tables were lost with a machine.

The first shard's position goes back with its own checkpoint, but its workers' loops may be further on. For the loss of
any other shard, it remembers where the job was at each recent version.
"""

import collections
from typing import NamedTuple

from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Share
from hogwild.server.batches import Batches

_REMEMBERED_TICKS = 1200
_MOST_REPEATED = 50_000  # the server lists them in a file at each request


class _Reached(NamedTuple):
    version: int  # it had no more pushes than this, with these batches
    next: int
    due: list[int]


class LostBatches:
    def __init__(self, batches: Batches, model: SharedModel) -> None:
        self._batches, self._model = batches, model
        self._reached = collections.deque([_Reached(0, 0, [])], maxlen=_REMEMBERED_TICKS)
        self._handled: set[int] = set()

    def tick(self) -> None:
        if self._model.spec.shards and (position := self._batches.snapshot(exact=False)):
            reached = _Reached(self._model.version, position.next, position.returned)
            self._reached += [reached] if reached.version != self._reached[-1].version else []

    def note(self, message: Share) -> None:
        for loss in message.lost:
            self._batches.has_lost_some = True
            if not loss.shard:
                self._reach(message)
            elif loss.epoch not in self._handled:
                self._handled.add(loss.epoch)
                self._repeat_since(loss.version)
        if message.lost and message.is_inside and message.until is None:  # a framework never goes back to an epoch
            reached = (
                each for each in self._batches.position.epochs if each.number >= message.number - message.reaches_back
            )
            first = next((each.first for each in reached), limits.BATCH_NUMBERS)
            if any(batch < first for batch in self._batches.position.returned):
                raise self._out_of_reach(message)

    def _out_of_reach(self, message: Share) -> MismatchError:
        return MismatchError(
            f"the tables of model {self._model.name!r} went back with a lost machine, to before epoch {message.number},"
            " and this worker's loop cannot go back with them. Start the worker again, to repeat those batches"
        )

    def _reach(self, message: Share) -> None:
        """What is left of the job's epoch is trained on in the worker's loop over the next, if it can be."""
        batches, current = self._batches, self._batches.current
        if not message.is_inside or message.number <= (current.number + current.has_ended if current else 0):
            return
        may_reach_back = message.reaches_back and message.has_ended_last
        if current and message.number == current.number + 1 and may_reach_back:
            untaken = range(batches.counter.read()[0], current.end)
            if len(untaken) <= _MOST_REPEATED:
                batches.repeat(untaken)
                batches.position.next = current.end
                batches.replace(current, has_ended=True)
                return
        raise self._out_of_reach(message)

    def _repeat_since(self, version: int) -> None:
        """A push reaches the shards at different times, so this goes a little further back."""
        earlier = [each for each in self._reached if each.version <= version] or [self._reached[0]]
        then, now = earlier[-2:][0], self._batches.counter.read()[0]
        self._batches.repeat([*then.due, *range(max(then.next, now - _MOST_REPEATED), now)])
