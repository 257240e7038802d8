"""The launcher's stdout and stderr: whole lines from any thread, and one live line that stays below them."""

import contextlib
import os
import stat
import sys
import threading

_ERASE = "\r\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # a line that had wrapped could not be erased

_lock = threading.Lock()
_live = ""


def say(text: str) -> None:
    write(f"hogwild: {text}")


def write(line: str, stream: str = "stderr") -> None:
    with _lock:
        if _live:
            _send(_ERASE)
        _send(f"{line}\n", stream)
        if _live:
            _send(_live)


def can_show_live_line() -> bool:
    """Not if stdout is a pipe, since its reader, such as `tee`, may write to the same terminal at any moment."""
    try:
        is_piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
        return sys.stderr.isatty() and not is_piped and os.environ.get("TERM") != "dumb"
    except (OSError, ValueError, AttributeError):  # one is closed, or is not a file
        return False


def set_live_line(text: str) -> None:
    """With no text, removes it."""
    global _live
    with _lock:
        if _live or text:
            _live = text and f"{_NO_WRAP}{text}{_WRAP}"
            _send(_ERASE + _live)


def _send(text: str, stream: str = "stderr") -> None:
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", file=getattr(sys, stream), flush=True)
