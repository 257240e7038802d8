"""What a server remembers of a model's loads and final edits. It is not saved."""

from typing import NamedTuple

import numpy as np

from hogwild.protocol.messages import Edit

_MOST_LOADS = 256
_MOST_FINAL_EDITS = 4  # on shards other than the first, where the last few can arrive in any order


class FinalEdit(NamedTuple):
    message: Edit
    payload: np.ndarray
    version: int  # of the model, when it came


class EditLog:
    def __init__(self) -> None:
        self._loads: dict[int, tuple[int, int]] = {}  # by hash: the version that each was applied at, and its worker
        self._final: dict[int, FinalEdit] = {}  # by author, the newest last

    def note_load(self, load: int, version: int, worker: int) -> None:
        self._loads.pop(load, None)
        self._loads[load] = version, worker
        if len(self._loads) > _MOST_LOADS:
            del self._loads[next(iter(self._loads))]

    def has_load(self, load: int) -> bool:
        return bool(load) and load in self._loads

    def is_repeat(self, edit: Edit) -> bool:
        """Whether another worker has made the same load since this one last had the weights."""
        if not self.has_load(edit.load):
            return False
        version, worker = self._loads[edit.load]
        return worker != edit.worker and version >= edit.based_on

    def keep_final(self, edit: FinalEdit, first_shard: bool) -> None:
        self._final[edit.message.author] = edit
        while len(self._final) > (1 if first_shard else _MOST_FINAL_EDITS):
            del self._final[next(iter(self._final))]

    def take_final(self, author: int = 0) -> FinalEdit | None:
        """Returns that author's final edit, or with zero the newest. All the others are dropped."""
        kept, self._final = self._final, {}
        return kept.get(author or next(reversed(kept), 0))
