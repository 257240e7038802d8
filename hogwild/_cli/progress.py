"""A job's progress through its epoch, for `hogwild status` and `hogwild run`."""

import math
import sys
import time
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from hogwild._cli.text import duration, literal
from hogwild._launch import terminal
from hogwild.protocol.errors import HogwildError
from hogwild.worker.client.queries import status

_BAR_WIDTH, _NARROWEST_BAR = 30, 5
_ASK_SECONDS, _ANSWER_SECONDS = 0.5, 1.0
_SECONDS_BETWEEN_LINES = 15.0


def describe(progress: dict[str, Any]) -> str:
    """Epochs are shown from 1."""
    done, batches, left = progress["done"], progress["batches"], progress["seconds_left"]
    facts = [f"epoch {progress['epoch'] + 1:,}", f"{done:,} of {batches:,} batches"]
    if rate := progress["rate"]:
        facts.append(f"{rate:,.1f} a second" if rate >= 1 else f"{rate:.2g} a second")
    if left is not None and done < batches:
        facts.append(f"{duration(left)} left")
    return ", ".join(facts)


def with_bar(progress: dict[str, Any], width: int = _BAR_WIDTH, prefix: str = "") -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_column(width=width)
    row.add_column(no_wrap=True)
    row.add_row(ProgressBar(progress["batches"], progress["done"], width), literal(prefix + describe(progress)))
    return row


class JobProgress:
    """Call it with the server's address, a few times a second. It draws a live bar, or else writes a line at times."""

    def __init__(self, job: str) -> None:
        self._job, self._is_live = job, terminal.can_show_live_line()
        self._console = Console(file=sys.stderr, highlight=False)
        self._due_at = -math.inf

    def __call__(self, address: str) -> None:
        if time.monotonic() < self._due_at:
            return
        try:
            models = status(address, _ANSWER_SECONDS)["models"]
        except HogwildError:  # it may be restarting; the workers will say so if it does not come back
            models = {}
        self._due_at = time.monotonic() + _ASK_SECONDS
        self.show(models)

    def show(self, models: dict[str, Any]) -> None:
        own = {name: model["progress"] for name, model in models.items() if self._job in model["jobs"]}
        shown = [("" if len(own) == 1 else f"{name}: ", each) for name, each in own.items() if each]
        shown.sort(key=lambda item: item[1]["done"] >= item[1]["batches"])  # one that is under way comes first
        if self._is_live:
            terminal.set_live_line(self._bar(*shown[0]) if shown else "")
        elif shown and shown[0][1]["done"]:
            terminal.say(literal(shown[0][0] + describe(shown[0][1])).plain)
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _bar(self, prefix: str, progress: dict[str, Any]) -> str:
        columns = self._console.width
        width = min(max(columns - len(prefix + describe(progress)) - 1, _NARROWEST_BAR), _BAR_WIDTH)
        with self._console.capture() as drawn:
            self._console.print(with_bar(progress, width, prefix))
        return drawn.get().partition("\n")[0]

    def close(self) -> None:
        self._is_live = False
        terminal.set_live_line("")
