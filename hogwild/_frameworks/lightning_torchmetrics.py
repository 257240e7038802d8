"""Adds the other workers' batches to the torchmetrics that training updates, where those are kept as sums."""

import contextlib
import copy
import math
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from hogwild._frameworks.totals import Totals
from hogwild.worker import job
from hogwild.worker.warn import warn

_MOST_SUMS = 256  # so that the totals fit in a note


def is_element(key: str) -> bool:
    """In the totals, the key of a state's element is its index, the state's name and the metric's."""
    return key[:1].isdecimal()


def _found_in(trainer: Trainer) -> dict[str, Metric]:
    modules = list(trainer.lightning_module.named_modules())
    for callback in trainer.callbacks:
        for name, each in vars(callback).items():
            if isinstance(each, nn.Module):
                modules += each.named_modules(prefix=f"{type(callback).__name__}.{name}")
    first_names = {id(each): name for name, each in reversed(modules)}
    return {name: each for name, each in modules if isinstance(each, Metric) and first_names[id(each)] == name}


class TorchMetrics:
    def __init__(self, trainer: Trainer, totals: Totals) -> None:
        self._totals, self._all = totals, _found_in(trainer) if job.workers() > 1 else {}
        self._updates: dict[str, int] = {}  # of each, as the batch began
        self._trained: set[str] = set()  # those that a training batch has updated
        self._at_start: dict[str, float] = {}  # what they had at its first batch since the others' were added
        self._added: dict[str, float] | None = None  # what they had when the totals last heard

    def before_batch(self) -> None:
        self._updates = {name: each.update_count for name, each in self._all.items()}
        if self._added is None:
            self._at_start = self._added = self._sums()

    def whole(self) -> dict[str, Metric]:
        """Those that can be added up. One that keeps every prediction cannot."""
        found, room = {}, _MOST_SUMS
        for name, each in ((name, self._all[name]) for name in sorted(self._trained)):
            is_sums = all(reduce is dim_zero_sum for reduce in each._reductions.values())
            if is_sums and (size := sum(getattr(each, state).numel() for state in each._reductions)) <= room:
                found[name], room = each, room - size
        return found

    def _states(self) -> Iterator[tuple[Metric, str, list[str]]]:
        for name, each in self.whole().items():
            for state in each._reductions:
                yield each, state, [f"{n} {state} {name}" for n in range(getattr(each, state).numel())]

    def _sums(self) -> dict[str, float]:
        sums: dict[str, float] = {}
        for each, state, keys in self._states():
            sums.update(zip(keys, getattr(each, state).flatten().tolist(), strict=True))
        return {key: value for key, value in sums.items() if math.isfinite(value)}

    def add_to_totals(self) -> None:
        if self._added is not None:
            self._trained |= {name for name, count in self._updates.items() if self._all[name].update_count > count}
            now = self._sums()
            self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
            self._added = self._added | now

    def add_other_workers(self) -> None:
        """Wherever the workers meet, since the script may read them there, and reset them."""
        added, self._added, others = self._added or {}, None, self._totals.take(is_element)
        self._trained |= self._all.keys() & {key.split(" ", 2)[-1] for key, value in others.items() if value}
        for key, value in added.items():
            others[key] = others.get(key, 0) - value + self._at_start.get(key, 0)
        for each, state, keys in self._states():
            own, more = getattr(each, state), torch.tensor([others.get(key, 0) for key in keys], dtype=torch.float64)
            if more.any():
                setattr(each, state, own + more.view_as(own).to(own))
                each._computed, each._update_count = None, max(each._update_count, 1)
        if job.rank() == 0 and (partial := sorted(self._trained - self.whole().keys())):
            warn(
                f"in training, {', '.join(partial)} is measured on worker 0's batches alone, since it is not kept as a"
                " few sums. For all of the data, measure it in validation"
            )

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        before = [(each, state, copy.deepcopy(getattr(each, state))) for each, state, _ in self._states()]
        yield
        for each, state, value in before:
            setattr(each, state, value)
