"""Joins the workers' states of torchmetrics that are not a few sums, such as AUROC's predictions. All wait for that."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from hogwild._frameworks.barriers import barriers
from hogwild.worker import job

_COUNT = "_update_count"
_State = dict[str, Any]


def state_of(metric: Metric) -> _State:
    """It stays as it is when the metric is updated or reset."""
    values = {name: getattr(metric, name) for name in (*metric._reductions, _COUNT)}
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone(), values)  # type: ignore[no-any-return]


def set_state(metric: Metric, state: _State) -> None:
    for name, value in tree_map_only(torch.Tensor, lambda each: each.to(metric.device), state).items():
        setattr(metric, name, value)
    metric._computed = None


def _joined(metric: Metric, states: list[_State]) -> _State:
    """As torchmetrics joins them under DDP."""
    joined: _State = {_COUNT: sum(each[_COUNT] for each in states)}
    for name, reduce in metric._reductions.items():
        values = [each[name] for each in states]
        if isinstance(values[0], list):
            joined[name] = [item for each in values for item in each]
        elif reduce is dim_zero_cat:
            joined[name] = dim_zero_cat(values)
        else:
            joined[name] = reduce(torch.stack(values)) if reduce else torch.stack(values)
    return joined


class GatheredMetrics:
    def __init__(self) -> None:
        self._own: list[tuple[Metric, _State, int]] = []  # each with the count of updates that it was given

    def gather(self, metrics: Mapping[str, Metric]) -> set[str]:
        """Returns the names of those that now have any batch."""
        self.keep_only_own()
        torch.save({name: state_of(each) for name, each in metrics.items()}, file := io.BytesIO())
        values = barriers.all_gather(file.getvalue())
        offered = {rank: torch.load(io.BytesIO(each), "cpu", weights_only=True) for rank, each in values.items()}
        found = set()
        for name, metric in metrics.items():
            if states := [each[name] for each in offered.values() if each.get(name, {}).get(_COUNT)]:
                own = offered.get(job.rank(), {}).get(name) or state_of(metric)
                set_state(metric, states[0] if len(states) == 1 else _joined(metric, states))
                self._own.append((metric, own, metric.update_count))
                found.add(name)
        return found

    def keep_only_own(self) -> None:
        """Or a metric that the script does not reset would have the others' batches again at the next gathering."""
        for metric, own, count in self._own:
            if metric.update_count == count:
                set_state(metric, own)
        self._own = []
