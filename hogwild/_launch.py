"""Runs a server and a set of worker processes as one job."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from hogwild.protocol.errors import HogwildError
from hogwild.worker.discovery.server_process import Server

_USAGE_ERROR = 2  # a worker that exits with this would only do so again
_GRACE_SECONDS = 5
_WATCH_SECONDS = 0.25
_output_lock = threading.Lock()

# Outlives a killed launcher just long enough to end its workers, and their children with them.
_KEEPER = """
import os, signal, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""


def new_run_folder(label: str) -> Path:
    safe = "".join(character if character.isalnum() or character in "-_" else "_" for character in label)
    stem, number = f"{safe}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    while True:
        folder = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
        else:
            return folder


def _say(text: str) -> None:
    with _output_lock:
        print(f"hogwild: {text}", file=sys.stderr, flush=True)


def _relay(source: IO[bytes], stream: str, prefix: str) -> None:
    with open(source.fileno(), errors="replace", closefd=False) as lines:  # a progress bar's \r ends a line too
        for line in lines:
            with _output_lock, contextlib.suppress(OSError, ValueError):
                print(prefix + line.rstrip("\n"), file=getattr(sys, stream), flush=True)
    source.close()


class _Keeper:
    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _KEEPER]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def toggle(self, group: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        self._process.communicate()


class _Worker:
    def __init__(self, command: Sequence[str], rank: int, environment: dict[str, str], keeper: _Keeper) -> None:
        self.rank, self.restarts = rank, 0
        self._command, self._keeper = command, keeper
        self._environment = environment | {"HOGWILD_RANK": str(rank)}
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            env=self._environment | {"HOGWILD_RESTARTS": str(self.restarts)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._keeper.toggle(self.process.pid)
        self._relays = [
            threading.Thread(target=_relay, args=(getattr(self.process, name), name, f"[{self.rank}] "), daemon=True)
            for name in ("stdout", "stderr")
        ]
        for relay in self._relays:
            relay.start()

    def ended(self) -> bool:
        """Leaves it unreaped, so that its group's id cannot pass to a stranger before `finish`."""
        return os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def finish(self) -> int:
        self.signal(signal.SIGKILL)
        self._keeper.toggle(self.process.pid)
        code = self.process.wait()
        for relay in self._relays:
            relay.join(_GRACE_SECONDS)
        return code


@contextlib.contextmanager
def _signals_noted() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def launch(
    command: Sequence[str],
    workers: int,
    *,
    address: str | None = None,
    directory: Path | None = None,
    restarts: int = 3,
    threads: int | None = None,
    watch: Callable[[str], None] | None = None,
    server_flags: Sequence[str] = (),
) -> int:
    """Returns 0 once every worker has, else the code of the first to fail for good, or 128 + a signal."""
    if workers < 1:
        raise ValueError(f"the number of workers must be at least 1, got {workers}")
    environment = os.environ | {"HOGWILD_WORKERS": str(workers), "PYTHONUNBUFFERED": "1"}
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # with a thread a core each, workers stall one another
        if threads or "OMP_NUM_THREADS" not in os.environ:
            environment[name] = str(threads or max(len(os.sched_getaffinity(0)) // workers, 1))
    with _signals_noted() as signals, contextlib.ExitStack() as cleanup:
        server = None if address else cleanup.enter_context(Server(directory, _flags=server_flags))
        environment["HOGWILD_ADDRESS"] = address = server.address if server else str(address)
        keeper = _Keeper()
        cleanup.callback(keeper.close)
        running: list[_Worker] = []
        try:
            for rank in range(0 if signals else workers):
                running.append(_Worker(command, rank, environment, keeper))
            code = _supervise(running, restarts, signals, server, lambda: watch(address) if watch else None)
        finally:
            _stop(running)
        if watch and not _has_stopped(server):
            watch(address)
        return code


def _has_stopped(server: Server | None) -> bool:
    return server is not None and not server._running  # noqa: SLF001 (ours, but hidden from users)


def _supervise(
    running: list[_Worker], restarts: int, signals: list[int], server: Server | None, watch: Callable[[], None]
) -> int:
    watch_at = 0.0
    while running and not signals:
        if server and _has_stopped(server):
            server.close()
            raise HogwildError("the server was stopped while workers were running")
        for worker in [worker for worker in running if worker.ended()]:
            running.remove(worker)
            if (code := worker.finish()) == 0:
                continue
            how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            if code == _USAGE_ERROR:
                return code  # it has said why
            if worker.restarts >= restarts:
                _say(f"worker {worker.rank} {how}; stopping the run")
                return code if code > 0 else 128 - code
            worker.restarts += 1
            _say(f"worker {worker.rank} {how}; restarting it ({worker.restarts} of {restarts})")
            worker.start()
            running.append(worker)
        if time.monotonic() > watch_at:
            watch()
            watch_at = time.monotonic() + _WATCH_SECONDS
        time.sleep(0.02)
    return 128 + signals[0] if signals else 0


def _stop(running: list[_Worker]) -> None:
    for worker in running:
        worker.signal(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while not all(worker.ended() for worker in running) and time.monotonic() < deadline:
        time.sleep(0.02)
    for worker in running:
        worker.finish()
