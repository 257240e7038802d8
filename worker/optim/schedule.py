"""Runs a torch scheduler on the model's global version."""

import copy
import math
from typing import Any

from torch.optim import lr_scheduler

from hogwild.worker.torch_internals import inner_schedulers, milestones

_SCHEDULED = {"lr", "momentum", "betas"}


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


def _position(scheduler: Any) -> int:
    return (
        _position(inner_schedulers(scheduler)[0])
        if isinstance(scheduler, lr_scheduler.ChainedScheduler)
        else scheduler.last_epoch
    )


class ScheduleFollower:
    def __init__(self, scheduler: lr_scheduler.LRScheduler) -> None:
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau goes by a metric, not by a count of steps: step it yourself")
        self.scheduler = scheduler
        self._last = _last_step(scheduler)
        groups = [{key: group[key] for key in _SCHEDULED & group.keys()} for group in scheduler.optimizer.param_groups]
        self._start = copy.deepcopy((scheduler.state_dict(), groups))

    def rewind(self) -> None:
        """Puts the scheduler back as it was when it was first followed."""
        state, groups = copy.deepcopy(self._start)
        self.scheduler.load_state_dict(state)
        for group, values in zip(self.scheduler.optimizer.param_groups, groups, strict=False):
            group.update(values)

    def advance(self, version: int) -> None:
        # Most schedulers compute each rate from the one before, so setting last_epoch would not do.
        for _ in range(int(min(version, self._last)) - _position(self.scheduler)):
            self.scheduler.step()
