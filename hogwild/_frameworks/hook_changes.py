"""What a script does to its optimizers' groups during a step, as a warm-up by hand does, happens once for the job.

A worker may make several of a round's steps, or none. So each step begins from the round's rates, and its changes count
from the end of the round. They reach the other workers in a note.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from hogwild._frameworks.bookmarks import Bookmark, Holders, Packer
from hogwild._frameworks.groups import GROUPS, Groups

_PREFIX = "groups/"


class HookChanges:
    def __init__(self, groups: Groups, rank: int, workers: int, steps: int) -> None:
        """Changes from before that `global_step` are in the bookmark."""
        self._groups, self._name, self._workers = groups, f"{_PREFIX}{rank}", workers
        self._holders: Holders = {GROUPS: (groups.common_state, groups.load_common_state)}
        self._packer, self._applied = Packer(), steps - 1
        self._own: tuple[int, dict[str, Any]] | None = None
        self.unsent: dict[str, str] = {}

    @contextlib.contextmanager
    def in_step(self, steps: int) -> Iterator[None]:
        before = copy.deepcopy(self._groups.common_state())
        yield
        if (after := self._groups.common_state()) != before:
            self._own = steps, copy.deepcopy(after)
            note = Bookmark(workers=self._workers, steps=steps, states=self._packer.pack(self._holders))
            self.unsent = {self._name: msgspec.json.encode(note).decode()}
            self._groups.load_common_state(before | {"layout": None})  # a layer that has been unfrozen can stay so

    def apply(self, notes: Mapping[str, str], steps: int) -> None:
        """At the end of the round with that `global_step`: the latest change that any worker has made up to there."""
        texts = (text for name, text in notes.items() if name.startswith(_PREFIX) and name != self._name)
        if self._own and self._applied < self._own[0] <= steps:
            self._applied = self._own[0]
            self._groups.load_common_state(self._own[1])
        others = (msgspec.json.decode(text, type=Bookmark) for text in texts)
        if due := [each for each in others if each.workers == self._workers and self._applied < each.steps <= steps]:
            latest = max(due, key=lambda each: each.steps)
            self._applied = latest.steps
            latest.restore(self._holders)
