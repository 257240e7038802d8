"""Makes the batches due again whose updates to tables were lost with a machine.

The first shard's position goes back with its own checkpoint, but its workers' loops may be further on. Any other shard
records its own losses, and every worker passes them on. The position has a history of where the job was at each.
"""

from collections.abc import Sequence

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Loss, Share
from hogwild.server.batches import Batches, Position, Reached

_START = Reached(0, 1, [])
_MOST_REMEMBERED, _MOST_LISTED = 100, 256
_MOST_REPEATED = 50_000  # the server lists them in a file at each request


def _thinned(history: list[Reached]) -> list[Reached]:
    """Without the entry whose loss repeats the fewest more batches, as a part of all that are then repeated."""
    versions = [_START.version, *(each.version for each in history)]
    least = min(range(len(history) - 1), key=lambda n: (versions[n + 2] - versions[n]) / (versions[-1] - versions[n]))
    return history[:least] + history[least + 1 :]


def describe_shard_behind(name: str, position: Position) -> str:
    shard = position.shards_behind[0]
    return f"shard {shard} of model {name!r} went back with a lost machine, and lacks batches that cannot be repeated"


class LostBatches:
    def __init__(self, batches: Batches, model: SharedModel) -> None:
        self._batches, self._model = batches, model

    def remember(self) -> bool:
        """Returns whether the position has changed."""
        now = self._batches.snapshot(exact=False) if self._model.spec.shards and self._batches.current else None
        if not now or (version := self._model.version) <= [_START, *now.history][-1].version:
            return False
        is_short = len(now.returned) <= _MOST_LISTED
        reached = Reached(version, now.next, now.returned) if is_short else Reached(version, now.returned[0], [])
        history = [*now.history, reached]
        self._batches.position.history = _thinned(history) if len(history) > _MOST_REMEMBERED else history
        return True

    def own_losses(self, adds_one: bool) -> tuple[Loss, ...]:
        """For a worker that joins, and may have seen this shard go back."""
        if not (shard := self._model.shard):
            return ()
        if adds_one and self._record(Loss(shard, self._model.words[at.EPOCH], self._model.words[at.RESTORED_AT])):
            self._batches.save()
        return tuple(self._batches.position.losses)

    def _record(self, loss: Loss) -> bool:
        """Returns whether it is new."""
        losses = self._batches.position.losses
        if is_new := loss not in losses:
            forgotten = [each for each in losses if each.shard == loss.shard][: 1 - limits.LOSSES]
            self._batches.position.losses = [*(each for each in losses if each not in forgotten), loss]
        return is_new

    def note(self, message: Share) -> None:
        position = self._batches.position
        in_reach = self._first_of(message.number - message.reaches_back)
        self._batches.has_lost_some |= bool(message.lost)
        if 0 in message.lost:
            self._reach(message)
        for loss in filter(self._record, message.losses):
            self._repeat_since(loss, message, in_reach)
        if message.again:
            taken = self._batches.counter.read()[0]  # which may have gone back before them
            self._repeat([batch for batch in message.again if batch < taken], message)
        if position.shards_behind:
            raise MismatchError(
                f"{describe_shard_behind(self._model.name, position)}. Stop the servers, and run `hogwild rollback` on"
                " their folders: to an earlier tag, or to each one's newest checkpoint to go on without those batches"
            )
        must_reach = message.lost and message.is_inside and message.until is None
        if must_reach and any(batch < in_reach for batch in position.returned):
            raise self._out_of_reach(message)

    def _first_of(self, number: int) -> int:
        """The first batch of the kept epochs from that one on."""
        epochs = self._batches.position.epochs
        return next((each.first for each in epochs if each.number >= number), epochs[-1].end if epochs else 0)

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

    def _repeat_since(self, loss: Loss, message: Share, in_reach: int) -> None:
        position = self._batches.position
        # After a restart, a script loops over the earlier epochs again. A framework has only the one that it is in.
        of_framework = in_reach if message.is_inside else limits.BATCH_NUMBERS
        earliest = self._first_of(0) if message.until is None else of_framework
        before, then = [_START, _START, *(each for each in position.history if each.version <= loss.version)][-2:]
        since = range(then.next, self._batches.counter.read()[0])
        if len(since) > _MOST_REPEATED or (since and since.start < earliest):
            position.shards_behind = sorted({*position.shards_behind, loss.shard})
            return
        # Several workers' pushes reach the shards in different orders, so this goes a little further back.
        margin = range(max(before.next, in_reach, then.next - _MOST_LISTED), then.next)
        others = [*margin, *(batch for batch in before.due if batch >= in_reach)] * (len(self._batches.holders) > 1)
        self._repeat([*others, *then.due, *since], message)

    def _repeat(self, batches: Sequence[int], message: Share) -> None:
        self._batches.repeat(batches)
        current = self._batches.current
        if current and message.is_inside and message.number == current.number:
            self._batches.replace(current, has_ended=False)  # it ends again once they are in
