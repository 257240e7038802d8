"""Adds the other workers' batches to the torchmetrics that training updates.

Those that are a few sums go through the totals, which need no wait and outlive a worker. The rest are gathered.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric, MetricTracker, MinMaxMetric
from torchmetrics.utilities.data import dim_zero_sum

from hogwild._frameworks import lightning_metric_history as history
from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.bookmarks import Holders
from hogwild._frameworks.lightning_gathered import GatheredMetrics, set_state
from hogwild._frameworks.lightning_metric_log import COUNT, state_of
from hogwild._frameworks.totals import Totals

# Names in bookmarks.
TORCHMETRICS, GATHERINGS, HISTORY = "the torchmetrics", "the gatherings", "the torchmetrics' earlier epochs"
_MOST_SUMS = 256  # so that the totals fit in a note


def is_element(key: str) -> bool:
    """In the totals, the key of a state's element is its index, the state's name and the metric's."""
    return key[:1].isdecimal()


def _modules_in(trainer: Trainer) -> list[tuple[str, nn.Module]]:
    modules = list(trainer.lightning_module.named_modules())
    owners = [*modules, *((type(each).__name__, each) for each in trainer.callbacks)]
    for path, owner in ((path, owner) for path, owner in owners if not isinstance(owner, Metric)):
        for name, value in vars(owner).items():
            parts = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
            for key, each in value.items() if isinstance(value, dict) and name != "_modules" else parts:
                if isinstance(each, nn.Module):
                    modules += each.named_modules(prefix=f"{path}.{name}.{key}".strip("."))
    return modules


def _found_in(trainer: Trainer) -> dict[str, Metric]:
    modules = _modules_in(trainer)
    for path, tracker in [(path, each) for path, each in modules if isinstance(each, MetricTracker)]:
        # It has one for each epoch. The earlier ones are whole, and must stay as they are.
        modules = [(name, each) for name, each in modules if not name.startswith(f"{path}.")]
        modules += tracker[-1].named_modules(prefix=f"{path}.last") if tracker.n_steps else ()
    first_names = {id(each): name for name, each in reversed(modules)}
    return {name: each for name, each in modules if isinstance(each, Metric) and first_names[id(each)] == name}


