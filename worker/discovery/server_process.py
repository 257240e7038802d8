"""A server as a child of this process."""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from hogwild.protocol import run_record
from hogwild.protocol.errors import HogwildError
from hogwild.worker import exit_status, job

_READY = "hogwild: ready at "
HANDOVER_SECONDS = 600  # the longest that a restarted job waits while its last server saves
_START_SECONDS = HANDOVER_SECONDS + 600  # a first start compiles the kernels, and a restore reads the whole checkpoint
_RESTARTS = 5
_HEALTHY_SECONDS = 60  # after running this long, its restarts are counted from zero

before_stopping: list[Callable[[str], None]] = []  # each is given the address of a server that is about to be closed


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs `main()` in a module of this very package, whatever the working folder holds."""
    root = str(Path(sys.modules["hogwild"].__path__[0]).parent)
    start = f"import sys; sys.path.append({root!r}); from {module} import main; sys.exit(main())"
    return [sys.executable, "-P", "-c", start, *arguments]


def _print(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed stderr must not end the supervision
        print(line, file=sys.stderr, flush=True)


def _private_folder() -> Path:
    short = len(os.fsencode(tempfile.gettempdir())) < 70  # a socket's path is limited
    return Path(tempfile.mkdtemp(prefix="hogwild-", dir=None if short else "/tmp")).resolve()


class Server:
    """Runs a server until `close()` or the end of this process, and restarts it if it is killed.

    It listens on a socket that only this user can reach, unless `bind` says otherwise. With `dir` it
    saves checkpoints there and resumes from them.
    """

    address: str

    def __init__(
        self, dir: str | os.PathLike[str] | None = None, *, bind: str | None = None, _flags: Sequence[str] = (),
        _say: Callable[[str], None] = _print, _start: dict[str, Any] | None = None,
    ) -> None:  # fmt: skip
        self._say = _say
        if bind is None and (here := job.current()).rank:
            _say(
                f"hogwild: worker {here.rank} of {here.workers}, under {here.launcher}, starts a server of its own."
                " What it trains there is not shared with the other workers"
            )
        self._scratch = _private_folder()
        self.address = bind or f"ipc://{self._scratch}/socket"
        self._flags = [f"--dir={Path(dir).absolute() if dir is not None else self._scratch}", *_flags]
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._serving: subprocess.Popen[str] | None = None
        self._closing = False
        self._failure: str | None = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="hogwild-server", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)
        if not self._started.wait(_START_SECONDS):
            self._closing = True
            raise HogwildError(f"the server was not ready after {_START_SECONDS} s")
        if self._failure:
            self.close()
        if dir is not None:
            run_record.add_start(Path(dir), _start or run_record.start_of_this_process())

    def _supervise(self) -> None:
        restarts = 0
        try:
            while True:
                began = time.monotonic()
                code, last_words = self._run_once()
                restarts = 1 if time.monotonic() - began > _HEALTHY_SECONDS else restarts + 1
                if code >= 0 or restarts > _RESTARTS:
                    if code:
                        self._failure = last_words if code > 0 else f"the server died {restarts} times in a row"
                    return
                self._say(f"hogwild: the server was killed by signal {-code}; restarting it")
        except OSError as error:
            self._failure = f"cannot start a server: {error}"
        finally:
            self._started.set()

    def _run_once(self) -> tuple[int, str]:
        flags = [f"--bind={self.address}", f"--scratch={self._scratch}", f"--parent={self._owner}", *self._flags]
        last_words = "the server exited without a word"
        with subprocess.Popen(
            python_command("hogwild._cli", "serve", *flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for its owner, who stops the workers first
        ) as process:
            assert process.stdout
            for line in process.stdout:
                if line.startswith(_READY):
                    with self._lock:
                        self.address, self._serving = line.removeprefix(_READY).rstrip("\n"), process
                        if self._closing:
                            process.terminate()
                    self._started.set()
                elif line.startswith("hogwild: error: "):
                    last_words = line.removeprefix("hogwild: error: ").strip()
                else:
                    self._say(line.rstrip("\n"))
        with self._lock:
            self._serving = None
        return process.returncode, last_words

    @property
    def _running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Stops the server once it has saved. Raises if it could not."""
        if os.getpid() != self._owner:
            return
        atexit.unregister(self._close_at_exit)
        for call in before_stopping if self._serving else ():
            call(self.address)
        with self._lock:
            self._closing = True
            if self._serving:
                self._serving.terminate()
        self._thread.join()
        shutil.rmtree(self._scratch, ignore_errors=True)
        failure, self._failure = self._failure, None
        if failure:
            raise HogwildError(failure)

    def _close_at_exit(self) -> None:
        with exit_status.failing_on_error():
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
