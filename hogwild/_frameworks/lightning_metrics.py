"""Makes the metrics of a training epoch the whole job's, where they are kept as sums: logged ones, and torchmetrics."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from hogwild._frameworks.totals import Totals
from hogwild.worker import job
from hogwild.worker.warn import warn

_IN_A_BATCH = "training_step", "on_train_batch_start", "on_before_backward", "on_after_backward"  # and before its step
_MOST_SUMS = 256  # of torchmetrics, so that the totals fit in a note


class EpochMetrics:
    def __init__(self, trainer: Trainer, totals: Totals) -> None:
        self._results, self._totals = trainer.fit_loop.epoch_loop._results, totals
        self._added: dict[str, float] = {}  # this worker's part of the epoch, as far as it is in the totals
        modules = trainer.lightning_module.named_modules() if job.workers() > 1 else ()
        self._objects = {name: each for name, each in modules if isinstance(each, Metric)}
        self._updates: dict[str, int] = {}  # of each, as the batch began
        self._trained: set[str] = set()  # those that a training batch has updated
        self._at_start: dict[str, float] = {}
        self._is_in_epoch = False

    def before_batch(self) -> None:
        self._updates = {name: each.update_count for name, each in self._objects.items()}
        if not self._is_in_epoch:  # an object that is never reset has the earlier epochs
            self._at_start = _numbers(self._states())
            self._is_in_epoch, self._added = True, dict(self._at_start)

    def after_batch(self) -> None:
        self._trained |= {name for name, count in self._updates.items() if self._objects[name].update_count > count}
        self._updates = {}

    def _states(self) -> dict[str, tuple[Any, str]]:
        """Of the objects that can be added up. One that keeps every prediction, or is too large, cannot."""
        states, room = dict[str, tuple[Any, str]](), _MOST_SUMS
        for name, each in sorted(self._objects.items()):
            is_sums = name in self._trained and all(reduce is dim_zero_sum for reduce in each._reductions.values())
            if is_sums and (size := sum(getattr(each, state).numel() for state in each._reductions)) <= room:
                states |= {f"{name}.{state}": (each, state) for state in each._reductions}
                room -= size
        return states

    def _sums(self) -> dict[str, tuple[Any, str]]:
        """Each metric that holds a running sum, with that attribute's name."""
        sums = self._states()
        for key, each in self._results.items():
            if each.is_tensor and each.meta.on_epoch and not each.has_reset and each.meta.fx in _IN_A_BATCH:
                if each.meta.is_mean_reduction:
                    sums[f"{key} samples"] = each, "cumulated_batch_size"
                if each.meta.is_mean_reduction or each.meta.is_sum_reduction:
                    sums[key] = each, "value"
        return sums

    def add_to_totals(self) -> None:
        self.after_batch()
        now = _numbers(self._sums()) if job.workers() > 1 and self._is_in_epoch else {}
        if all(map(math.isfinite, now.values())):  # or no later epoch's would be
            self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
            self._added |= now

    def add_other_workers(self) -> None:
        """At the end of the epoch."""
        whole, sums, self._is_in_epoch = self._totals.take(), self._sums(), False
        own = {key: value - self._at_start.get(key, 0) for key, value in self._added.items()}
        self._added = {}
        for key, (metric, name) in sums.items():
            value = getattr(metric, name)
            others = [whole.get(each, 0) - own.get(each, 0) for each in _keys(key, value)]
            setattr(metric, name, value + torch.tensor(others, dtype=torch.float64).view_as(value).to(value))
            metric._computed = None
        for each in self._results.values():
            each._computed = None
        if job.rank() == 0:
            self._tell_of_partial({id(metric) for metric, _ in sums.values()})

    def _tell_of_partial(self, whole: set[int]) -> None:
        objects = {name: self._objects[name] for name in self._trained if self._objects[name]._reductions}
        synced = (each for each in self._results.values() if each.is_tensor and each.meta.sync.should)
        objects |= {each.meta.name: each for each in synced if each.meta.on_epoch and each.meta.fx in _IN_A_BATCH}
        if partial := sorted(name for name, each in objects.items() if id(each) not in whole):
            warn(
                f"in training, {', '.join(partial)} is measured on worker 0's batches alone, since it is not kept as a"
                " few sums. For all of the data, measure it in validation"
            )


def _keys(key: str, value: torch.Tensor) -> list[str]:
    return [f"{key} {number}" for number in range(value.numel())] if value.dim() else [key]


def _numbers(sums: dict[str, tuple[Any, str]]) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for key, place in sums.items():
        numbers.update(zip(_keys(key, value := getattr(*place)), value.flatten().tolist(), strict=True))
    return numbers