class TorchMetrics:
    def __init__(self, trainer: Trainer, totals: Totals) -> None:
        self._trainer, self._totals, self._all = trainer, totals, dict[str, Metric]()
        self._find()
        self._updates: dict[str, int] = {}  # of each, as the batch began
        self._trained: set[str] = set()  # those that a training batch has updated, and that are a few sums
        self._at_start: dict[str, float] = {}  # what they had at its first batch since the others' were added
        self._whole_states: dict[str, Any] = {}  # the same, for a bookmark
        self._added: dict[str, float] | None = None  # what they had when the totals last heard
        self._gathered, self._with_batches = GatheredMetrics(totals), set[str]()

    def _find(self) -> None:
        """A `MetricTracker` makes new ones for each epoch."""
        self._all = _found_in(self._trainer) if self._totals.are_kept else {}
        self._marked = self._totals.marked()
        self._with_history: list[tuple[str, nn.Module]] | None = None

    def before_batch(self) -> None:
        if self._added is None:
            self._find()
        self._gathered.keep_only_own(self._all)
        if not self._totals.is_muted:
            self._gathered.resume(self._all)
        self._gathered.log(self._to_gather())  # to see any reset
        self._updates = {name: each.update_count for name, each in self._all.items()}
        if self._added is None:
            self._at_start = self._added = self._sums()
            self._whole_states = self._states_as_lists()

    def whole(self) -> dict[str, Metric]:
        """Those that have every worker's batches, after `add_other_workers`."""
        return self._summed() | {name: self._all[name] for name in self._with_batches}

    def _to_gather(self) -> dict[str, Metric]:
        return {name: self._all[name] for name in sorted(self._marked & self._all.keys())}

    def _summed(self) -> dict[str, Metric]:
        return {name: self._all[name] for name in sorted((self._trained - self._marked) & self._all.keys())}

    def _note_trained(self, name: str) -> None:
        metrics = [self._all[name], *self._summed().values()]
        is_sums = all(reduce is dim_zero_sum for reduce in metrics[0]._reductions.values())
        if (
            is_sums
            and sum(getattr(each, state).numel() for each in metrics for state in each._reductions) <= _MOST_SUMS
        ):
            self._trained.add(name)
        else:
            self._totals.mark(name)
            self._marked.add(name)

    def _states(self) -> Iterator[tuple[Metric, str, list[str]]]:
        for name, each in self._summed().items():
            for state in each._reductions:
                yield each, state, [f"{n} {state} {name}" for n in range(getattr(each, state).numel())]

    def _sums(self) -> dict[str, float]:
        sums: dict[str, float] = {}
        for each, state, keys in self._states():
            sums.update(zip(keys, getattr(each, state).flatten().tolist(), strict=True))
        return {key: value for key, value in sums.items() if math.isfinite(value)}

    def add_to_totals(self) -> None:
        if self._added is not None:
            for name, count in self._updates.items():
                if self._all[name].update_count > count and name not in self._trained and name not in self._marked:
                    self._note_trained(name)
            self._gathered.log(self._to_gather())
            now = self._sums()
            self._totals.add({key: value - self._added.get(key, 0) for key, value in now.items()})
            self._added = self._added | now

    def add_other_workers(self) -> None:
        """Wherever the workers meet, since the script may read them there, and reset them."""
        self._find()
        added, self._added, others = self._added or {}, None, self._totals.take(is_element)
        self._trained |= self._all.keys() & {key.split(" ", 2)[-1] for key, value in others.items() if value}
        for key, value in added.items():
            others[key] = others.get(key, 0) - value + self._at_start.get(key, 0)
        for each, state, keys in self._states():
            own, more = getattr(each, state), torch.tensor([others.get(key, 0) for key in keys], dtype=torch.float64)
            if more.any():
                setattr(each, state, own + more.view_as(own).to(own))
                each._computed, each._update_count = None, max(each._update_count, 1)
        self._with_batches = set()
        if (metrics := self._to_gather()) and barriers.is_at_a_meeting:
            self._with_batches = self._gathered.gather(metrics)

    def holders(self) -> Holders:
        return {
            TORCHMETRICS: (self._state_dict, self._load_state_dict),
            GATHERINGS: (self._gathered.state_dict, self._load_gatherings),
            # Last, so that those two find none of the earlier epochs' metrics.
            HISTORY: (self._history, lambda saved: history.load_state_dict(_modules_in(self._trainer), saved)),
        }

    def _history(self) -> dict[str, Any]:
        if self._with_history is None:  # this may be called for every batch
            found = _modules_in(self._trainer) if self._totals.are_kept else []
            self._with_history = [each for each in found if isinstance(each[1], MetricTracker | MinMaxMetric)]
        return history.state_dict(self._with_history, () if self._added is None else self._trained | self._marked)

    def _load_gatherings(self, saved: dict[str, Any]) -> None:
        self._find()
        self._gathered.load_state_dict(saved, self._all)

    def _states_as_lists(self) -> dict[str, Any]:
        states = {name: state_of(each) for name, each in self._summed().items()}
        return tree_map_only(torch.Tensor, torch.Tensor.tolist, states)  # type: ignore[no-any-return]

    def _state_dict(self) -> dict[str, Any]:
        """Of those that are sums, as when they last had every worker's, for one that has skipped or lost batches."""
        return self._states_as_lists() if self._added is None else self._whole_states

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        if self._added is not None:  # it has had batches since then
            return
        self._find()
        for name in saved.keys() & self._all.keys():
            metric, count = self._all[name], saved[name].pop(COUNT)
            state = {key: getattr(metric, key).new_tensor(value) for key, value in saved[name].items()}
            set_state(metric, state | {COUNT: count})
            self._trained.add(name)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        before = [(each, state_of(each)) for each in self.whole().values()]
        yield
        for each, state in before:
            set_state(each, state)
