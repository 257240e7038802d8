"""TensorBoard event files, under `tensorboard/` in the run's folder."""

import collections
import concurrent.futures
import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hogwild.engine import layout as at
from hogwild.server.model import ServedModel

log = logging.getLogger("hogwild")

_POINTS_A_FLUSH = 200  # a metric; past that they are thinned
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


class EventFiles:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._points: dict[str, list[_Point]] = collections.defaultdict(list)
        self._sampled: dict[str, tuple[float, int, int]] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "hogwild-events")
        self._writer: Any = None

    def note(self, model: ServedModel, metrics: dict[str, list[float]]) -> None:
        if self._directory and metrics:
            step = model.reports.counters.get("steps") or model.shared.version
            prefix = "" if model.name == "default" else f"{model.name}/"
            for name, values in metrics.items():
                if values:
                    self._points[prefix + name].append((time.time(), step, sum(values) / len(values)))

    def tick(self, models: Iterable[ServedModel], last: bool = False) -> None:
        for model in models:
            now = time.monotonic(), model.shared.version, model.shared.words[at.ALL_STALENESS]
            before = self._sampled.setdefault(model.name, now)
            seconds, pushes, staleness = (new - old for new, old in zip(now, before, strict=True))
            if seconds >= _SAMPLE_SECONDS or last:
                self._sampled[model.name] = now
                if pushes > 0:
                    rates = {"server/pushes_per_second": [pushes / seconds], "server/staleness": [staleness / pushes]}
                    if model.policy.paced:
                        rates["server/lr_factor"] = [model.shared.pace()[1]]
                    self.note(model, rates)
        if self._points:
            self._thread.submit(self._write, self._points)
            self._points = collections.defaultdict(list)

    def _write(self, points: dict[str, list[_Point]]) -> None:
        if self._directory is None:
            return
        try:
            # Imported here, so that it does not delay a restart. Its SummaryWriter would rewrite users' names.
            with _as_if_not_installed(_UNWANTED):
                from tensorboardX import RecordWriter
                from tensorboardX.proto.event_pb2 import Event
                from tensorboardX.proto.summary_pb2 import Summary

            if self._writer is None:
                folder = self._directory / "tensorboard"
                folder.mkdir(exist_ok=True)
                self._writer = RecordWriter(str(folder.absolute() / f"events.out.tfevents.{time.time():.6f}.hogwild"))
                self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for tag, series in points.items():
                for when, step, value in series[:: len(series) // _POINTS_A_FLUSH + 1]:
                    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                    self._writer.write(Event(wall_time=when, step=step, summary=summary).SerializeToString())
            self._writer.flush()
        except Exception as error:  # training matters more than its charts
            log.warning("stopped writing TensorBoard events: %s", error)
            self._directory = None

    def close(self, models: Iterable[ServedModel]) -> None:
        self.tick(models, last=True)
        self._thread.shutdown()
