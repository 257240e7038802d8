"""Pages of a checkpoint, for a reader that is pinned to it."""

import hashlib
import time
from pathlib import Path

import msgspec
import numpy as np

from hogwild.protocol.errors import AbsentError, CheckpointError
from hogwild.protocol.messages import Described, Page, Read
from hogwild.protocol.model import ArrayKey
from hogwild.server.background import OwnThread
from hogwild.server.changes import NO_ROWS, START
from hogwild.server.readers import pages
from hogwild.server.storage import naming
from hogwild.server.storage.catalog import Catalog, Record
from hogwild.server.storage.checkpoint import Checkpoint
from hogwild.server.storage.manifest import read_manifest

_OPEN_SECONDS = 30.0  # after its last page, for other readers that are about to want it


class _Saved:
    def __init__(self, path: Path, name: str) -> None:
        saved = Checkpoint(path)
        entry = next(each for each in saved.models if each.name == name)
        self.entry, self._arrays = saved.contents(entry, with_final_edit=not (saved.manifest.tag or entry.in_use))
        self.spec, self.used_at = entry.spec, time.monotonic()

    def array(self, key: ArrayKey) -> np.ndarray:
        return self._arrays[key]

    def rows_since(self, index: int, time: int, first: int, most: int) -> np.ndarray | None:
        return NO_ROWS if time else None


class Checkpoints:
    def __init__(self, server: str, directory: Path) -> None:
        self._server, self._catalog = server, Catalog(directory)
        self._thread = OwnThread("hogwild-pins")
        self._open: dict[int, _Saved] = {}  # by history

    def _find(self, which: str, message: Read) -> Record:
        catalog = self._catalog.refresh()
        if which.isdecimal():
            return naming.numbered(catalog, int(which))
        (record,) = naming.tagged([catalog], which, [message.model])
        assert record.label and record.label.tag
        return catalog.holders()[record.label.tag].get(message.group or -1, record)

    async def read(self, which: str, message: Read) -> tuple[Page, list[memoryview]]:
        return await self._thread.call(lambda: self._read(which, message))

    def _read(self, which: str, message: Read) -> tuple[Page, list[memoryview]]:
        manifest = read_manifest(path := self._find(which, message).path)
        if (listed := next((each for each in manifest.models if each.name == message.model), None)) is None:
            raise AbsentError(
                f"checkpoint {which!r} has no model {message.model!r}; it has {[each.name for each in manifest.models]}"
            )
        if listed.overflowed:
            raise CheckpointError(f"model {message.model!r} has overflowed in checkpoint {which!r}. Choose another")
        history = int.from_bytes(hashlib.sha256(msgspec.json.encode((manifest.created, listed))).digest()[:7]) or 1
        page = Page(history=history, version=listed.version, group=manifest.group, time=START)
        if message.history == history and message.since:
            return page, []
        saved = self._open.get(history) or _Saved(path, message.model)
        self._open[history], saved.used_at, entry = saved, time.monotonic(), saved.entry
        if message.history == history:
            return page, pages.fill(page, saved, pages.plan(saved, message))
        page.writes, page.reached, page.rollback = entry.writes, entry.reached, entry.rollback
        page.described = Described(self._server, entry.spec, entry.outline, tuple(entry.live))
        return page, []

    def close_idle(self) -> None:
        for history, saved in self._open.copy().items():
            if time.monotonic() - saved.used_at > _OPEN_SECONDS:
                del self._open[history]
