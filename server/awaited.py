"""Keeps a job's epochs from running ahead of the ranks that evaluate or save between them, also while one restarts."""

import msgspec

from hogwild.protocol.messages import Rank, Share
from hogwild.server.batches import Awaited, Batches

_RESTART_PATIENCE = 30  # times the usual, for a rank that its launcher will restart


class AwaitedRanks:
    """Its changes must be followed by `Batches.save`."""

    def __init__(self, batches: Batches, patience: float) -> None:
        self._batches, self._ranks, self._patience = batches, batches.awaited, patience
        self._missed_since: dict[int, float | None] = {}  # the absent ranks that have held an epoch up

    def note(self, message: Share) -> None:
        if not (rank := message.rank):
            return
        self._ranks.setdefault(0, Awaited(Rank(0, rank.workers, lead=0)))
        self._missed_since.pop(rank.number, None)
        if (known := self._ranks.get(rank.number)) and message.number < known.epoch:
            known.worker = message.worker  # it has been restarted, and has yet to see what its script does
        elif known or rank.lead is not None:
            self._ranks[rank.number] = Awaited(rank, message.worker, message.number)

    def note_evaluation(self, worker: int) -> None:
        for each in self._of(worker):
            each.rank = msgspec.structs.replace(each.rank, evaluates=True)

    def note_leaving(self, worker: int, has_closed: bool) -> None:
        """One that dies in the first epoch has had no chance to evaluate."""
        for each in self._of(worker):
            if has_closed or not (each.rank.evaluates or each.epoch == 0):
                self._release(each)

    def places(self) -> list[int]:
        holders = self._batches.holders
        return [holders[each.worker].epoch for each in self._ranks.values() if each.worker in holders]

    def hold_up(self, message: Share) -> bool:
        """Whether its epoch must not begin yet."""
        workers = message.rank.workers if message.rank else 0
        behind = [
            each for number, each in self._ranks.items() if number < workers and self._is_behind(each, message.number)
        ]
        for each in behind:
            if each.worker not in self._batches.holders:
                self._missed_since.setdefault(each.rank.number, None)
        return bool(behind)

    def give_up_on_absent(self, now: float) -> bool:
        """Returns whether it has, on any."""
        self._missed_since = {number: now if since is None else since for number, since in self._missed_since.items()}
        overdue = [
            number
            for number, since in self._missed_since.items()
            if now - (since or 0)
            > self._patience * (_RESTART_PATIENCE if self._ranks[number].rank.is_supervised else 1)
        ]
        for number in overdue:
            self._release(self._ranks[number])
        return bool(overdue)

    def _is_behind(self, awaited: Awaited, epoch: int) -> bool:
        if (lead := awaited.rank.lead) is None:
            return False
        if not (holder := self._batches.holders.get(awaited.worker)):
            return True
        seems_hung = self._batches.hands[awaited.worker].is_revoked and not awaited.rank.evaluates
        return holder.epoch < epoch - lead and not seems_hung

    def _of(self, worker: int) -> list[Awaited]:
        return [each for each in self._ranks.values() if each.worker == worker]

    def _release(self, awaited: Awaited) -> None:
        number = awaited.rank.number
        self._ranks[number] = Awaited(Rank(number, awaited.rank.workers))
        self._missed_since.pop(number, None)
