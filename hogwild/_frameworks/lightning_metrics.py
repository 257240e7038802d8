"""Makes what a script logs for a training epoch the whole job's, where that is a mean or a sum."""

import math
from typing import Any

from hogwild._frameworks.totals import Totals

_IN_A_BATCH = "training_step", "on_train_batch_start", "on_before_backward", "on_after_backward"  # and before its step


class EpochMetrics:
    def __init__(self, results: Any, totals: Totals) -> None:
        self._results, self._totals = results, totals
        self._added: dict[str, float] = {}  # this worker's part of the epoch, as far as it is in the totals

    def _sums(self) -> dict[str, tuple[Any, str]]:
        """Each metric that holds a running sum, with that attribute's name."""
        sums = {}
        for key, each in self._results.items():
            if each.is_tensor and each.meta.on_epoch and not each.has_reset and each.meta.fx in _IN_A_BATCH:
                if each.meta.is_mean_reduction:
                    sums[f"{key} samples"] = each, "cumulated_batch_size"
                if each.meta.is_mean_reduction or each.meta.is_sum_reduction:
                    sums[key] = each, "value"
        return sums

    def add_to_totals(self) -> None:
        now = {key: getattr(*place).item() for key, place in self._sums().items()}
        if all(map(math.isfinite, now.values())):  # or no later epoch's would be
            self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
            self._added = now

    def add_other_workers(self) -> None:
        """At the end of the epoch."""
        job, own, self._added = self._totals.take(), self._added, {}
        for key, (metric, name) in self._sums().items():
            setattr(metric, name, getattr(metric, name) + (job.get(key, 0) - own.get(key, 0)))
            metric._computed = None
