"""Where a launched worker's output goes: to the launcher's own, under its rank, and to its log."""

import contextlib
import functools
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import IO

_REDRAW_SECONDS = 5.0
_lock = threading.Lock()
_open_privately = functools.partial(os.open, mode=0o600)


def say(text: str) -> None:
    with _lock, contextlib.suppress(OSError, ValueError):
        print(f"hogwild: {text}", file=sys.stderr, flush=True)


class Output:
    def __init__(self, rank: int, folder: Path | None) -> None:
        self._rank = rank
        self._log = folder / f"worker-{rank}.log" if folder else None

    def note(self, text: str) -> None:
        """In the log only."""
        self._keep(f"hogwild: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    def _keep(self, line: str) -> None:
        if log := self._log:
            try:
                with open(log, "a", encoding="utf-8", errors="backslashreplace", opener=_open_privately) as file:
                    print(line, file=file)
            except OSError as error:  # training matters more than its log
                self._log = None
                say(f"stopped writing {log}: {error.strerror}")

    def relay(self, source: IO[bytes], stream: str) -> None:
        """A progress bar redraws its line many times a second, so most of those drawings are skipped."""
        drawn_at, skipped = -math.inf, ""
        with open(source.fileno(), errors="replace", newline="", closefd=False) as lines:
            for line in lines:
                if not line.endswith("\r"):
                    self._write(line.rstrip("\r\n") or skipped, stream)
                    skipped = ""
                elif text := line.removesuffix("\r").rstrip():
                    skipped = text
                    if time.monotonic() > drawn_at + _REDRAW_SECONDS:
                        self._write(text, stream)
                        drawn_at, skipped = time.monotonic(), ""
        if skipped:
            self._write(skipped, stream)
        source.close()

    def _write(self, line: str, stream: str) -> None:
        self._keep(line)
        with _lock, contextlib.suppress(OSError, ValueError):
            print(f"[{self._rank}] {line}", file=getattr(sys, stream), flush=True)
