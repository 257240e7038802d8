"""Prometheus metrics at /metrics and a health check at /health, when asked for."""

import contextlib
import http.server
import itertools
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from hogwild.protocol import address
from hogwild.protocol.errors import HogwildError

Status = dict[str, Any]

_MOST_CLIENTS = 8
_COUNTERS = {
    "pushes": ("version", "Pushes applied."),
    "rejected": ("rejected", "Pushes refused as invalid."),
    "dropped": ("dropped", "Pushes dropped as too stale."),
}
_PROGRESS = {
    "epoch": ("epoch", "The job's epoch, from 0."),
    "epoch_batches": ("batches", "Batches in this epoch."),
    "epoch_batches_done": ("done", "Those that have been applied."),
    "epoch_seconds_left": ("seconds_left", "At the recent rate."),
    "batches_per_second": ("rate", "The recent rate of all workers."),
}
_TABLE_FIGURES: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str]] = {
    "rows": (GaugeMetricFamily, "Rows of a table on this server."),
    "bytes": (GaugeMetricFamily, "Its weights, optimizer state and index."),
    "evictions": (CounterMetricFamily, "Rows evicted from it."),
    "turned_away": (CounterMetricFamily, "New ids that got no row, since memory was full."),
    "unknown": (GaugeMetricFamily, "The share of its recent ids that had no row."),
}


class _Collector:
    def __init__(self, status: Status) -> None:
        self._server, self._models = status["server"], status["models"]

    def collect(self) -> Iterator[Metric]:
        models = self._models.items()
        for name, (key, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"hogwild_{name}", text, labels=["model"])
            for model, info in models:
                counter.add_metric([model], info[key])
            yield counter
        workers = GaugeMetricFamily("hogwild_workers", "Workers present.", labels=["model"])
        partial = GaugeMetricFamily("hogwild_partial_pushes", "Pushes left partly applied.", labels=["model"])
        memory = GaugeMetricFamily("hogwild_model_bytes", "Weights and optimizer state.", labels=["model"])
        staleness = HistogramMetricFamily("hogwild_staleness", "Pushes missed by each push.", labels=["model"])
        pushing = GaugeMetricFamily("hogwild_workers_pushing", "As staleness=auto measures it.", labels=["model"])
        share = GaugeMetricFamily("hogwild_lr_factor", "The share of the learning rate in effect.", labels=["model"])
        level = GaugeMetricFamily("hogwild_workers_level", "Whether fast ones wait, for unlike data.", labels=["model"])
        reported = GaugeMetricFamily("hogwild_reported", "Mean of the last 100 reports.", labels=["model", "name"])
        counted = CounterMetricFamily("hogwild_counted", "Counted by the workers.", labels=["model", "name"])
        for model, info in models:
            workers.add_metric([model], len(info["workers"]))
            partial.add_metric([model], info["partial"])
            memory.add_metric([model], info["bytes"])
            counts = list(itertools.accumulate(info["staleness"]["histogram"]))
            bounds = [*(str(2**bucket - 1) for bucket in range(len(counts) - 1)), "+Inf"]
            staleness.add_metric([model], list(zip(bounds, counts, strict=True)), info["staleness"]["sum"])
            if "rate" in info["staleness"]:
                pushing.add_metric([model], info["staleness"]["workers"])
                share.add_metric([model], info["staleness"]["rate"])
            level.add_metric([model], bool(info["staleness"]["level"]))
            for name, metric in info["metrics"].items():
                reported.add_metric([model, name], metric["mean"])
            for name, count in info["counters"].items():
                counted.add_metric([model, name], count)
        yield from (workers, partial, memory, staleness, pushing, share, level, reported, counted)
        yield from self._workers()
        yield from self._readers()
        yield from self._progress()
        yield from self._tables()
        failing = self._server["checkpoint_error"] is not None
        yield GaugeMetricFamily("hogwild_checkpoint_failing", "Whether the last save failed.", failing)
        yield GaugeMetricFamily("hogwild_errors", "Those that status shows.", len(self._server["errors"]))
        if (age := self._server["checkpoint_age"]) is not None:
            yield GaugeMetricFamily("hogwild_checkpoint_age_seconds", "Since the last checkpoint.", age)

    def _workers(self) -> Iterator[Metric]:
        labels = ["model", "worker"]
        names = GaugeMetricFamily("hogwild_worker_info", "Its host, process and rank.", labels=[*labels, "label"])
        rates = GaugeMetricFamily("hogwild_worker_pushes_per_second", "Recent rate.", labels=labels)
        norms = GaugeMetricFamily("hogwild_worker_gradient_norm", "As status shows it.", labels=labels)
        reported = GaugeMetricFamily("hogwild_worker_reported", "Mean of its last 100.", labels=[*labels, "name"])
        for model, info in self._models.items():
            for worker in info["workers"]:
                whose = [model, str(worker["number"])]
                names.add_metric([*whose, worker["label"]], 1)
                rates.add_metric(whose, worker["rate"])
                if (norm := worker["gradient_norm"]) is not None:
                    norms.add_metric(whose, norm)
                for name, metric in worker["metrics"].items():
                    reported.add_metric([*whose, name], metric["mean"])
        yield from (names, rates, norms, reported)

    def _readers(self) -> Iterator[Metric]:
        figures = {"lag": ("lag", "Pushes that it lacks."), "age_seconds": ("age", "Since its last refresh began.")}
        for name, (key, text) in figures.items():
            family = GaugeMetricFamily(f"hogwild_reader_{name}", text, labels=["model", "reader", "label"])
            for model, info in self._models.items():
                for reader in info["readers"]:
                    family.add_metric([model, str(reader["id"]), reader["label"]], reader[key])
            yield family

    def _progress(self) -> Iterator[Metric]:
        for name, (key, text) in _PROGRESS.items():
            family = GaugeMetricFamily(f"hogwild_{name}", text, labels=["model"])
            for model, info in self._models.items():
                if (value := (info["progress"] or {}).get(key)) is not None:
                    family.add_metric([model], value)
            yield family

    def _tables(self) -> Iterator[Metric]:
        for key, (kind, text) in _TABLE_FIGURES.items():
            family = kind(f"hogwild_table_{key}", text, labels=["model", "table"])
            for model, info in self._models.items():
                for table, figures in info["tables"].items():
                    if figures[key] is not None:
                        family.add_metric([model, table], figures[key])
            yield family


