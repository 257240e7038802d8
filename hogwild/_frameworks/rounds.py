"""Runs a framework's epochs on shared steps, while its counters move as they do under DDP.

What the framework counts as one step is a *round*: as many of the job's steps as there are workers. A worker makes any
number of those, or none, but it ends every round in turn, so its schedulers and callbacks see each `global_step` once.

A round after which the framework evaluates or saves is a *boundary*. No worker takes a later step until the earlier
ones are in, worker 0 has evaluated and saved, and its bookmark says so. That one bookmark is the job's.
"""

import contextlib
import dataclasses
from typing import Any, Protocol

from torch.utils.data import DataLoader

from hogwild._frameworks.barriers import Point, barriers
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.groups import Groups
from hogwild._frameworks.hook_changes import HookChanges
from hogwild._frameworks.totals import TOTALS
from hogwild.worker.share.data import Loaded
from hogwild.worker.share.framework_epoch import FrameworkEpoch


class Framework(Protocol):
    @property
    def wants_to_stop(self) -> bool:
        """Early, in this worker."""

    @property
    def leaves_epoch(self) -> bool: ...

    def train(self, batches: list[Any], is_last: bool) -> None:
        """Makes one step, in the round that is open. `is_last` if that is the epoch's last round."""

    def is_boundary(self, rounds: int) -> bool:
        """Whether it evaluates or saves after so many rounds of this epoch."""

    def end_round(self, is_late: bool) -> None:
        """If it `is_late`, the job has since passed a later boundary, so nothing is evaluated or saved."""

    def stop(self) -> None: ...

    def save_logs(self) -> None:
        """Before a bookmark, since a restarted worker logs nothing from before that."""

    def bookmark(self) -> tuple[int, dict[str, int], Holders]:
        """Returns its `global_step`, its own record of its position, and its states."""

    def followed(self) -> Holders:
        """The states that the other workers take from worker 0 at each boundary."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """One epoch."""

    number: int
    batches: int  # of the whole job
    per_step: int
    rounds: int
    first_round: int  # those before it have ended
    steps_before: int  # the `global_step` at its start
    last_round: int  # before `rounds` under `max_steps`


def resumed_steps(bookmark: Bookmark, workers: int, rounds: int) -> tuple[int, int]:
    """Returns `global_step` and the rounds that have ended in the epoch, now that an epoch has so many `rounds`."""
    epoch, step, rounds_then = (bookmark.position[key] for key in ("epoch", "step", "rounds"))
    ended = step // workers
    if bookmark.workers == workers:
        return bookmark.steps, ended
    if bookmark.steps == epoch * rounds_then + step // bookmark.workers:
        return epoch * rounds + ended, ended
    return bookmark.steps * bookmark.workers // workers, ended  # its epochs were cut short, or differed in length


class Rounds:
    def __init__(self, fit: Fit, framework: Framework, groups: Groups) -> None:
        self._fit, self._framework, self._workers, self._leads = fit, framework, fit.workers, fit.rank == 0
        position = fit.bookmark.position if fit.bookmark else {}
        self._place = position.get("epoch", 0), position.get("step", 0)  # of the last boundary
        self._rounds = position.get("rounds", 0)  # in an epoch
        self._source: Loaded | None = None
        self._ended = 0
        self._changes = HookChanges(
            groups,
            fit.rank,
            fit.workers,
            fit.bookmark.steps if fit.bookmark and fit.bookmark.workers == fit.workers else 0,
        )
        self.is_late = self.is_passed = False  # worker 0 was beyond a later boundary than the last, or beyond that one

    def run_epoch(self, loader: DataLoader[Any], plan: Plan) -> None:
        """Unless `max_steps` has cut it short, the framework then runs its hooks for the end, and calls `end_epoch`."""
        fit, workers = self._fit, self._workers
        if self._source is None or self._source.data is not loader:
            self._source = Loaded(loader)
        self._plan, self._ended, self._rounds = plan, plan.first_round, plan.rounds
        self.is_late = self.is_passed = False
        epoch = FrameworkEpoch(
            fit.feed, self._source, number=plan.number, batches=plan.batches, per_step=plan.per_step,
            skipped=plan.first_round * workers, leads=self._leads, while_idle=fit.notes.while_idle,
        )  # fmt: skip
        is_in_a_round, self._lacks_edits = False, not self._leads
        fit.settle_edits(in_epoch=plan.number)
        barriers.move_to(None)
        while self._ended < plan.last_round and self._goes_on():
            # A lone worker need not pause, which would restart its loader's processes.
            boundary = plan.last_round if workers == 1 else self._next_boundary()
            if self._leads or fit.notes.job_place < self._place_after(boundary):
                self._train(epoch, boundary)
            if self._goes_on():
                self._reach(boundary)
            self._end_rounds(boundary - 1)
            if is_in_a_round := not self._goes_on():
                break
            self._end_rounds(boundary)
        if workers > 1 and fit.stopped:
            epoch.leave(waits=self._leads)
            if self._leads:
                fit.notes.hear()
                fit.notes.wait_for_steps_hooks()
            fit.catch_up()
            if is_in_a_round:
                self.is_late = not self._leads
                self._end_round()
        barriers.move_to((plan.number, plan.rounds + 1, 0))
        if self.has_ended_epoch:
            epoch.finish()

    @property
    def has_ended_epoch(self) -> bool:
        return self._ended >= self._plan.rounds

    def _train(self, epoch: FrameworkEpoch, boundary: int) -> None:
        until = epoch.length if boundary == self._plan.rounds else boundary * self._workers
        with contextlib.closing(epoch.steps(until)) as own:
            for step, batches in own:
                self.is_late = False
                self._end_rounds(min(step // self._workers, boundary - 1))
                if not self._goes_on():
                    break
                self._make_step(batches, is_last=step + 1 == epoch.length)
                if self._workers == 1 and self._ended == step:
                    self._end_round()
                if not self._goes_on():
                    break
        self._fit.notes.post_totals()
        epoch.leave(waits=False)

    def _make_step(self, batches: list[Any], is_last: bool) -> None:
        if self._workers == 1:
            return self._framework.train(batches, is_last)
        if self._lacks_edits:  # which worker 0 has shared before it began the epoch
            self._lacks_edits = False
            self._fit.take_latest_weights(again=True)
        with self._changes.in_step(self._plan.steps_before + self._ended):
            self._framework.train(batches, self._ended + 1 == self._plan.rounds)
        self._fit.share_edits()
        if notes := self._changes.unsent:
            self._changes.unsent = {}
            self._fit.notes.post(notes)
        return None

    def _next_boundary(self) -> int:
        later = range(self._ended + 1, self._plan.last_round)
        return next(filter(self._framework.is_boundary, later), self._plan.last_round)

    def _place_after(self, rounds: int) -> tuple[int, int]:
        plan = self._plan
        return (plan.number + 1, 0) if rounds == plan.rounds else (plan.number, rounds * self._workers)

    def _reach(self, boundary: int) -> None:
        """All of its steps are in. Every worker evaluates at the job's last one."""
        fit, plan = self._fit, self._plan
        fit.notes.hear()
        if self._leads:
            fit.notes.wait_for_steps_hooks()
        is_last = boundary == plan.last_round < plan.rounds
        self.is_late = not (self._leads or is_last) and fit.notes.job_place > self._place_after(boundary)
        self.is_passed = not self._leads and fit.notes.job_place >= self._place_after(boundary)
        if self.is_passed:  # so the workers' totals may have later steps
            fit.notes.bookmarks[0].restore({TOTALS: (dict, fit.notes.totals.stay_at)})
        if not self.is_late:
            fit.catch_up()

    def _end_rounds(self, count: int) -> None:
        while self._ended < count and self._goes_on():
            self._end_round()

    def _end_round(self) -> None:
        self._changes.apply(self._fit.notes.texts, self._plan.steps_before + self._ended)
        self._ended += 1
        is_boundary = self._ended < self._plan.last_round and self._framework.is_boundary(self._ended)
        is_met = is_boundary or self._ended == self._plan.last_round or self._fit.stopped
        barriers.move_to((self._plan.number, self._ended, 0) if is_met else None)
        self._framework.end_round(self.is_late)
        if not self.has_ended_epoch:
            self._place = self._place_after(self._ended)
        if is_boundary:
            self._meet((self._plan.number, self._ended, 1))
        barriers.move_to(None)

    def end_epoch(self) -> None:
        self._place = self._plan.number + 1, 0
        if self._leads:
            self._fit.settle_edits()
        self._meet((self._plan.number, self._plan.rounds + 1, 1))
        if not self._leads:
            self._fit.settle_edits()

    def _meet(self, point: Point) -> None:
        barriers.move_to(point)
        if self._leads:
            self._note_stop()  # first, so that nobody goes on
            self._fit.catch_up()  # which sends any local steps
            self._framework.save_logs()
            self._fit.write(*self.bookmark())
        else:
            self._fit.follow(self._place, self._framework.followed())
            self._fit.notes.totals.at_boundary = None
            self._note_stop()  # only now, or worker 0 might stop short of this boundary

    def bookmark(self) -> tuple[int, dict[str, int], Holders]:
        steps, position, holders = self._framework.bookmark()
        return steps, position | {"epoch": self._place[0], "step": self._place[1], "rounds": self._rounds}, holders

    def _note_stop(self) -> None:
        if self._framework.wants_to_stop:
            self._fit.stop()
        elif self._fit.stopped:
            self._framework.stop()

    def _goes_on(self) -> bool:
        self._note_stop()
        if self._framework.leaves_epoch and self._workers > 1 and not self._fit.stopped:
            raise ValueError(
                "a hook has ended the epoch in one worker, and the others cannot know where. Shorten the epochs with"
                " limit_train_batches or a smaller dataset, or end the training with max_steps or an early stop"
            )
        return not (self._fit.stopped or self._framework.leaves_epoch)
