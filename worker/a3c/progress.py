"""Watching a run from outside: a live bar on a terminal, plain lines in a log, and a curve on disk."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hogwild.protocol.errors import HogwildError
from hogwild.worker.a3c.settings import Settings, preset
from hogwild.worker.a3c.tally import SOLVED_NOTE, WINDOW
from hogwild.worker.client.queries import status

_SECONDS_BETWEEN_LINES = 5.0


@dataclass
class Result:
    """Where a run stands. Steps and episodes are those of all workers, and include any resumed from."""

    steps: int = 0
    episodes: int = 0
    mean_return: float | None = None  # of the last 100 episodes
    solved: bool = False
    seconds: float = 0.0  # since the launch
    training_seconds: float = 0.0  # since the first worker joined
    steps_per_second: float = 0.0
    directory: Path | None = None

    def describe(self) -> str:
        mean = "no episode yet" if self.mean_return is None else f"mean return {self.mean_return:,.1f}"
        return f"{self.steps:,} steps, {self.episodes:,} episodes, {mean}, {self.steps_per_second:,.0f} steps/s"


class Watcher:
    """Call it with the server's address, a few times a second, to keep `result` up to date."""

    def __init__(self, settings: Settings, directory: Path | None, *, quiet: bool) -> None:
        self.result = Result(directory=directory)
        self._settings, self._quiet = settings, quiet
        self._launched = time.monotonic()
        self._began: tuple[float, int] | None = None  # when training was first seen, and the steps by then
        self._steps_at_launch: int | None = None
        self._next_line = 0.0
        self._bar: Any = None
        # A run of a fixed number of steps is still judged by its environment's usual target.
        self._goal = settings.target_return
        if self._goal is None:
            self._goal = preset(settings.env).get("target_return")

    def __enter__(self) -> "Watcher":
        if sys.stdout.isatty() and not self._quiet:
            self._bar = _progress_bar()
            self._bar.add_task("starting", total=self._settings.steps)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.result.seconds = time.monotonic() - self._launched
        if self._bar:
            self._bar.stop()

    def __call__(self, address: str) -> None:
        try:
            model = status(address, timeout=1.0)["models"].get(self._settings.name)
        except HogwildError:
            return  # the server may be restarting; the workers will say so if it does not come back
        if self._steps_at_launch is None:
            self._steps_at_launch = model["counters"].get("steps", 0) if model else 0
        if model and self._update(model):
            self._append_to_curve()
            self._show()

    @property
    def saw_training(self) -> bool:
        return self.result.steps != (self._steps_at_launch or 0)

    def _update(self, model: dict[str, Any]) -> bool:
        """Take in the server's figures, and say whether training has moved on."""
        result, now = self.result, time.monotonic()
        steps_before, result.steps = result.steps, model["counters"].get("steps", 0)
        if returns := model["metrics"].get("episode_return"):
            result.episodes, result.mean_return = returns["count"], returns["mean"]
            result.solved = self._goal is not None and returns["count"] >= WINDOW and returns["mean"] >= self._goal
        if model["stopped"] and (mean := model["notes"].get(SOLVED_NOTE)):
            result.mean_return, result.solved = float(mean), True
        if self._began is None:
            if model["workers"]:
                self._began, self._next_line = (now, result.steps), now + 1
            return False
        if result.steps == steps_before:
            return False
        result.seconds, result.training_seconds = now - self._launched, now - self._began[0]
        result.steps_per_second = max(0, result.steps - self._began[1]) / result.training_seconds
        return True

    def _show(self) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self.result.steps, description=self.result.describe())
        elif not self._quiet and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"{self.result.seconds:.0f} s: {self.result.describe()}", flush=True)

    def _append_to_curve(self) -> None:
        result = self.result
        if result.directory is None or result.mean_return is None:
            return
        with (result.directory / "progress.csv").open("a") as curve:
            if curve.tell() == 0:
                curve.write("seconds,steps,episodes,mean_return\n")
            curve.write(f"{result.seconds:.2f},{result.steps},{result.episodes},{result.mean_return:.6g}\n")


def _progress_bar() -> Any:
    from rich import progress

    return progress.Progress(
        progress.TimeElapsedColumn(),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.description}"),
        transient=True,
    )
