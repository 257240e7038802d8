"""Runs torch schedulers on the job's count of steps."""

import math
from typing import Any

from torch.optim import lr_scheduler

from hogwild.worker.share.schedulers import Saved, position_of
from hogwild.worker.torch_internals import inner_schedulers, mark_stepped, milestones


def _last_step(scheduler: Any) -> float:
    """Where a schedule ends. Past it OneCycleLR raises, and a cosine climbs back up."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return int(scheduler.total_steps) - 1
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return int(scheduler.T_max)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return sum(milestones(scheduler)[-1:]) + _last_step(inner_schedulers(scheduler)[-1])
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return min(map(_last_step, inner_schedulers(scheduler)))
    return math.inf


class FollowedSchedules:
    def __init__(self) -> None:
        self.schedulers: list[lr_scheduler.LRScheduler] = []
        self._at_first: list[Saved] = []

    def add(self, scheduler: lr_scheduler.LRScheduler) -> None:
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau goes by a metric, not by a count of steps: step it yourself")
        mark_stepped(scheduler.optimizer)
        self._at_first.append(Saved([scheduler]))
        self.schedulers.append(scheduler)

    def advance(self, steps: int) -> None:
        for scheduler in self.schedulers:
            # Most schedulers compute each rate from the one before, so setting last_epoch would not do.
            for _ in range(int(min(steps, _last_step(scheduler))) - position_of(scheduler)):
                scheduler.step()

    def rewind(self) -> None:
        for saved in reversed(self._at_first):
            saved.restore()
