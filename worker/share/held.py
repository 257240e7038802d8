"""The batches that this worker holds. Each passes from queue to queue, and leaves with the push that commits it."""

import collections
import functools
import itertools
from typing import Any

import msgspec

from hogwild.protocol import limits
from hogwild.protocol.batches import Commit, Epoch, Wanted
from hogwild.protocol.errors import LimitError
from hogwild.protocol.messages import Share, Shared
from hogwild.worker.client.model import ModelClient

Queue = collections.deque[int]


class HeldBatches:
    """Callers hold the client's lock, except to move a batch along."""

    def __init__(self, client: ModelClient, steps_ahead: int) -> None:
        """A push is to bring the batches for so many steps."""
        self._client, self._steps_ahead = client, steps_ahead
        self.granted = Queue()  # by the server
        self.loading = Queue()
        self.used = Queue()  # the script has had these
        self.stepped = Queue()  # and has called `step()` since
        self.sending = Queue()  # in the push that is under way
        self.finished: list[int] = []  # passed over by the script, which the server has yet to hear
        self._again: list[int] = []  # to be repeated, even if they are committed
        self.place: dict[str, Any] = {}  # the fields of a request that say where the loop is
        self.epoch: Epoch | None = None
        self.per_step = 0  # the batches in the last step
        self.losses = 0  # how often it has lost all that it held
        self._has_lost_gradients = False  # and the script had used some of those
        self.may_take = False
        self.has_gone_back = False  # the job's position has, with its tables, since this loop began
        self._generation = self._committed = self._known = 0  # as in `Commit`. No generation makes a request due

    @property
    def _queues(self) -> tuple[Queue, ...]:
        return self.sending, self.stepped, self.used, self.loading, self.granted

    @property
    def must_ask(self) -> bool:
        """Whether the server may differ on what this worker holds."""
        return not self._generation or any(each.has_lost_rows or each.has_lost_lookups for each in self._client.shards)

    def give_back(self, *queues: Queue) -> None:
        """The next request tells the server."""
        for queue in queues:
            if queue:
                self._generation = 0
                queue.clear()

    def finish(self, *queues: Queue) -> None:
        self.finished += itertools.chain(*queues)
        self.give_back(*queues)

    def lose_all(self) -> None:
        self._has_lost_gradients |= bool(self.sending or self.stepped or self.used)
        self.losses += 1
        self.give_back(*self._queues)

    def take_loss(self) -> bool:
        """Whether it has lost batches that the script has used, since the last call. The caller drops the gradients."""
        has_lost, self._has_lost_gradients = self._has_lost_gradients, False
        return has_lost

    def note_revoked(self) -> None:
        self._generation = 0

    def after_failed_push(self, is_refused: bool, may_step_again: bool) -> None:
        """Unless it `is_refused`, only the server knows whether it has committed its batches."""
        if is_refused:  # they would only be refused again
            return self.finish(self.sending, self.stepped)
        if may_step_again:  # the script still has the gradient
            self.used.extendleft(reversed([*self.sending, *self.stepped]))
        return self.give_back(self.sending, self.stepped)

    def wanted(self, steps: int) -> Wanted:
        """Enough for whole steps, so that no worker is left with part of one when the epoch ends."""
        if not (self.epoch and self.place.get("is_inside")):
            return Wanted()
        used, unit = len(self.used), self.per_step
        if used >= unit:  # in runs that grow, in case the script steps at every n-th batch of the job
            count, unit = max(used, 1), 1
        else:
            count = max(unit * steps - len(self.granted), 0)
            count -= (used + len(self.loading) + len(self.granted) + count) % unit
        first, length = self.epoch.first, min(self.place.get("until", self.epoch.length), self.epoch.length)
        return Wanted(min(max(count, 0), limits.ARRAYS), min(unit, limits.ARRAYS), first, first + length)

    def ask(self, wants: bool = False, **fields: Any) -> Shared:
        for shard in (each for each in self._client.shards if each.has_lost_lookups):
            shard.has_lost_lookups = False
            self.lose_all()
        holding = tuple(itertools.chain(*self._queues))
        if len(holding) > limits.ARRAYS:
            raise LimitError(f"a worker may hold {limits.ARRAYS:,} shared batches; call step() more often")
        self._generation = 0
        message = functools.partial(
            Share, **self.place, **fields, epoch_id=self.epoch.id if self.epoch else 0, holding=holding,
            finished=tuple(self.finished), wanted=self.wanted(self._steps_ahead) if wants else Wanted(),
            per_step=min(self.per_step, limits.ARRAYS), again=tuple(self._again),
        )  # fmt: skip
        reply = self._client.share(message)
        self.has_gone_back |= bool(self._client.lost)
        for shard in self._client.shards if self.place.get("is_inside") and (reply.is_known or reply.has_ended) else ():
            shard.has_lost_rows = False
        self.finished, self._again = [], []
        if not reply.is_kept:
            self.lose_all()
        self.granted += reply.batches or ()
        self.may_take = reply.may_take and not reply.epoch
        self._committed, self._known = 0, sum(map(len, self._queues))
        self._generation = reply.generation
        return reply

    def take(self) -> bool:
        """From shared memory, if this worker maps it."""
        if self.may_take and self.per_step and not self.must_ask:
            self._add(self._client.take_batches(Commit(self._generation, 0, self._known, self.wanted(1))))
        return bool(self.granted)

    def _add(self, batches: tuple[int, ...]) -> None:
        self._known += len(batches)
        self.granted += batches

    def note_step(self, is_usual: bool) -> None:
        if is_usual:
            if not self.per_step:  # the server needs to know
                self._generation = 0
            self.per_step = len(self.used)
        self.stepped += self.used
        self.used.clear()

    def start_push(self) -> None:
        self.sending += self.stepped
        self.stepped.clear()

    def commit(self) -> Commit | None:
        if not self.sending:
            return None
        commit = Commit(self._generation, self._committed + len(self.sending), self._known)
        # With shared memory, a batch is taken only when it is needed, unless that would wait for an exchange.
        if self.may_take and (self._steps_ahead > 1 or not self._client.shards[0].transport.maps_the_model):
            return msgspec.structs.replace(commit, wanted=self.wanted(self._steps_ahead))
        return commit

    def after_push(self, batches: tuple[int, ...] | None) -> None:
        """With None they are given back, unless the server has them as committed after all."""
        if self._client.lost and len(self._client.shards) > 1:  # only some shards may have this push
            self._again += self.sending
        if batches is not None:
            self._committed += len(self.sending)
            self.sending.clear()
            self._add(batches)
        elif len(self._client.shards) > 1:  # it was applied, though its batches had been taken back
            self.finish(self.sending)
        else:
            self.give_back(self.sending)
