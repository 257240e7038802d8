"""Where a launched worker's output goes: to the launcher's terminal, under its rank, and to its log.

A bug usually reaches every worker at once. So a worker's stderr is held back from the start of a traceback, until the
launcher knows whether that is the one to show.
"""

import functools
import math
import os
import re
import threading
import time
from pathlib import Path
from typing import IO

from hogwild._launch import terminal

_REDRAW_SECONDS = 5.0
_MOST_HELD_LINES = 10_000
_HEADING = "Traceback (most recent call last)"
_FRAME = re.compile(r'(?:\[rank\d+\]:)?[ |]+(File ".+", line \d+)')  # a SyntaxError has one, and no heading
_open_privately = functools.partial(os.open, mode=0o600)


class Output:
    def __init__(self, rank: int, folder: Path | None) -> None:
        self._rank = rank
        self._log = folder / f"worker-{rank}.log" if folder else None
        self._lock = threading.RLock()
        self._held: list[str] = []
        self._held_at = 0.0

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
                terminal.say(f"stopped writing {log}: {error.strerror}")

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
        with self._lock:
            if stream == "stderr" and (self._held or _HEADING in line or _FRAME.match(line)):
                self._held_at = self._held_at if self._held else time.monotonic()
                self._held.append(line)
                if len(self._held) > _MOST_HELD_LINES:
                    self.show_held()
            else:
                terminal.write(f"[{self._rank}] {line}", stream)

    @property
    def held_seconds(self) -> float:
        """For how long a traceback has been held back. Zero if none is."""
        return time.monotonic() - self._held_at if self._held else 0.0

    @property
    def raised_at(self) -> str:
        """The file and line where the last traceback that is held back ends, if there is one."""
        with self._lock:
            return next((found[1] for line in reversed(self._held) if (found := _FRAME.match(line))), "")

    def show_held(self) -> None:
        with self._lock:
            if lines := self.take_held():
                terminal.write("\n".join(f"[{self._rank}] {line}" for line in lines), "stderr")

    def take_held(self) -> list[str]:
        with self._lock:
            lines, self._held = self._held, []
        return lines
