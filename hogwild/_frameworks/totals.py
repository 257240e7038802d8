"""Sums over all of a job's steps, such as its tokens. Each worker keeps its own in a note of the model."""

import collections
import json
from collections.abc import Mapping

TOTALS = "the totals"  # their name in bookmarks
_PREFIX = "totals/"


class Totals:
    def __init__(self, notes: Mapping[str, str], rank: int) -> None:
        self._name = f"{_PREFIX}{rank}"
        self._own: dict[str, float] = json.loads(notes.get(self._name, "{}"))
        self._others: list[str] = []
        self._taken: dict[str, float] = {}
        self._has_news = False

    def add(self, amounts: Mapping[str, float]) -> None:
        for key, amount in amounts.items():
            if amount:
                self._own[key], self._has_news = self._own.get(key, 0) + amount, True

    def as_note(self) -> dict[str, str]:
        """Empty if nothing has been added since the last call."""
        has_news, self._has_news = self._has_news, False
        return {self._name: json.dumps(self._own)} if has_news else {}

    def hear(self, notes: Mapping[str, str]) -> None:
        self._others = [text for name, text in notes.items() if name.startswith(_PREFIX) and name != self._name]

    def take(self) -> dict[str, float]:
        """Returns what all workers have added since the last call."""
        now: dict[str, float] = collections.defaultdict(int)
        for each in (self._own, *map(json.loads, self._others)):
            for key, amount in each.items():
                now[key] += amount
        before, self._taken = self._taken, dict(now)
        return {key: amount - before.get(key, 0) for key, amount in now.items()}

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {"taken": self._taken}

    def load_state_dict(self, saved: dict[str, dict[str, float]]) -> None:
        self._taken = saved["taken"]
