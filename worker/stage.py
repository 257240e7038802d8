"""Tells `hogwild run` how far this worker has got, so that it restarts only those that have training left."""

import ast
import atexit
import contextlib
import itertools
import linecache
import os
import sys
import traceback
from pathlib import Path
from types import CodeType

VARIABLE = "HOGWILD_STAGE_FILE"
TRAINING, FINISHED = "training", "finished"
REQUEUED = "requeued"  # written by a launcher that has itself been restarted

_Stack = list[tuple[CodeType, int]]  # with line numbers, outermost first

_file = os.environ.get(VARIABLE)
_last_step: _Stack = []
_samples = itertools.count()


def read(file: str | Path | None) -> str:
    """Empty if the worker has made no optimizer."""
    with contextlib.suppress(FileNotFoundError):
        return Path(file).read_text() if file else ""
    return ""


# Whether a restarted worker's predecessor may have made an optimizer. With no file there is no telling.
may_have_joined_before = not _file or bool(read(_file))


def scratch_folder() -> str | None:
    """One that the launcher removes, even after a kill."""
    return os.path.dirname(_file) if _file and os.path.exists(_file) else None


def note(stage: str) -> None:
    if _file:
        with contextlib.suppress(OSError):  # the launcher is gone
            Path(draft := f"{_file}.{os.getpid()}").write_text(stage)
            os.replace(draft, _file)


def note_step() -> None:
    """Remembers, now and then, where the script calls `step()`."""
    if _file and ((sample := next(_samples)) < 16 or not sample % 16):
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
