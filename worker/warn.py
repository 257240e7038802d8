"""Warnings that point at the user's own line."""

import itertools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence

from hogwild.protocol.errors import HogwildError, HogwildWarning
from hogwild.worker import worker_status

_LIBRARIES = {
    "hogwild", "torch", "lightning", "transformers", "accelerate", "contextlib", "functools", "threading", "weakref",
}  # fmt: skip


def warn(text: str) -> None:
    """From one of our own threads, it points at the line that the main thread has reached."""
    frames = sys._current_frames()  # noqa: SLF001 (documented)
    threads = threading.get_ident(), threading.main_thread().ident
    for frame, line in itertools.chain(*(traceback.walk_stack(frames[each]) for each in threads if each in frames)):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _LIBRARIES:
            registry = frame.f_globals.setdefault("__warningregistry__", {})
            return warnings.warn_explicit(text, HogwildWarning, frame.f_code.co_filename, line, module, registry)
    return warnings.warn_explicit(text, HogwildWarning, os.path.basename(sys.argv[0]), 0, "__main__")  # at exit


def failing_the_job(text: str) -> HogwildError:
    """Returns the error to raise. The launcher is told, since a restart would only hide it."""
    worker_status.note(worker_status.FAILED)
    return HogwildError(text)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
