"""Holds the edit that a worker made after its last step, until it is known that no other worker trains on.

The file `final-edit` is laid out as a redo log is. It is renamed `final-edit-begun` while it is being applied.
"""

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.messages import Edit
from hogwild.server import redo
from hogwild.server.storage.checkpoint import FinalEdit
from hogwild.server.tables.tables import Tables


class HeldEdit:
    def __init__(self, allocator: Allocator, model: SharedModel, tables: Tables) -> None:
        self._allocator, self._model, self._tables = allocator, model, tables
        self._path, self._begun = model.folder / "final-edit", model.folder / "final-edit-begun"
        self._file = redo.map_log(self._path)

    @property
    def due(self) -> FinalEdit | None:
        """None if a push has followed it."""
        message, payload = redo.read_log(self._file)
        if isinstance(message, Edit) and message.based_on == self._model.version:
            return FinalEdit(message, payload)
        return None

    def hold(self, edit: FinalEdit) -> None:
        """In place of any earlier one."""
        draft = self._path.with_suffix(".new")
        self._file = redo.new_log(self._allocator, draft, *edit)
        draft.replace(self._path)
        self._model.add(at.WRITES)

    def discard(self) -> None:
        if len(self._file):
            self._file = np.zeros(0, np.uint8)
            self._path.unlink(missing_ok=True)

    def begin(self) -> None:
        """From here on it is applied, by `finish` or by the next server."""
        self._path.replace(self._begun)
        self._file = np.zeros(0, np.uint8)

    def finish(self) -> None:
        message, payload = redo.read_log(file := redo.map_log(self._begun))
        if message:
            redo.apply(self._allocator, self._model, self._tables, message, payload, file)
            self._begun.unlink()
