"""Runs a server and a set of worker processes as one job."""

import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hogwild._launch.early_compile import compiling_early
from hogwild._launch.failures import RESTARTS, USAGE_ERROR, Ending, Tracebacks
from hogwild._launch.output import Output
from hogwild._launch.servers import has_stopped, serving
from hogwild._launch.terminal import say
from hogwild._launch.watching import Watching
from hogwild.protocol import run_record
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.folders import make_folder, make_private
from hogwild.worker import job, worker_status

_GRACE_SECONDS, _SENDING_SECONDS = 5, 120

# Outlives a killed launcher just long enough to end its workers, and their children with them, and to tidy up.
_KEEPER = """
import os, shutil, signal, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class _Keeper:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hogwild-status-"))
        command = [sys.executable, "-I", "-S", "-c", _KEEPER, str(self.folder)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def toggle(self, group: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        self._process.communicate()


class _Worker:
    def __init__(
        self, command: Sequence[str], rank: int, environment: dict[str, str], keeper: _Keeper, output: Output
    ) -> None:
        self.rank, self.restarts = rank, 0
        self._command, self._environment, self._keeper, self.output = command, environment, keeper, output
        self.start()

    @property
    def status(self) -> str:
        return worker_status.read(self._environment[worker_status.VARIABLE])

    def note_end(self, has_failed: bool) -> None:
        worker_status.note_end(self._environment[worker_status.VARIABLE], self.rank, has_failed)

    def tell(self, event: str) -> None:
        say(f"worker {self.rank} {event}")
        self.output.note(f"worker {self.rank} {event}")

    def start(self) -> None:
        self.output.note(f"starting worker {self.rank}")
        worker_status.forget_exception(self._environment[worker_status.VARIABLE])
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
            threading.Thread(target=self.output.relay, args=(getattr(self.process, name), name), daemon=True)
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
    numbers = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) is signal.SIG_DFL)]
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def part_of_job(address: str | None) -> job.Job:
    """This launcher, as one of the copies that another has started. Those that share a server are one job."""
    outer = job.current()
    part = outer if address and outer.launcher != "hogwild run" and outer.workers > 1 else job.Job()
    return dataclasses.replace(part, id=part.id or secrets.token_hex(8))


def launch(
    command: Sequence[str],
    workers: int,
    *,
    address: str | None = None,
    bind: str | None = None,
    shards: int = 1,
    directory: Path | None = None,
    name: str | None = None,
    part: job.Job | None = None,
    restarts: int = RESTARTS,
    retries_errors: bool = False,
    threads: int | None = None,
    watch: Callable[[str, bool], None] | None = None,
    server_flags: Sequence[str] = (),
    raises_again: bool = False,
) -> int:
    """Returns 0 once every worker has, else the code of the first to fail for good, or 128 + a signal.

    `watch` is called a few times a second, in a thread, with the address and whether the job shares its batches. With
    `raises_again`, the caller raises the exception of a worker that exits with code 2, so its traceback is not shown.
    """
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise ValueError(f"the number of workers must be at least 1, got {workers!r}")
    part = part or part_of_job(address)
    environment = os.environ | {
        "HOGWILD_WORKERS": str(part.workers * workers),
        "HOGWILD_JOB": part.id,
        job.NAME_VARIABLE: name or job.default_name(),
        "PYTHONUNBUFFERED": "1",
    }
    environment.pop(run_record.VARIABLE, None)
    start = run_record.start_of_this_process(job=part.id, workers=part.workers * workers)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # with a thread a core each, workers stall one another
        if threads or "OMP_NUM_THREADS" not in os.environ:
            environment[variable] = str(threads or max(len(os.sched_getaffinity(0)) // workers, 1))
    with _signals_noted() as signals, contextlib.ExitStack() as cleanup:
        if not address:  # the workers of a server on another machine need few of these kernels
            cleanup.enter_context(compiling_early(command))
        servers = [] if address else cleanup.enter_context(serving(shards, directory, bind, server_flags, start))
        environment["HOGWILD_ADDRESS"] = address = address or ",".join(each.address for each in servers)
        if logs := directory and directory / "logs":
            make_folder(logs.parent)
            make_private(logs)
            if not servers:
                run_record.add_start(logs.parent, start)
                environment[run_record.VARIABLE] = str(logs.parent.absolute())
        keeper = _Keeper()
        cleanup.callback(keeper.close)

        watching = Watching(lambda: watch(address, worker_status.any_is_sharing(keeper.folder))) if watch else None

        def check() -> None:
            for server in filter(has_stopped, servers):
                server.close()
                raise HogwildError("the server was stopped while workers were running")
            if watching:
                watching.check()

        running: list[_Worker] = []
        code = None
        try:
            for number in range(0 if signals else workers):
                rank = part.rank * workers + number
                (file := keeper.folder / str(rank)).touch()
                own = {"HOGWILD_RANK": str(rank), "HOGWILD_LOCAL_RANK": str(number), worker_status.VARIABLE: str(file)}
                running.append(_Worker(command, rank, environment | own, keeper, Output(rank, logs)))
            started = list(running)
            code = _supervise(running, restarts, retries_errors, raises_again, signals, check)
        finally:
            _stop(running)
            _tell_of_other_tracebacks(running, code is not None and not signals, logs)
            if watching:
                watching.end(calls_again=code is not None and not any(map(has_stopped, servers)))
        if watching:
            watching.check()
        if code == 0:
            _tell_of_loners(started)
        return code


def _supervise(
    running: list[_Worker], restarts: int, retries_errors: bool, raises_again: bool, signals: list[int],
    check: Callable[[], None],
) -> int:  # fmt: skip
    """Follows the table in `failures`."""
    tracebacks, failed_late = Tracebacks(), 0
    while running and not signals:
        check()
        for worker in list(running):
            if not worker.ended():
                if worker.output.held_seconds:
                    tracebacks.show_if_handled(worker.output, worker.status)
                continue
            running.remove(worker)
            ending = Ending(worker.finish(), worker.status)
            if raises_again and ending.code == USAGE_ERROR:
                worker.output.take_held()
            elif ending.code:
                tracebacks.show(worker.rank, worker.output)
            else:
                worker.output.show_held()
            if ending.status == worker_status.FAILED:
                worker.tell("has failed; stopping the run")
                return 1
            if ending.code == 0 or ending.status == worker_status.FINISHED:
                worker.note_end(has_failed=ending.code != 0)
            if ending.code == 0:
                continue
            if ending.status == worker_status.FINISHED:
                worker.tell(f"{ending} after it had closed its optimizers, so it is not restarted")
                failed_late = failed_late or ending.code
            elif ending.code == USAGE_ERROR:
                return ending.code  # it has said why
            elif worker.restarts >= restarts or not (ending.is_kill or retries_errors):
                worker.tell(f"{ending}; stopping the run")
                return ending.code
            else:
                worker.restarts += 1
                worker.tell(f"{ending}; restarting it ({worker.restarts} of {restarts})")
                worker.start()
                running.append(worker)
        time.sleep(0.02)
    return 128 + signals[0] if signals else failed_late


def _tell_of_other_tracebacks(stopped: list[_Worker], cause_is_shown: bool, logs: Path | None) -> None:
    if not cause_is_shown:
        tracebacks = Tracebacks()
        for worker in stopped:
            tracebacks.show(worker.rank, worker.output)
    elif ranks := [str(worker.rank) for worker in stopped if worker.output.take_held()]:
        say(f"worker(s) {', '.join(ranks)} also raised" + (f"; see {logs}" if logs else ""))


def _tell_of_loners(workers: list[_Worker]) -> None:
    loners = [worker.rank for worker in workers if not worker.status]
    if len(loners) == len(workers):
        say(
            "no worker joined the server, since none made a hogwild optimizer. Whatever each trained, it trained alone."
            " Replace torch's optimizer with hogwild's, or use HogwildStrategy or hogwild.transformers.Trainer"
        )
    elif loners:
        say(f"worker(s) {', '.join(map(str, loners))} made no hogwild optimizer, and so never joined the server")


def _stop(running: list[_Worker]) -> None:
    for worker in running:
        worker.signal(signal.SIGTERM)
    began = time.monotonic()
    for worker in running:
        while not worker.ended():
            if time.monotonic() - began > (
                _SENDING_SECONDS if worker.status == worker_status.SENDING else _GRACE_SECONDS
            ):
                break
            time.sleep(0.02)
    for worker in running:
        worker.finish()
