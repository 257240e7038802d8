"""Answers readers' requests, and knows how far behind each reader is."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from hogwild.protocol import limits
from hogwild.protocol.errors import CheckpointError
from hogwild.protocol.messages import Read
from hogwild.server.lifecycle import Run
from hogwild.server.net.endpoint import Peer, Request
from hogwild.server.readers.pinned import Checkpoints
from hogwild.server.readers.running import RunningModels


class _Refresh(NamedTuple):
    """A reader's last."""

    peer: Peer
    label: str
    checkpoint: str | None
    version: int
    began_at: float


class Readers:
    def __init__(self, run: Run, handle: Callable[[Request], None], connected: Callable[[Peer], bool]) -> None:
        self._run, self._connected = run, connected
        self._running = RunningModels(run.server, handle)
        self._checkpoints = Checkpoints(run.server, run.directory) if run.directory else None
        self._last: dict[tuple[str, int], _Refresh] = {}  # by model and reader

    async def read(self, request: Request, message: Read) -> None:
        began_at = time.monotonic()
        if message.checkpoint is None:
            page, pieces = await self._running.read(self._run.model(message.model), message)
        elif self._checkpoints:
            page, pieces = await self._checkpoints.read(message.checkpoint, message)
        else:
            raise CheckpointError("this server has no folder, and so no checkpoint to pin a reader to")
        if message.reader and message.start is None and not page.described:
            self._last.pop(key := (message.model, message.reader), None)
            self._last[key] = _Refresh(request.peer, message.label, message.checkpoint, page.version, began_at)
            if len(self._last) > limits.READERS:
                del self._last[next(iter(self._last))]
        request.reply(page, pieces)

    def status(self) -> dict[str, list[dict[str, Any]]]:
        """By model."""
        self._last = {key: each for key, each in self._last.items() if self._connected(each.peer)}
        found: dict[str, list[dict[str, Any]]] = {name: [] for name in self._run.models}
        for (name, reader), each in self._last.items():
            if model := self._run.models.get(name):
                lag, age = max(model.shared.version - each.version, 0), time.monotonic() - each.began_at
                own = {"label": each.label, "checkpoint": each.checkpoint, "version": each.version}
                found[name].append({"id": reader, **own, "lag": lag, "age": age})
        return found

    def tick(self) -> None:
        if self._checkpoints:
            self._checkpoints.close_idle()
