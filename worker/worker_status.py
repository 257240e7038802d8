"""Tells `hogwild run` how far this worker has got, so that it restarts only those that have training left."""

import ast
import atexit
import contextlib
import linecache
import os
import sys
import threading
import traceback
from pathlib import Path
from types import CodeType

VARIABLE = "HOGWILD_STATUS_FILE"
TRAINING, SENDING, FINISHED = "training", "sending its last steps", "finished"
FAILED = "failed"  # the job's result would be wrong, whatever this worker exits with, and a restart would hide that
OWN_THREAD = "hogwild-exchange"  # whose stack says nothing of the script

_Stack = list[tuple[CodeType, int]]  # with line numbers, outermost first

_file = os.environ.get(VARIABLE)
_last_step: _Stack = []


def read(file: str | Path | None) -> str:
    """Empty if the worker has made no optimizer."""
    with contextlib.suppress(FileNotFoundError):
        return Path(file).read_text() if file else ""
    return ""


def count(event: str) -> int:
    """How often a line of text has been counted by this worker's processes, with this time. 0 with no launcher."""
    if not scratch_folder():
        return 0
    with open(f"{_file}.events", "a+b") as file:
        file.write(line := f"{event}\n".encode())
        file.seek(0)
        return file.readlines().count(line)


def scratch_folder() -> str | None:
    """One that the launcher removes, even after a kill."""
    return os.path.dirname(_file) if _file and os.path.exists(_file) else None


def note(status: str) -> None:
    if _file and read(_file) != FAILED:
        with contextlib.suppress(OSError):  # the launcher is gone
            Path(draft := f"{_file}.{os.getpid()}").write_text(status)
            os.replace(draft, _file)


def note_step() -> None:
    """Remembers where the script calls `step()`."""
    if _file and threading.current_thread().name != OWN_THREAD:
        _last_step[:] = reversed([(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())])  # noqa: SLF001


@atexit.register
def _note_failure() -> None:
    """Many scripts never close their optimizer. Such a one has finished if it failed below its training loop."""
    if _last_step and hasattr(sys, "last_traceback"):
        failure = [(frame.f_code, line) for frame, line in traceback.walk_tb(sys.last_traceback)]
        for (code, stepped), (failed_in, failed) in zip(_last_step, failure, strict=False):
            if code is not failed_in or not (source := "".join(linecache.getlines(code.co_filename, {}))):
                continue
            if _in_one_loop(source, stepped, failed):
                return note(TRAINING)
            if stepped != failed:
                return note(FINISHED) if failed > stepped else None


def _in_one_loop(source: str, *lines: int) -> bool:
    with contextlib.suppress(SyntaxError):  # the file has been edited since
        loops = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For | ast.While))
        return any(all(loop.lineno <= line <= (loop.end_lineno or 0) for line in lines) for loop in loops)
    return False
