"""Asks a job's server how the job is going, in a thread, so that a slow or dead server cannot stall supervision."""

import threading
from collections.abc import Callable

_PAUSE_SECONDS = 0.25
_LAST_CALL_SECONDS = 10


class Watching:
    def __init__(self, watch: Callable[[], None]) -> None:
        self._watch, self._ending = watch, threading.Event()
        self._calls_again = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="hogwild-watch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._watch()
            while not self._ending.wait(_PAUSE_SECONDS):
                self._watch()
            if self._calls_again:
                self._watch()
        except Exception as error:
            self._error = error

    def check(self) -> None:
        """Raises what `watch` has raised."""
        if error := self._error:
            raise error

    def end(self, calls_again: bool = False) -> None:
        """One more call sees how the job ended."""
        if not self._ending.is_set():
            self._calls_again = calls_again
            self._ending.set()
            self._thread.join(_LAST_CALL_SECONDS)
