"""Answers `share` requests: when an epoch may begin, who gets batches, who waits, and who has hung."""

import collections
import math
from typing import Any, NamedTuple

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.protocol.batches import Epoch, Wanted
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Share, Shared
from hogwild.server.awaited import AwaitedRanks
from hogwild.server.batches import Batches
from hogwild.server.lost_batches import LostBatches
from hogwild.server.net.endpoint import Request
from hogwild.server.workers import Session, Workers

_HUNG_AFTER = 4  # times as long as the slowest worker took over its last batches
_RATE_TICKS = 40


class _Seen(NamedTuple):
    progress: tuple[int, int, int]
    at: float
    took: float  # from the progress before


def _end(message: Share, epoch: Epoch) -> int:
    return epoch.end if message.until is None else min(epoch.first + message.until, epoch.end)


class Sharing:
    def __init__(self, batches: Batches, model: SharedModel, workers: Workers, patience: float) -> None:
        self.batches, self._model, self._workers, self._patience = batches, model, workers, patience
        self._waiting: list[tuple[Request, Share, bool]] = []
        self.lost, self.awaited = LostBatches(batches, model), AwaitedRanks(batches, patience)
        self._first_worker = 0  # has the epoch to itself, until it has seen how the script steps its schedulers
        self._seen: dict[int, _Seen] = {}
        self._revocations = 0  # in this epoch. Each doubles the patience, or slow batches could go round for ever
        self._samples = collections.deque[tuple[float, int]](maxlen=_RATE_TICKS)

    def share(self, request: Request, message: Share, session: Session) -> None:
        batches, worker, before = self.batches, session.slot.worker, self._news()
        epoch = batches.epoch(message.number)
        is_same = message.epoch_id in (0, epoch and epoch.id) or self._is_past(message.number)
        is_kept = batches.keep(worker, message.holding if is_same else (), message.finished) and is_same
        holder = batches.holders[worker]
        holder.parked, holder.per_step = set(holder.held[: message.parked]), message.per_step
        holder.epoch, holder.is_inside = message.number, False
        self.awaited.note(message)
        try:
            self.lost.note(message)
            epoch = self._enter(message, epoch) if message.is_inside else None
            holder.is_inside = epoch is not None
            may_take = bool(epoch and self._may_take(message, epoch, worker))
            wanted = self._wanted(message, epoch) if epoch and may_take and epoch.id == message.epoch_id else Wanted()
            given = self._hand_out_returned(message, epoch, wanted) if epoch and wanted.count else ()
            self._end_if_all_in(idle=worker if message.waits else 0)
        finally:
            batches.save()
        if wanted.count and not given:  # so it can load none of the returned ones
            given = batches.hands[worker].take(holder.generation, len(holder.held), wanted, despite_returned=True)
        reply = self._reply(message, is_kept, given, may_take)
        if self._news() != before or reply.are_in:
            self._answer_waiting()
        is_news = given or reply.has_ended or reply.are_in or reply.epoch or not is_kept
        if is_news or not (message.waits and (epoch or message.start is not None)):
            request.reply(reply)
        else:
            session.pushed_at = -math.inf  # so that no reply is held for it
            self._workers.level.note_idle(worker)
            self._waiting.append((request, message, is_kept))

    def _hand_out_returned(self, message: Share, epoch: Epoch, wanted: Wanted) -> tuple[int, ...]:
        """Those of the epoch before go last, since a restarted worker may yet take them in their own loop.

        After a lost machine they go first, so that they are soon in a checkpoint.
        """
        batches, earlier = self.batches, self.batches.epoch(message.number - 1) if message.reaches_back else None
        given = batches.hand_out_returned(message.worker, epoch, wanted)
        if earlier and not given and (batches.has_lost_some or batches.counter.read()[0] >= epoch.end):
            return batches.hand_out_returned(message.worker, earlier, wanted)
        return given

    def _wanted(self, message: Share, epoch: Epoch) -> Wanted:
        """A worker that has yet to step gets as many as the others take for a step."""
        count, unit = message.wanted.count, message.wanted.unit
        if count and not message.per_step and (usual := self._per_step()) > 1:
            count, unit = usual - len(message.holding) % usual, usual
        return Wanted(count, unit, epoch.first, _end(message, epoch))

    def _per_step(self) -> int:
        return max((holder.per_step for holder in self.batches.holders.values()), default=0)

    def _end_if_all_in(self, idle: int = 0) -> bool:
        """The others need the cadence even if they have had no batch."""
        batches, first = self.batches, self.batches.holders.get(self._first_worker)
        if first and first.is_inside and self._first_worker != idle and not batches.cadence(first.epoch):
            return False
        return batches.end_if_all_in()

    def _is_past(self, number: int) -> bool:
        current = self.batches.current
        return bool(current and number < current.number and not self.batches.epoch(number))

    def _news(self) -> tuple[object, ...]:
        """What a waiting worker may be waiting for."""
        batches, position = self.batches, self.batches.position
        inside = sum(holder.is_inside for holder in batches.holders.values())
        current = batches.current and (
            batches.current.id,
            batches.current.has_ended,
            self._has_started(batches.current),
        )
        return current, len(position.returned), position.cadences[-1:], inside, self.awaited.places()

    def _has_started(self, epoch: Epoch) -> bool:
        return self.batches.counter.read()[0] > epoch.first

    def _enter(self, message: Share, epoch: Epoch | None) -> Epoch | None:
        batches = self.batches
        if message.start is not None and self._may_begin(message, epoch):
            epoch = batches.begin(message.number, message.length, message.start)
            self._first_worker = self._revocations = 0
            self.lost.remember()
        elif not epoch and message.start is not None and message.is_rolled_back and not self._is_past(message.number):
            raise MismatchError(
                f"model {self._model.name!r} has been rolled back to before epoch {message.number}, and this worker's"
                " loop cannot go back with it. Start the worker again"
            )
        if not epoch:
            return None
        if message.digest and epoch.id == message.epoch_id:
            epoch = batches.replace(epoch, digest=epoch.digest or message.digest)
            if epoch.digest != message.digest:
                raise MismatchError(
                    f"this worker's samples, or their order, differ from the job's in epoch {epoch.number}. Give"
                    " share() the same data in every worker: seed any random split, do not divide the data by rank, and"
                    " leave shuffling to the DataLoader"
                )
        if message.cadence is not None and epoch == batches.current and not batches.cadence(epoch.number):
            batches.note_cadence(epoch.number, message.cadence)
        return epoch

    def _may_begin(self, message: Share, epoch: Epoch | None) -> bool:
        batches, current = self.batches, self.batches.current
        if self._model.words[at.STOPPED]:  # or the script's remaining loops would each drop an epoch
            return False
        if not current or message.number < current.number:
            return not (current or (message.is_rolled_back and message.number))
        if epoch:  # it begins afresh if the script has only looked at a batch
            is_in_use = any(each.is_inside for each in batches.holders.values())
            return not (message.epoch_id or is_in_use or epoch.has_ended or batches.done(epoch))
        if message.is_rolled_back and not (current.has_ended and message.number == current.number + 1):
            return False
        if self.awaited.hold_up(message):
            return False
        return current.has_ended or not any(map(self._is_still_to_leave, batches.holders))

    def _is_still_to_leave(self, worker: int) -> bool:
        """Whether it is in its loop over the current epoch, or is on its way there."""
        holder, current = self.batches.holders[worker], self.batches.current
        is_behind = bool(current and holder.epoch < current.number)
        return (holder.is_inside or is_behind) and not self.batches.hands[worker].is_revoked

    def _may_take(self, message: Share, epoch: Epoch, worker: int) -> bool:
        if self._model.words[at.STOPPED] or (message.lets_another_start and not self._has_started(epoch)):
            return False
        if epoch.has_ended or not message.has_schedulers or self.batches.cadence(epoch.number):
            return True
        if not ((first := self.batches.holders.get(self._first_worker)) and first.is_inside):
            self._first_worker = worker
        return self._first_worker == worker

    def _reply(self, message: Share, is_kept: bool, given: tuple[int, ...] = (), may_take: bool = False) -> Shared:
        batches, words = self.batches, self._model.words
        epoch, cadence = batches.epoch(message.number), batches.cadence(message.number)
        holder, stopped = batches.holders.get(message.worker), bool(words[at.STOPPED])
        later = (each for each in reversed(batches.position.epochs) if each.number > message.number)
        return Shared(
            version=self._model.version, revision=words[at.REVISION], stopped=stopped, writes=words[at.WRITES],
            batches=given, generation=holder.generation if holder else 0, is_kept=is_kept, may_take=may_take,
            epoch=epoch if epoch and epoch.id != message.epoch_id else None, is_known=epoch is not None,
            has_ended=stopped or self._is_past(message.number) or bool(epoch and epoch.has_ended),
            cadence=cadence.value if cadence else None,
            cut_at=cadence.cut_at if cadence and cadence.epoch == message.number else None,
            per_step=self._per_step(),
            reached_epoch=next((each.number for each in later if each.has_ended or batches.done(each)), None),
            are_in=bool(epoch and message.until is not None and batches.are_in(epoch, _end(message, epoch))),
            held=0 if message.until is None else len(batches.in_hands()),
        )  # fmt: skip

    def _answer_waiting(self) -> None:
        """With no batches. Each asks again, so none is given to a worker that has died meanwhile."""
        waiting, self._waiting = self._waiting, []
        for request, message, is_kept in waiting:
            request.reply(self._reply(message, is_kept))

    def leave(self, worker: int, has_closed: bool = True) -> None:
        if worker in self.batches.holders:
            self.awaited.note_leaving(worker, has_closed)
            self.batches.remove(worker)
            self._seen.pop(worker, None)
            self._answer_waiting()

    def tick(self) -> None:
        batches, now = self.batches, self._workers.now
        for worker, hand in list(batches.hands.items()):
            if hand.slot.record[at.PRESENT] == at.ABSENT and not hand.slot.is_journaled:  # which ends with its process
                self.leave(worker, has_closed=False)
            elif (seen := self._seen.get(worker)) is None or seen.progress != hand.progress():
                self._seen[worker] = _Seen(hand.progress(), now, now - seen.at if seen else 0.0)
        hung = self._hung(now) if self._waiting else []
        for worker in hung:
            batches.revoke(worker)
        self._revocations += bool(hung)
        if self._end_if_all_in() | self.lost.remember() | self.awaited.give_up_on_absent(now) or hung:
            batches.save()
        self._answer_waiting()
        if current := batches.current:
            self._samples.append((now, current.first + batches.done(current)))

    def _hung(self, now: float) -> list[int]:
        batches, current = self.batches, self.batches.current
        slowest = max((seen.took for seen in self._seen.values()), default=0.0)
        patience = max(self._patience, _HUNG_AFTER * slowest) * 2**self._revocations
        awaits_next = any(not batches.epoch(message.number) for _, message, _ in self._waiting)
        awaited = self._first_worker if current and not batches.cadence(current.number) else 0
        return [
            worker
            for worker, seen in self._seen.items()
            if now - seen.at > patience
            and (
                batches.is_waited_for(worker)
                or ((awaits_next or worker == awaited) and self._is_still_to_leave(worker))
            )
        ]

    def progress(self) -> dict[str, Any] | None:
        if not (current := self.batches.current):
            return None
        done, now = self.batches.done(current), self._workers.now
        (then, before), (_, after) = (self._samples[0], self._samples[-1]) if self._samples else ((now, 0), (now, 0))
        rate = max(after - before, 0) / (now - then) if now > then else 0.0
        left = (current.length - done) / rate if rate else None
        return {"epoch": current.number, "batches": current.length, "done": done, "rate": rate, "seconds_left": left}
