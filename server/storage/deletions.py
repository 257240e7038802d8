"""The lineages of deleted models, so that a worker that was away cannot bring one back."""

import contextlib
from pathlib import Path

import msgspec

from hogwild.server.storage.files import sync_folder, write_durably

_FORMAT, _KEPT = 1, 1024


class _Stored(msgspec.Struct):
    format: int
    lineages: list[int]


class Deletions:
    def __init__(self, directory: Path | None) -> None:
        self._path = directory and directory / "deleted.json"
        self.lineages: list[int] = []
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            if self._path:
                self.lineages = msgspec.json.decode(self._path.read_bytes(), type=_Stored).lineages

    def add(self, *lineages: int) -> None:
        self.lineages = [*self.lineages, *lineages][-_KEPT:]
        with contextlib.suppress(OSError):  # the save that follows will report a full disk
            if self._path and lineages:
                draft = self._path.with_suffix(".new")
                write_durably(draft, [msgspec.json.encode(_Stored(_FORMAT, self.lineages))])
                sync_folder(draft.replace(self._path).parent)
