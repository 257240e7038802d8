"""What torchmetrics' `MetricTracker` and `MinMaxMetric` remember of earlier epochs, for a restarted worker."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricTracker, MinMaxMetric

Named = Iterable[tuple[str, nn.Module]]


class Computed(Metric):
    """Takes the place of an earlier epoch's metric, whose state may be too large for a bookmark."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value, self._update_count = value, 1

    def update(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("this MetricTracker has been restored after a restart: call increment() before update()")

    def compute(self) -> Any:
        return self._value


def _value_of(part: nn.Module) -> Any:
    has_batches = any(each.update_count for each in part.modules() if isinstance(each, Metric))
    return part.compute() if has_batches else None  # type: ignore[operator]


def state_dict(modules: Named, in_training: Collection[str]) -> dict[str, Any]:
    """A tracker's last metric is left out while it is `in_training`, since it has only some workers' batches."""
    saved: dict[str, Any] = {}
    for name, each in modules:
        if isinstance(each, MinMaxMetric):
            saved[name] = each.min_val, each.max_val
        elif isinstance(each, MetricTracker) and (parts := list(each)[1:]):
            is_partial = any(other.startswith(f"{name}.") for other in in_training)
            saved[name] = [*map(_value_of, parts[:-1]), None if is_partial else _value_of(parts[-1])]
    return saved


def load_state_dict(modules: Named, saved: dict[str, Any]) -> None:
    for name, each in [(name, each) for name, each in modules if name in saved]:
        if isinstance(each, MinMaxMetric):
            each.min_val, each.max_val = saved[name]
        elif isinstance(each, MetricTracker):
            own = list(each)[1:]
            earlier = saved[name][: max(len(saved[name]) - len(own), 0)]
            for key in list(each._modules)[1:]:
                del each._modules[key]
            each.extend(copy.deepcopy(each._base_metric) if value is None else Computed(value) for value in earlier)
            each.extend(own)
            each._increment_called = True
