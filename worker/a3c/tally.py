"""A worker's share of the run's global counts, and the decision to end the run."""

import math
import time
from collections import defaultdict
from typing import Any

from hogwild.worker.a3c.settings import Settings, UsageError, from_json, to_json

SETTINGS_NOTE = "a3c"
SOLVED_NOTE = "a3c_solved_with"
WINDOW = 100  # episodes in the server's running mean
_SECONDS_BETWEEN_REPORTS = 0.05


class Tally:
    def __init__(self, optimizer: Any, settings: Settings) -> None:
        self._optimizer, self._settings = optimizer, settings
        self._unreported_steps = 0
        self._unreported: dict[str, list[float]] = defaultdict(list)
        self._report()
        note = self._progress.notes.get(SETTINGS_NOTE)
        self.earlier_settings = from_json(note) if note else None
        if self.earlier_settings:
            running = self.earlier_settings.env
            if running.rpartition(":")[2] != settings.env.rpartition(":")[2]:  # hosts' paths may differ
                raise UsageError(f"that model is learning {running}, not {settings.env}: choose another --name")
        if not self._progress.stopped:
            self._report({SETTINGS_NOTE: to_json(settings), SOLVED_NOTE: ""})

    @property
    def steps(self) -> int:
        """Steps by all workers, as far as this one knows."""
        return self._progress.counters.get("steps", 0) + self._unreported_steps

    def add(self, steps: int, episodes: list[tuple[int, float, int]], latest: dict[str, float]) -> None:
        self._unreported_steps += steps
        for _, episode_return, length in episodes:
            self._unreported["episode_return"].append(episode_return)
            self._unreported["episode_length"].append(length)
        self._unreported.update({name: [value] for name, value in latest.items()})
        if time.monotonic() >= self._next_report or self.steps >= self._settings.steps:
            lost = SETTINGS_NOTE not in self._progress.notes  # if the server went back to an early checkpoint
            self._report({SETTINGS_NOTE: to_json(self._settings)} if lost else None)

    def finished(self) -> bool:
        """Whether the run is over. If this worker is the first to see that, it tells the rest."""
        if self._progress.stopped:
            return True
        returns, target = self._progress.metrics.get("episode_return"), self._settings.target_return
        mean = returns.mean if returns and returns.count >= WINDOW else -math.inf
        if target is not None and mean >= target:
            # Noted, because the other workers' last episodes may yet nudge the mean back under the target.
            self._report({SOLVED_NOTE: repr(mean)})
        elif self.steps < self._settings.steps:
            return False
        self._optimizer.stop()
        return True

    def _report(self, notes: dict[str, str] | None = None) -> None:
        counts = {"steps": self._unreported_steps}
        self._progress = self._optimizer.report_progress(counts=counts, metrics=self._unreported, notes=notes)
        self._unreported_steps = 0
        self._unreported.clear()
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
