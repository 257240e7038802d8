"""Runs a torch scheduler on the model's global version."""

import math
from typing import Any

from torch.optim import lr_scheduler

from hogwild.worker.share.schedulers import Saved, position_of
from hogwild.worker.torch_internals import inner_schedulers, milestones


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


class ScheduleFollower:
    def __init__(self, scheduler: lr_scheduler.LRScheduler) -> None:
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau goes by a metric, not by a count of steps: step it yourself")
        self.scheduler = scheduler
        self._last = _last_step(scheduler)
        self.rewind = Saved([scheduler]).restore  # to where it was when it was first followed

    def advance(self, version: int) -> None:
        # Most schedulers compute each rate from the one before, so setting last_epoch would not do.
        for _ in range(int(min(version, self._last)) - position_of(self.scheduler)):
            self.scheduler.step()
