"""TensorBoard event files, under `tensorboard/` in the run's folder."""

import collections
import contextlib
import math
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hogwild.engine import layout as at
from hogwild.protocol.folders import make_private
from hogwild.server.background import Failures, started_pool
from hogwild.server.model import ServedModel
from hogwild.server.reports import mean
from hogwild.server.workers import Session

_POINTS_A_FLUSH = 200  # for each metric; any more are subsampled
_SAMPLE_SECONDS = 5
# tensorboardX loads each of these if it is installed. Scalars need none, and torch alone takes about 200 MB.
_UNWANTED = ("torch", "boto3", "google.cloud", "comet_ml")

_Point = tuple[float, int, float]  # time, step, value


@contextlib.contextmanager
def _as_if_not_installed(modules: Iterable[str]) -> Iterator[None]:
    hidden: dict[str, Any] = {name: None for name in modules if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def _step(model: ServedModel) -> int:
    return model.reports.counters.get("steps") or model.shared.version


def _worker_prefix(model: ServedModel, session: Session) -> str:
    """As `hogwild status` names it."""
    return f"worker {session.slot.record[at.NUMBER]} {model.workers.label(session.slot)}/"


class EventFiles:
    def __init__(self, directory: Path | None, failures: Failures) -> None:
        self._directory, self._failures = directory, failures
        self._points: dict[str, list[_Point]] = collections.defaultdict(list)
        self._sampled: dict[str, tuple[float, int, int]] = {}
        self._workers_sampled = weakref.WeakKeyDictionary[Session, tuple[float, int]]()  # when, and its pushes by then
        self._thread = started_pool(1, "hogwild-events")
        self._writer: Any = None
        self._path = Path()
        self._start: int | None = None  # the writing thread's copy of the attribute below
        self._starts_at: int | None = None

    def start_over(self, models: Iterable[ServedModel]) -> None:
        """Has TensorBoard hide the steps that are about to be repeated. It would hide those of every model."""
        self._flush()
        self._starts_at = max((_step(model) + 1 for model in models), default=0)

    def note_report(self, model: ServedModel, session: Session, metrics: dict[str, list[float]]) -> None:
        self._note(model, metrics)
        if model.shared.words[at.JOINS] > 1:  # a lone worker's are the model's
            self._note(model, metrics, _worker_prefix(model, session))
        self._sample_worker(model, session)

    def _sample_worker(self, model: ServedModel, session: Session, last: bool = False) -> None:
        sampled_at, pushes = self._workers_sampled.get(session, (-math.inf, 0))
        if session.slot.pushes == pushes or not (last or time.monotonic() - sampled_at >= _SAMPLE_SECONDS):
            return
        worker = model.workers.describe(session)
        if has_rate := bool(worker["rate"] or pushes):  # a worker has none until the tick after its first push
            self._workers_sampled[session] = time.monotonic(), worker["pushes"]
        norm = worker["gradient_norm"]
        figures = {"server/pushes_per_second": [worker["rate"]] if has_rate else []}
        self._note(
            model, figures | {"server/gradient_norm": [] if norm is None else [norm]}, _worker_prefix(model, session)
        )

    def _note(self, model: ServedModel, metrics: dict[str, list[float]], whose: str = "") -> None:
        if self._directory and metrics:
            step = _step(model)
            prefix = "" if model.name == "default" else f"{model.name}/"
            for name, values in metrics.items():
                if values:
                    self._points[prefix + whose + name].append((time.time(), step, mean(values)))

    def tick(self, models: Iterable[ServedModel], last: bool = False) -> None:
        for model in models:
            for session in model.workers.sessions.values() if self._directory else ():
                self._sample_worker(model, session, last)
            now = time.monotonic(), model.shared.version, model.shared.words[at.ALL_STALENESS]
            before = self._sampled.setdefault(model.name, now)
            seconds, pushes, staleness = (new - old for new, old in zip(now, before, strict=True))
            if seconds >= _SAMPLE_SECONDS or last:
                self._sampled[model.name] = now
                if pushes > 0:
                    rates = {"server/pushes_per_second": [pushes / seconds], "server/staleness": [staleness / pushes]}
                    if model.policy.paced:
                        rates["server/lr_factor"] = [model.shared.pace()[1]]
                    self._note(model, rates)
        self._flush()

    def _flush(self) -> None:
        if self._points:
            self._thread.submit(self._write, self._points, self._starts_at)
            self._points, self._starts_at = collections.defaultdict(list), None

    def _write(self, points: dict[str, list[_Point]], start: int | None) -> None:
        self._start = start if start is not None else self._start
        with self._failures.noted("writing TensorBoard events"):
            # Imported here, so that it does not delay a restart. Its SummaryWriter would rewrite users' names.
            with _as_if_not_installed(_UNWANTED):
                from tensorboardX import RecordWriter
                from tensorboardX.proto.event_pb2 import Event, SessionLog
                from tensorboardX.proto.summary_pb2 import Summary

            assert self._directory
            writer, self._writer, events = self._writer, None, []  # after a failure, the next try has a new file
            if writer is None or not self._path.exists():
                self._path = self._directory.absolute() / f"tensorboard/events.out.tfevents.{time.time():.6f}.hogwild"
                make_private(self._path.parent)
                writer = RecordWriter(str(self._path))
                events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
            if self._start is not None:
                began = SessionLog(status=SessionLog.START)
                events.append(Event(wall_time=time.time(), step=self._start, session_log=began))
            for tag, series in points.items():
                for when, step, value in series[:: len(series) // _POINTS_A_FLUSH + 1]:
                    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                    events.append(Event(wall_time=when, step=step, summary=summary))
            for event in events:
                writer.write(event.SerializeToString())
            writer.flush()
            self._writer, self._start = writer, None

    def close(self, models: Iterable[ServedModel]) -> None:
        self.tick(models, last=True)
        self._thread.shutdown()
