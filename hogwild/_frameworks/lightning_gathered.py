"""Joins the workers' states of torchmetrics that are not a few sums, such as AUROC's predictions. All wait for that."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.lightning_metric_log import COUNT, MetricLog, State, state_of
from hogwild._frameworks.totals import Totals
from hogwild.worker import job


def set_state(metric: Metric, state: State) -> None:
    for name, value in tree_map_only(torch.Tensor, lambda each: each.to(metric.device), state).items():
        setattr(metric, name, value)
    metric._computed = None


def _joined(metric: Metric, states: list[State]) -> State:
    """As torchmetrics joins them under DDP."""
    joined: State = {COUNT: sum(each[COUNT] for each in states)}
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
    def __init__(self, totals: Totals) -> None:
        self._own: dict[str, tuple[Metric, State, int]] = {}  # each with the count of updates that it was given
        self._gatherings, self._were_reset = 0, set[str]()  # since the last
        self._log = MetricLog(totals)
        self._earlier = self._log.read() if job.current().restarted else None

    def resume(self, metrics: Mapping[str, Metric]) -> None:
        """Once a restarted worker is back where it was, after any hooks that may reset them."""
        if self._earlier and self._earlier.gatherings == self._gatherings:
            self._take_earlier(metrics)

    def _take_earlier(self, metrics: Mapping[str, Metric]) -> None:
        assert self._earlier
        for name in self._earlier.states.keys() & metrics.keys():
            set_state(metrics[name], self._earlier.states[name])
        self._earlier = None

    def log(self, metrics: Mapping[str, Metric]) -> None:
        if not self._earlier:
            self._log.add(metrics, self._gatherings)

    def gather(self, metrics: Mapping[str, Metric]) -> set[str]:
        """Returns the names of those that now have any batch."""
        self.keep_only_own(metrics)
        self.resume(metrics)
        self.log(metrics)
        self._log.send()
        torch.save({name: state_of(each) for name, each in metrics.items()}, file := io.BytesIO())
        values = barriers.all_gather(file.getvalue())
        offered = {rank: torch.load(io.BytesIO(each), "cpu", weights_only=True) for rank, each in values.items()}
        self._gatherings, self._were_reset = self._gatherings + 1, set()
        for name, metric in metrics.items():
            if states := [each[name] for each in offered.values() if each.get(name, {}).get(COUNT)]:
                own = offered.get(job.rank(), {}).get(name) or state_of(metric)
                set_state(metric, states[0] if len(states) == 1 else _joined(metric, states))
                self._own[name] = metric, own, metric.update_count
        return set(self._own)

    def _reset_since(self) -> set[str]:
        return self._were_reset | {name for name, (each, _, count) in self._own.items() if each.update_count != count}

    def keep_only_own(self, metrics: Mapping[str, Metric]) -> None:
        """Or a metric that the script does not reset would have the others' batches again at the next gathering."""
        for name, (metric, own, count) in self._own.items():
            if metric.update_count == count and metrics.get(name) is metric:
                set_state(metric, own)
            else:
                self._were_reset.add(name)
        self._own = {}

    def state_dict(self) -> dict[str, Any]:
        return {"gatherings": self._gatherings, "reset": sorted(self._reset_since())}

    def load_state_dict(self, saved: dict[str, Any], metrics: Mapping[str, Metric]) -> None:
        self._gatherings, self._were_reset = saved["gatherings"], set(saved["reset"])
        if self._earlier and self._earlier.gatherings < self._gatherings:  # so it has missed the hooks after that one
            self._take_earlier({name: each for name, each in metrics.items() if name not in self._were_reset})
