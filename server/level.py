"""Keeping workers level while their data differ: which of those that wait may go on.

The kernels find that the data differ (`engine/kernels/gradient_samples.py`). Each worker then sends `level` once for
each push, and `Workers` holds the reply for as long as this module says.
"""

import collections
import math
import statistics
from collections.abc import Collection

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import limits
from hogwild.protocol.messages import Census, Level
from hogwild.protocol.rules import OUTER_RULE

_MOST_BEHIND = 500  # the steps that a worker may have to make up. It is excused any more
_CATCHING_UP = 2  # the slowest one's pushes, for each push of a worker that is further ahead than it should be
_LONGEST_ROUND = 1 << 20  # in steps, so that a clock fits in a word
_SHARE_OF_PATIENCE = 0.2  # of the server's `--patience`
_USUAL_PAUSES, _PAUSES_KEPT = 3, 5
# In multiples of the wait that was in vain: how soon another counts as a repeat, and how long the worker is then left
# out. That time doubles with each repeat, so that waiting in vain takes an ever smaller share of the run.
_REPEAT_WITHIN, _FIRST_LEFT_OUT, _MOST_LEFT_OUT = 5, 10, 300


class _Member:
    def __init__(self, slot: WorkerSlot) -> None:
        self.slot, self.figures = slot, slot.figures
        self.pushes = slot.pushes  # as of the last tick
        self.promised = 0  # its count of pushes after the one that it has been let go for
        self.asks_first = False  # whether it waits before a push, and not after one
        self.last_slowest: int | None = None  # the slowest clock when it was last let go
        self.pause = 0.0  # the seconds since its last push, other than those that it has waited
        self.pauses = collections.deque[float](maxlen=_PAUSES_KEPT)  # before each of its last pushes
        self.is_pause_usual = True  # false once anyone has waited in vain, since that may be what held this one up
        self.is_overdue = False
        self.idle_at: int | None = None  # its count of pushes, when it last had to wait for shared batches
        self.waited_in_vain = 0.0  # for how long the others did, if it has not pushed since
        self.is_making_up = False  # for the steps that it missed then
        self.is_excused = False  # from those steps
        self.left_out_for = 0  # in multiples of the wait
        self.left_out_until = self.repeats_until = -math.inf

    @property
    def stride(self) -> int:
        """The steps in a push."""
        return max(self.figures[at.ROUND_STEPS], 1)

    @property
    def clock(self) -> int:
        pushes = max(self.slot.pushes, self.promised)
        return pushes * self.stride + self.figures[at.STEPS_SKEW] + self.figures[at.STEPS_EXCUSED]

    @property
    def is_idle(self) -> bool:
        return self.idle_at == self.slot.pushes

    def is_ahead_of(self, clock: int) -> bool:
        """Rounds need not begin together, so one may be half a round ahead and still be level."""
        return self.clock - clock > self.stride // 2

    def move_up_to(self, clock: int) -> None:
        if (behind := clock - self.clock) > 0:
            self.figures[at.STEPS_EXCUSED] = min(self.figures[at.STEPS_EXCUSED] + behind, limits.GROWING)


