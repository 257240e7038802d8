"""The loads that a model has had, so that one which several workers make counts once."""

import contextlib
from pathlib import Path

import msgspec

from hogwild.engine.memory import replace_file
from hogwild.protocol.errors import LimitError
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.model import Count

_MOST_LOADS = 4096

Loads = dict[Count, tuple[Count, Count]]  # by hash, oldest first: the version that each was applied at, and its worker


class LoadLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "loads"
        self.loads: Loads = msgspec.msgpack.decode(self._path.read_bytes(), type=Loads) if self._path.exists() else {}

    def replace(self, loads: Loads) -> None:
        self.loads = loads
        with contextlib.suppress(LimitError):  # a full tmpfs must not keep a model from being loaded or restored
            replace_file(self._path, msgspec.msgpack.encode(loads))

    def note(self, load: int, version: int, worker: int) -> None:
        earlier = [each for each in self.loads.items() if each[0] != load]
        self.replace(dict(earlier[1 - _MOST_LOADS :]) | {load: (version, worker)})

    def forget(self, load: int) -> None:
        self.replace({each: applied for each, applied in self.loads.items() if each != load})

    def is_repeat(self, edit: Edit | Store) -> bool:
        """Whether another worker has made the same load since this one last had the weights."""
        if edit.load not in self.loads or edit.based_on is None:
            return False
        version, worker = self.loads[edit.load]
        return worker != edit.worker and version >= edit.based_on