class _Server(http.server.ThreadingHTTPServer):
    """Serves only a few at once, so that its clients cannot take the descriptors and threads that training needs."""

    def __init__(self, host: str, port: int, handler: type[http.server.BaseHTTPRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), handler)
        self._clients: list[Any] = []
        bound = str(self.server_address[0])
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{self.server_address[1]}"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients = [*(client for client in self._clients if client.fileno() >= 0), request]
        if len(self._clients) > _MOST_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # else its client has gone
            super().handle_error(request, client_address)


def serve(bind: str, insecure: bool, status: Callable[[], Status]) -> _Server:
    """`status` raises TimeoutError if the server's loop is stuck, which is what /health reports."""
    host, port = address.host_and_port(address.parse(f"127.0.0.1:{bind}" if bind.isdigit() else bind, binding=True))
    if not insecure and host != "localhost" and not address.is_local(f"tcp://{host}:{port}"):
        raise HogwildError(
            f"the secret does not cover --metrics, and other machines could reach {bind}: pass --insecure"
        )

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path not in ("/metrics", "/health"):
                return self._send(404, b"try /metrics or /health\n")
            try:
                current = status()
            except TimeoutError:
                return self._send(503, b"not responding\n")
            if path == "/health":
                return self._send(200, b"ok\n")
            registry = CollectorRegistry()
            registry.register(_Collector(current))
            return self._send(200, generate_latest(registry))

        def _send(self, code: int, body: bytes) -> None:
            self.send_response(code)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        server = _Server(host.replace("*", ""), port, Handler)
    except OSError as error:
        raise HogwildError(f"cannot serve metrics on {bind}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(0.1,), name="hogwild-metrics", daemon=True).start()
    return server
