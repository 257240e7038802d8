"""Sums over all of a job's steps, such as its tokens, and extremes. Each worker keeps its own in a note."""

import collections
import json
from collections.abc import Mapping

TOTALS = "the totals"  # their name in bookmarks
_PREFIX, _EPOCH_OF = "totals/", "epoch of "


def _extreme(key: str, *values: float) -> float:
    return max(values) if key.startswith("max") else min(values)


class Totals:
    def __init__(self, notes: Mapping[str, str], rank: int) -> None:
        self._name = f"{_PREFIX}{rank}"
        self._own: dict[str, float] = json.loads(notes.get(self._name, "{}"))
        self._others: list[str] = []
        self._taken: dict[str, float] = {}
        self._has_news = False
        self.is_muted = False  # while it repeats steps that it has counted

    def add(self, amounts: Mapping[str, float]) -> None:
        for key, amount in amounts.items():
            if amount and not self.is_muted:
                self._own[key], self._has_news = self._own.get(key, 0) + amount, True

    def offer_extremes(self, epoch: int, values: Mapping[str, float]) -> None:
        """Each key begins with "max" or "min"."""
        for key, value in values.items():
            if self._own.get(_EPOCH_OF + key) == epoch:
                value = _extreme(key, value, self._own[key])
            self._has_news |= (self._own.get(key), self._own.get(_EPOCH_OF + key)) != (value, epoch)
            self._own |= {key: value, _EPOCH_OF + key: epoch}

    def extremes(self, epoch: int) -> dict[str, float]:
        found: dict[str, float] = {}
        for each in (self._own, *map(json.loads, self._others)):
            for key in (key for key in each if each.get(_EPOCH_OF + key) == epoch):
                found[key] = _extreme(key, each[key], found.get(key, each[key]))
        return found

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
                if not (key.startswith(_EPOCH_OF) or _EPOCH_OF + key in each):
                    now[key] += amount
        before, self._taken = self._taken, dict(now)
        return {key: amount - before.get(key, 0) for key, amount in now.items()}

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {"taken": self._taken}

    def load_state_dict(self, saved: dict[str, dict[str, float]]) -> None:
        self._taken = saved["taken"]
