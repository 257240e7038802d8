"""A model's counters, metrics and notes: all that the server offers for coordinating a run."""

import math
import statistics

import msgspec

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, RejectedError
from hogwild.protocol.messages import Metric, Report

_WINDOW = 100


class Series(msgspec.Struct):
    recent: list[float]
    count: int


def mean(values: list[float]) -> float:
    """The result is finite if the values are, even if their sum overflows."""
    total = sum(values)
    return total / len(values) if math.isfinite(total) else statistics.mean(values)


class Reports(msgspec.Struct):
    counters: dict[str, int] = msgspec.field(default_factory=dict)
    metrics: dict[str, Series] = msgspec.field(default_factory=dict)
    notes: dict[str, str] = msgspec.field(default_factory=dict)
    # The last report. It is stored with its effects, so that a retry after a crash is not counted twice.
    worker: int = 0
    seq: int = 0

    def after(self, report: Report) -> "Reports":
        counters, metrics = dict(self.counters), dict(self.metrics)
        for name, amount in report.counts.items():
            counters[name] = min(counters.get(name, 0) + amount, 1 << 62)
        for name, values in report.metrics.items():
            if not all(map(math.isfinite, values)):
                raise RejectedError(f"metric {name!r} is NaN or infinite; nothing was recorded")
            if values:
                old = metrics.get(name) or Series([], 0)
                metrics[name] = Series((old.recent + values)[-_WINDOW:], old.count + len(values))
        notes = self.notes | report.notes
        if len(counters) + len(metrics) + len(notes) > limits.REPORT_NAMES:
            raise LimitError(
                f"a model is limited to {limits.REPORT_NAMES} differently named metrics, counters and notes"
            )
        return Reports(counters, metrics, notes, report.worker, report.seq)

    def summary(self) -> dict[str, Metric]:
        return {
            name: Metric(series.recent[-1], mean(series.recent), series.count) for name, series in self.metrics.items()
        }
