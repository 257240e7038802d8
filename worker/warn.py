"""Warnings that point at the user's own line."""

import itertools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType

from hogwild.protocol.errors import HogwildError, HogwildWarning
from hogwild.worker import worker_status

_LIBRARIES = {"hogwild", "torch", "lightning", "transformers", "accelerate", "peft", "safetensors"}


def is_a_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def warn(text: str) -> None:
    """From one of our own threads, it points at the line that the main thread has reached."""
    frames = sys._current_frames()  # noqa: SLF001 (documented)
    threads = threading.get_ident(), threading.main_thread().ident
    for frame, line in itertools.chain(*(traceback.walk_stack(frames[each]) for each in threads if each in frames)):
        if not is_a_library(frame):
            module, registry = (
                str(frame.f_globals.get("__name__")),
                frame.f_globals.setdefault("__warningregistry__", {}),
            )
            return warnings.warn_explicit(text, HogwildWarning, frame.f_code.co_filename, line, module, registry)
    return warnings.warn_explicit(text, HogwildWarning, os.path.basename(sys.argv[0]), 0, "__main__")  # at exit


def failing_the_job(text: str) -> HogwildError:
    """Returns the error to raise. The launcher is told, since a restart would only hide it."""
    worker_status.note(worker_status.FAILED)
    return HogwildError(text)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
