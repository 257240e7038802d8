"""Makes what a script logs for a training epoch the whole job's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.lightning_torchmetrics import TorchMetrics, is_element
from hogwild._frameworks.notes import Notes
from hogwild._frameworks.patching import nothing, replaced
from hogwild._frameworks.totals import Totals
from hogwild.worker import job

BATCH_HOOKS = (
    "on_train_batch_start", "training_step", "on_before_backward", "backward", "on_after_backward", "optimizer_step",
    "on_before_optimizer_step", "configure_gradient_clipping", "on_before_zero_grad", "optimizer_zero_grad",
    "on_train_batch_end",
)  # fmt: skip
_OTHERS = "other_workers"  # in place of a hook's name, since a hook's first `log` clears what it has logged before
_EXTREMES = {"max": max, "min": min}


class EpochMetrics:
    """In the totals, a logged number's key is its part, whether it is for the loggers, and its name."""

    def __init__(self, trainer: Trainer, totals: Totals) -> None:
        self._trainer, self._results, self._totals = trainer, trainer.fit_loop.epoch_loop._results, totals
        self.objects = TorchMetrics(trainer, totals)
        self._added: dict[str, float] | None = None  # this worker's sums, as far as they are in the totals
        self._batches = 0  # that it has had in the epoch
        self.lacks_an_object = False  # which other workers have logged in the epoch

    def before_batch(self) -> None:
        self._batches += 1
        self.objects.before_batch()
        if self._added is None and self._totals.are_kept:
            self._added = {}

    def _logged(self, is_tensor: bool = True) -> Iterator[tuple[Any, str]]:
        for each in self._results.values():
            is_current = each.meta.on_epoch and not each.has_reset and each.meta.fx in BATCH_HOOKS
            if is_current and each.is_tensor == is_tensor:
                yield each, f"{int(each.meta.logger)} {each.meta.forked_name(on_step=False)}"

    def add_to_totals(self) -> None:
        self.objects.add_to_totals()
        if self._added is None:
            return
        now, epoch = dict[str, float](), self._trainer.current_epoch
        offers = {f"object {key} {each.meta.metric_attribute}": 0.0 for each, key in self._logged(is_tensor=False)}
        for each, key in self._logged():
            if each.meta.is_mean_reduction:
                now |= {f"mean {key}": each.value.item(), f"samples {key}": each.cumulated_batch_size.item()}
            elif each.meta.is_sum_reduction:
                now[f"sum {key}"] = each.value.item()
            else:
                part, value = "max" if each.meta.is_max_reduction else "min", each.value.item()
                earlier = self._totals.own_offers(epoch).get(f"{part} {key}", value)  # from before a restart
                offers[f"{part} {key}"] = _EXTREMES[part](value, earlier)
        now = {key: value for key, value in now.items() if math.isfinite(value)}  # or no later epoch's would be
        self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
        self._totals.offer(epoch, offers)
        self._added |= now

    def add_other_workers(self) -> None:
        """At the end of the epoch."""
        if not self._totals.are_kept:
            return
        self.objects.add_other_workers()
        added, self._added = self._added or {}, None
        others = self._totals.take(lambda key: not is_element(key))
        offers = self._totals.offers(self._trainer.current_epoch)
        for key, value in added.items():
            others[key] = others.get(key, 0) - value
        for key in {key for each in offers for key in each}:
            if extreme := _EXTREMES.get(key.partition(" ")[0]):
                others[key] = extreme(each[key] for each in offers if key in each)
        self._complete_logged(others)
        self._complete_objects({key for each in offers for key in each if key.startswith("object ")})

    def drop_logged(self) -> None:
        """For a worker that takes worker 0's values in their place."""
        for each in self._results.values():
            each.has_reset |= each.meta.on_epoch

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
                self._results.log(_OTHERS, name, torch.tensor(float(whole)), logger=is_logged == "1", batch_size=1)

    def _complete_objects(self, offered: set[str]) -> None:
        """Logs those that only other workers have."""
        own, self.lacks_an_object = {key for _, key in self._logged(is_tensor=False)}, False
        for key, attribute in (each.removeprefix("object ").rsplit(" ", 1) for each in sorted(offered)):
            if key not in own and (metric := self.objects.whole().get(attribute)) is not None:
                is_logged, name = key.split(" ", 1)
                self._results.log(_OTHERS, name, metric, logger=is_logged == "1", metric_attribute=attribute)
            elif key not in own:
                self.lacks_an_object = True

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """A batch that has been counted leaves what is whole as it is."""
        whole, log = self.objects.whole().values(), self._results.log

        def log_unless_whole(fx: str, name: str, value: Any, **keywords: Any) -> None:
            if isinstance(value, Metric) and not any(value is each for each in whole):
                log(fx, name, value, **keywords)

        with (
            replaced(self._results, log=log_unless_whole),
            replaced(self, before_batch=nothing),
            self.objects.unchanged(),
        ):
            yield

    @contextlib.contextmanager
    def at_end_of_epoch(self, notes: Notes) -> Iterator[None]:
        log = functools.partial(self._log_for_job, self._results.log, notes)
        with replaced(self._results, log=log) if job.workers() > 1 else contextlib.nullcontext():
            yield
        self._batches = 0

    def _log_for_job(
        self, log: Callable[..., None], notes: Notes, fx: str, name: str, value: Any, **given: Any
    ) -> None:
        """With `sync_dist`, the workers wait for one another. In a mean, each counts by its number of batches."""
        if given.get("sync_dist") and not given.get("rank_zero_only") and isinstance(value, torch.Tensor):
            epoch, kind = self._trainer.current_epoch, getattr(given["reduce_fx"], "__name__", given["reduce_fx"])
            self._totals.offer(epoch, {(key := f"value {name}"): value.item(), "batches": self._batches})
            notes.hear()
            barriers.wait_for_everyone([])
            notes.hear()
            offers = (each for each in self._totals.offers(epoch) if key in each and each["batches"])
            found = [(each[key], each["batches"]) for each in offers] or [(value.item(), 1)]
            mean = sum(each * batches for each, batches in found) / sum(batches for _, batches in found)
            reduce: Any = (_EXTREMES | {"sum": sum}).get(str(kind).lower())
            value = value.new_tensor(reduce(each for each, _ in found) if reduce else mean)
        log(fx, name, value, **given)
