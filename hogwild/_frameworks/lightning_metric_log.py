"""A worker's own states of the gathered torchmetrics, kept on the server so that they outlive its restart.

The log is a series of entries, each with its length before it. The first has whole states, and the rest what changed.
"""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.totals import Totals
from hogwild.protocol.payload import padded
from hogwild.worker import job
from hogwild.worker.warn import failing_the_job

COUNT = "_update_count"
State = dict[str, Any]

_NAME, _LEAST_ROOM = "torchmetrics", 1 << 20


def _copied(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone(), value)


def state_of(metric: Metric) -> State:
    """It stays as it is when the metric is updated or reset."""
    return {name: _copied(getattr(metric, name)) for name in (*metric._reductions, COUNT)}


def _outline(metric: Metric) -> State:
    """Updates only add to a list, so its length is enough to find what has changed."""
    values = {name: getattr(metric, name) for name in (*metric._reductions, COUNT)}
    return {name: len(each) if isinstance(each, list) else _copied(each) for name, each in values.items()}


def _change(before: Any, now: Any) -> tuple[Any, Any]:
    """Where a state has changed, and its values there. That is an index to a list, or flat ones, or None for all."""
    if isinstance(now, list) and isinstance(before, int) and before <= len(now):
        return before, _copied(now[before:])
    if torch.is_tensor(now) and torch.is_tensor(before) and (now.shape, now.dtype) == (before.shape, before.dtype):
        where = (now != before.to(now.device)).flatten().nonzero().flatten()
        return where, now.detach().flatten()[where]
    return None, _copied(now)


def _changed(before: Any, where: Any, values: Any) -> Any:
    if isinstance(where, int):
        before[where:] = values
        return before
    return values if where is None else before.put_(where, values)


class Logged(NamedTuple):
    gatherings: int  # that the job had made by then
    states: dict[str, State]


class MetricLog:
    """It is sent just ahead of the totals, so that a restart counts the same batches in both."""

    def __init__(self, totals: Totals) -> None:
        self._totals, totals.before_note = totals, self.send
        self._outlines: dict[str, State] = {}
        self._gatherings, self._unsent = -1, list[bytes]()
        self._length = self._room = 0  # the bytes on the server; and those that it may gain before it starts again

    def add(self, metrics: Mapping[str, Metric], gatherings: int) -> None:
        if starts_again := bool(metrics) and (gatherings != self._gatherings or self._room < 0):
            self._gatherings, self._outlines, self._unsent, self._length = gatherings, {}, [], 0
        changes = {}
        for name, metric in metrics.items():
            if (before := self._outlines.get(name, {})).get(COUNT) != metric.update_count:
                before = before if before.get(COUNT, 0) < metric.update_count else {}  # or else it has been reset
                self._outlines[name] = _outline(metric)
                changes[name] = {key: _change(before.get(key), getattr(metric, key)) for key in self._outlines[name]}
        if changes:
            torch.save((barriers.stage, gatherings, changes), file := io.BytesIO())
            size = padded(file.tell())
            self._unsent.append(size.to_bytes(8, "little") + file.getvalue().ljust(size, b"\0"))
            self._room = max(2 * size, _LEAST_ROOM) if starts_again else self._room - size

    def send(self) -> None:
        if self._unsent:
            content, self._unsent = b"".join(self._unsent), []
            self._length, at = self._length + len(content), self._length
            if barriers.set_value(_NAME, content, at) != self._length:  # the server has lost the rest
                self._room = -1
            self._totals.log_of = barriers.job_name

    def read(self) -> Logged | None:
        """What this worker had logged in this fit, before its restart."""
        content, found = io.BytesIO(barriers.get_value(_NAME, job.rank())), None
        if not content.getbuffer() and self._totals.log_of == barriers.job_name:
            raise failing_the_job(
                f"worker {job.rank()} has been restarted, and the server has lost its part of the training metrics"
                " that keep every prediction. Start the job again: they then cover the batches from there on"
            )
        while (size := int.from_bytes(content.read(8), "little")) and len(entry := content.read(size)) == size:
            stage, gatherings, changes = torch.load(io.BytesIO(entry), "cpu", weights_only=True)
            if stage != barriers.stage:
                return None
            found = found or Logged(gatherings, {})
            for name, change in changes.items():
                state = found.states.get(name, {})
                found.states[name] = {key: _changed(state.get(key), *each) for key, each in change.items()}
        return found
