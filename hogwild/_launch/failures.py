"""What follows when a launched worker ends, and which of the workers' tracebacks the terminal shows.

| a worker | then |
| --- | --- |
| has set the status `FAILED`, or exits with code 2 | the run ends |
| fails in any way after it has closed its optimizers | the others go on, and the run then fails |
| is ended by a signal: a kill, the kernel's when memory runs out, or a crash in native code | it is restarted |
| raises, or exits with another code than 0 | the run ends, unless `retries_errors` |
"""

import dataclasses
import signal

from hogwild._launch.output import Output
from hogwild._launch.terminal import say
from hogwild.worker import worker_status

USAGE_ERROR = 2  # a worker that exits with this would only do so again
RESTARTS = 3
# A worker that lives this long after a traceback has handled that exception, unless it says that it is exiting.
_HANDLED_SECONDS, _EXITING_SECONDS = 5, 120


@dataclasses.dataclass(frozen=True)
class Ending:
    returncode: int  # as `subprocess` gives it
    status: str

    @property
    def code(self) -> int:
        """As a shell gives it."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    @property
    def is_kill(self) -> bool:
        """A wrapper such as `sh` or `uv run` exits with 128 + the signal. A crash after an exception is no kill."""
        return self.code - 128 in signal.valid_signals() and self.status != worker_status.RAISED

    def __str__(self) -> str:
        if self.returncode >= 0 and not self.is_kill:
            return f"exited with code {self.code}"
        number = self.code - 128
        cause = "which the kernel also sends when memory runs out" if number == signal.SIGKILL else None
        return f"was killed by signal {number} ({cause or signal.strsignal(number)})"


class Tracebacks:
    """Shows a traceback for only one of the workers that raise at the same line."""

    def __init__(self) -> None:
        self._shown: dict[str, int] = {}  # a rank, by where it raised

    def show(self, rank: int, output: Output) -> None:
        place = output.raised_at
        if place and (first := self._shown.setdefault(place, rank)) != rank:
            output.take_held()
            say(f"worker {rank} raised at the same line as worker {first}")
        else:
            output.show_held()

    @staticmethod
    def show_if_handled(output: Output, status: str) -> None:
        if output.held_seconds > (_EXITING_SECONDS if status == worker_status.RAISED else _HANDLED_SECONDS):
            output.show_held()
