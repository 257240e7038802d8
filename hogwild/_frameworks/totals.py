"""Sums over all of a job's steps, such as its tokens. Each worker keeps its own in a note of the model.

With them go the numbers that it *offers* for one epoch, which are not added up, and the names that it has *marked*.
"""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

from hogwild.worker import job

TOTALS = "the totals"  # their name in bookmarks
_PREFIX, _OFFERS, _MARKS, _IN_STEP, _LOG = "totals/", "offers", "marks", "in a step", "log of"


def _offers_in(note: Mapping[str, Any], epoch: int) -> dict[str, float]:
    offers: dict[str, float] = note.get(_OFFERS, {}).get(str(epoch), {})
    return offers


class Totals:
    def __init__(self, notes: Mapping[str, str], rank: int) -> None:
        self.are_kept = job.may_resume()
        self._name = f"{_PREFIX}{rank}"
        self._own: dict[str, Any] = json.loads(notes.get(self._name, "{}"))
        self._others: list[str] = []
        self.hear(notes)
        self._taken: dict[str, float] = {}
        self.at_boundary: dict[str, float] | None = None  # as worker 0 took them, if the job has since gone on
        self._has_news = False
        self.is_muted = False  # while it repeats steps that it has counted
        self.before_note: Callable[[], None] = lambda: None

    def add(self, amounts: Mapping[str, float]) -> None:
        for key, amount in amounts.items():
            if amount and not self.is_muted:
                self._own[key], self._has_news = self._own.get(key, 0) + amount, True

    def _set(self, key: str, value: object) -> None:
        self._has_news |= self._own.get(key) != value
        self._own[key] = value

    def _of_all(self) -> list[dict[str, Any]]:
        return [self._own, *map(json.loads, self._others)]

    def mark(self, name: str) -> None:
        self._set(_MARKS, sorted({name, *self._own.get(_MARKS, ())}))

    def marked(self) -> set[str]:
        """By any worker."""
        return {name for each in self._of_all() for name in each.get(_MARKS, ())}

    @property
    def log_of(self) -> str | None:
        """The job in which this worker last kept a log of its metrics on the server."""
        return self._own.get(_LOG)

    @log_of.setter
    def log_of(self, job: str) -> None:
        self._set(_LOG, job)

    def offer(self, epoch: int, values: Mapping[str, float]) -> None:
        if values:
            self._set(_OFFERS, {str(epoch): self.own_offers(epoch) | dict(values)})

    def own_offers(self, epoch: int) -> dict[str, float]:
        return _offers_in(self._own, epoch)

    def offers(self, epoch: int) -> list[dict[str, float]]:
        """Of each worker."""
        return [_offers_in(each, epoch) for each in self._of_all()]

    def note_in_step(self, is_in_step: bool) -> None:
        """From just before a push until its hooks have ended, and what they did has been sent."""
        self._set(_IN_STEP, is_in_step)

    def others_in_step(self) -> set[str]:
        """Their notes."""
        return {each for each in self._others if json.loads(each).get(_IN_STEP)}

    def as_note(self) -> dict[str, str]:
        """Empty if nothing has been added since the last call."""
        self.before_note()
        has_news, self._has_news = self._has_news, False
        return {self._name: json.dumps(self._own)} if has_news else {}

    def hear(self, notes: Mapping[str, str]) -> None:
        self._others = [text for name, text in notes.items() if name.startswith(_PREFIX) and name != self._name]

    def take(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, float]:
        """Returns what all workers have added to those keys since they were last taken."""
        now: dict[str, float] = collections.defaultdict(int)
        for each in self._of_all() if self.at_boundary is None else [self.at_boundary]:
            for key, amount in each.items():
                if key not in (_OFFERS, _MARKS, _IN_STEP, _LOG) and is_wanted(key):
                    now[key] += amount
        before, self._taken = self._taken, {**self._taken, **now}
        return {key: amount - before.get(key, 0) for key, amount in now.items()}

    def stay_at(self, saved: dict[str, dict[str, float]]) -> None:
        self.at_boundary = saved["taken"]

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {"taken": self._taken}

    def load_state_dict(self, saved: dict[str, dict[str, float]]) -> None:
        self._taken = saved["taken"]