class LevelKeeper:
    def __init__(self, model: SharedModel, patience: float) -> None:
        self._model, self._least_patience = model, _SHARE_OF_PATIENCE * patience
        self._members: dict[int, _Member] = {}  # by worker, for each that has a session
        self._now = 0.0

    def add(self, slot: WorkerSlot) -> None:
        self._members[slot.worker] = _Member(slot)

    def remove(self, slot: WorkerSlot) -> None:
        self._members.pop(slot.worker, None)

    def _taking_part(self) -> list[_Member]:
        """Empty unless the workers are being kept level."""
        if not self._model.words[at.UNLIKE]:
            return []
        members = [member for member in self._members.values() if not member.figures[at.EXEMPT]]
        return members if len(members) > 1 and any(member.figures[at.DIFFERS] for member in members) else []

    @property
    def is_on(self) -> bool:
        return bool(self._taking_part())

    def note_census(self, message: Census) -> None:
        if self._model.spec.rule == OUTER_RULE:
            self._members[message.worker].figures[at.ROUND_STEPS] = min(message.every, _LONGEST_ROUND)

    def note_idle(self, worker: int) -> None:
        self._members[worker].idle_at = self._members[worker].slot.pushes

    def note(self, message: Level) -> None:
        member = self._members[message.worker]
        member.idle_at = None
        member.figures[at.EXEMPT] = message.exempt
        member.promised, member.asks_first = 0, not (message.made or message.exempt)
        if message.made:
            member.figures[at.STEPS_SKEW] = message.made - member.slot.pushes * member.stride

    def _awaited(self, members: list[_Member]) -> list[_Member]:
        """Returns those that the others wait for, and excuses them what they need not make up."""
        awaited = [
            member
            for member in members
            if not member.is_idle
            and self._now >= member.left_out_until
            and (not member.is_overdue or member.slot.pushes != member.pushes)
        ]
        slowest = min((member.clock for member in awaited if not member.is_excused), default=0)
        fastest = max((member.clock for member in awaited), default=0)
        for member in awaited:
            member.move_up_to(max(slowest if member.is_excused else 0, fastest - _MOST_BEHIND))
            member.is_excused = False
            member.is_making_up &= fastest - member.clock > member.stride
        return awaited

    def let_go(self, waiting: Collection[int]) -> list[int]:
        """Returns the waiting workers that are to be answered now, in the order to answer them."""
        model = self._model
        members = [] if model.shard or model.words[at.STOPPED] else self._taking_part()  # two shards could deadlock
        awaited, taking_part = self._awaited(members), {member.slot.worker for member in members}
        going = [worker for worker in waiting if worker not in taking_part]
        held = [member for member in members if member.slot.worker in waiting]
        while held:  # letting the slowest go moves its clock, which may free the others
            slowest = min((member.clock for member in awaited), default=max(member.clock for member in held))
            if not (free := [member for member in held if self._may_go(member, slowest)]):
                break
            for member in free:
                member.last_slowest, member.promised = slowest, member.slot.pushes + member.asks_first
                going.append(member.slot.worker)
            held = [member for member in held if member not in free]
        return going

    @staticmethod
    def _may_go(member: _Member, slowest: int) -> bool:
        """One that is far ahead only slows down. If it stopped, the slowest would train alone, and erase its work."""
        if member.last_slowest is None or member.last_slowest > slowest:
            member.last_slowest = slowest
        return not member.is_ahead_of(slowest) or slowest - member.last_slowest >= _CATCHING_UP * member.stride

    def tick(self, seconds: float, waiting: Collection[int]) -> None:
        self._now += seconds
        members = self._taking_part()
        if not members:
            self._model.words[at.UNLIKE] = 0
        held = [member for member in members if member.slot.worker in waiting]
        for worker, member in self._members.items():
            if (pushes := member.slot.pushes) != member.pushes:
                self._note_pushes(member, pushes)
            elif worker not in waiting and not member.is_idle:
                member.pause += seconds
                if not member.is_overdue and member.pause > (patience := self._patience_for(member)):
                    member.is_overdue = True
                    is_awaited = member in members and self._now >= member.left_out_until
                    if is_awaited and any(other.is_ahead_of(member.clock) for other in held):
                        self._note_wait_in_vain(member, patience)

    def _patience_for(self, member: _Member) -> float:
        return self._least_patience + _USUAL_PAUSES * statistics.median_low(member.pauses or [0.0])

    def _note_wait_in_vain(self, member: _Member, seconds: float) -> None:
        """If that keeps happening, the worker is probably waiting for the others, as at a barrier."""
        is_repeat = self._now < member.repeats_until
        member.left_out_for = min(2 * member.left_out_for or _FIRST_LEFT_OUT, _MOST_LEFT_OUT) if is_repeat else 0
        member.waited_in_vain, member.is_excused = seconds, is_repeat or member.is_making_up
        for each in self._members.values():
            each.is_pause_usual = False

    def _note_pushes(self, member: _Member, pushes: int) -> None:
        if member.is_pause_usual or not member.pauses:
            member.pauses.append(member.pause)
        member.pauses.extend([0.0] * min(pushes - member.pushes - 1, _PAUSES_KEPT))
        if waited := member.waited_in_vain:
            member.left_out_until = self._now + member.left_out_for * waited
            member.repeats_until = member.left_out_until + _REPEAT_WITHIN * waited
            member.is_making_up = True
            member.is_excused |= member.left_out_for > 0
        member.pushes, member.pause, member.waited_in_vain = pushes, 0.0, 0.0
        member.is_overdue, member.is_pause_usual = False, True
