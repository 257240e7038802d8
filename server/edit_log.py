"""What a server remembers of a model's loads and final edit. It is not saved."""

from typing import NamedTuple

import numpy as np

from hogwild.protocol.messages import Edit

_MOST_LOADS = 4096


class FinalEdit(NamedTuple):
    message: Edit
    payload: np.ndarray


class EditLog:
    def __init__(self) -> None:
        self._loads: dict[int, tuple[int, int]] = {}  # by hash: the version that each was applied at, and its worker
        self.final: FinalEdit | None = None  # the newest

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

    def forget_load(self, load: int) -> None:
        self._loads.pop(load, None)
