"""Makes the metrics of a training epoch the whole job's: the numbers that a script logs, and its torchmetrics."""

import math
from collections.abc import Iterator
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
    """In the totals, a logged number's key is its part, whether it is for the loggers, and its name."""

    def __init__(self, trainer: Trainer, totals: Totals) -> None:
        self._trainer, self._results, self._totals = trainer, trainer.fit_loop.epoch_loop._results, totals
        modules = trainer.lightning_module.named_modules() if job.workers() > 1 else ()
        self._objects = {name: each for name, each in modules if isinstance(each, Metric)}
        self._updates: dict[str, int] = {}  # of each, as the batch began
        self._trained: set[str] = set()  # those that a training batch has updated
        self._at_start: dict[str, float] = {}  # an object that is never reset has the earlier epochs
        self._added: dict[str, float] | None = None  # this worker's sums, as far as they are in the totals

    def before_batch(self) -> None:
        self._updates = {name: each.update_count for name, each in self._objects.items()}
        if self._added is None and job.workers() > 1:
            self._at_start = self._sums_of_objects()
            self._added = dict(self._at_start)

    def after_batch(self) -> None:
        self._trained |= {name for name, count in self._updates.items() if self._objects[name].update_count > count}
        self._updates = {}

    def _states(self) -> Iterator[tuple[Metric, str, list[str]]]:
        """Of the objects that can be added up, with their elements' keys. One that keeps every prediction cannot."""
        room = _MOST_SUMS
        for name, each in sorted(self._objects.items()):
            is_sums = name in self._trained and all(reduce is dim_zero_sum for reduce in each._reductions.values())
            if is_sums and (size := sum(getattr(each, state).numel() for state in each._reductions)) <= room:
                room -= size
                for state in each._reductions:
                    yield each, state, [f"{n} {state} {name}" for n in range(getattr(each, state).numel())]

    def _sums_of_objects(self) -> dict[str, float]:
        sums: dict[str, float] = {}
        for each, state, keys in self._states():
            sums.update(zip(keys, getattr(each, state).flatten().tolist(), strict=True))
        return sums

    def _logged(self) -> Iterator[tuple[Any, str]]:
        for each in self._results.values():
            if each.is_tensor and each.meta.on_epoch and not each.has_reset and each.meta.fx in _IN_A_BATCH:
                yield each, f"{int(each.meta.logger)} {each.meta.forked_name(on_step=False)}"

    def add_to_totals(self) -> None:
        self.after_batch()
        if self._added is None:
            return
        now, extremes = self._sums_of_objects(), {}
        for each, key in self._logged():
            if each.meta.is_mean_reduction:
                now |= {f"mean {key}": each.value.item(), f"samples {key}": each.cumulated_batch_size.item()}
            elif each.meta.is_sum_reduction:
                now[f"sum {key}"] = each.value.item()
            else:
                extremes[f"{'max' if each.meta.is_max_reduction else 'min'} {key}"] = each.value.item()
        now = {key: value for key, value in now.items() if math.isfinite(value)}  # or no later epoch's would be
        self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
        self._totals.offer_extremes(self._trainer.current_epoch, extremes)
        self._added |= now

    def add_other_workers(self) -> None:
        """At the end of the epoch."""
        added, self._added = self._added or {}, None
        others = self._totals.take()
        for key, value in added.items():
            others[key] = others.get(key, 0) - value + self._at_start.get(key, 0)
        for each, state, keys in self._states():
            own, more = getattr(each, state), torch.tensor([others.get(key, 0) for key in keys], dtype=torch.float64)
            setattr(each, state, own + more.view_as(own).to(own))
            each._computed = None
        self._complete_logged(others | self._totals.extremes(self._trainer.current_epoch))
        added_up = {id(each) for each, _, _ in self._states()}
        trained = {name: self._objects[name] for name in sorted(self._trained)}
        partial = [name for name, each in trained.items() if each._reductions and id(each) not in added_up]
        if partial and job.rank() == 0:
            warn(
                f"in training, {', '.join(partial)} is measured on worker 0's batches alone, since it is not kept as a"
                " few sums. For all of the data, measure it in validation"
            )

    def _complete_logged(self, others: dict[str, float]) -> None:
        for each in self._results.values():
            each._computed = None
        own = {key: each for each, key in self._logged()}
        for part, key, value in ((*name.partition(" ")[::2], value) for name, value in others.items()):
            if (each := own.get(key)) is not None:
                if part in ("max", "min"):
                    each.value = each.meta.reduce_fx(each.value, each.value.new_tensor(value))
                else:
                    state = "cumulated_batch_size" if part == "samples" else "value"
                    setattr(each, state, getattr(each, state) + value)
            elif part in ("max", "min") or (part in ("sum", "samples") and value):
                # Only other workers have had the batches that log it.
                whole = others.get(f"mean {key}", 0) / value if part == "samples" else value
                is_logged, name = key.split(" ", 1)
                self._results.log(
                    "on_train_epoch_end", name, torch.tensor(float(whole)), logger=is_logged == "1", batch_size=1
                )
