"""A model's counters, metrics and notes: all that the server offers for coordinating a run."""

import math
import statistics
from collections.abc import Container

import msgspec

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, RejectedError
from hogwild.protocol.messages import Metric, Rank0, Report

_WINDOW = 100
_NAMES_A_WORKER = 32  # so that the status of thousands of workers fits in a reply


class Series(msgspec.Struct):
    recent: list[float]
    count: int

    def after(self, values: list[float]) -> "Series":
        return Series((self.recent + values)[-_WINDOW:], self.count + len(values))

    def summary(self) -> Metric:
        return Metric(self.recent[-1], mean(self.recent), self.count)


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
    rank_0: Rank0 | None = None

    def after(self, report: Report) -> "Reports":
        counters, metrics = dict(self.counters), dict(self.metrics)
        for name, amount in report.counts.items():
            counters[name] = min(counters.get(name, 0) + amount, 1 << 62)
        for name, values in report.metrics.items():
            if not all(map(math.isfinite, values)):
                raise RejectedError(f"metric {name!r} is NaN or infinite; nothing was recorded")
            if values:
                metrics[name] = metrics.get(name, Series([], 0)).after(values)
        notes = self.notes | report.notes
        if len(counters) + len(metrics) + len(notes) > limits.REPORT_NAMES:
            raise LimitError(
                f"a model is limited to {limits.REPORT_NAMES} differently named metrics, counters and notes"
            )
        return Reports(counters, metrics, notes, report.worker, report.seq, self.rank_0)

    def summary(self) -> dict[str, Metric]:
        return {name: series.summary() for name, series in self.metrics.items()}


class WorkerMetrics:
    """What each worker has reported to this server. That only serves to find a bad one, so it is not saved."""

    def __init__(self) -> None:
        self._by_worker: dict[int, dict[str, Series]] = {}

    def note(self, report: Report, known: Container[int]) -> None:
        """`known` are the workers that have not left."""
        if report.worker not in self._by_worker:
            self._by_worker = {worker: each for worker, each in self._by_worker.items() if worker in known}
        own = self._by_worker.setdefault(report.worker, {})
        for name, values in report.metrics.items():
            if values and (name in own or len(own) < _NAMES_A_WORKER):
                own[name] = own.get(name, Series([], 0)).after(values)

    def of(self, worker: int) -> dict[str, dict[str, float]]:
        own = self._by_worker.get(worker, {})
        return {name: msgspec.structs.asdict(series.summary()) for name, series in own.items()}
