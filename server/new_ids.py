"""The server's end of `engine/new_ids.py`."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine import new_ids
from hogwild.server.model import ServedModel


class NewIdsSocket:
    def __init__(self, arena: Path, models: Mapping[str, ServedModel]) -> None:
        self._models, self._loop = models, asyncio.get_running_loop()
        request = np.zeros(new_ids.HEADER_WORDS + new_ids.MOST_IDS, np.int64)
        self._words, self._ids = request.data, request[new_ids.HEADER_WORDS :]
        self._socket = new_ids.bound_to(arena / new_ids.SERVER_FILE)
        if self._socket:
            self._loop.add_reader(self._socket.fileno(), self._answer)

    def close(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None

    def _answer(self) -> None:
        assert self._socket
        with contextlib.suppress(OSError):  # its worker has gone
            size, sender = self._socket.recvfrom_into(self._words)
            if sender and (count := size // 8 - new_ids.HEADER_WORDS) >= 0:
                self._give_rows(self._ids[:count])
                self._socket.sendto(self._words[:1], sender)

    def _give_rows(self, ids: np.ndarray) -> None:
        words = self._words
        for model in self._models.values():
            if model.shared.words[at.EPOCH] == words[new_ids.EPOCH] and model.deferred is None:
                session = model.workers.sessions.get(words[new_ids.WORKER])
                # One that its worker gave up on must not follow a later request, which may have deleted these ids.
                if session and not session.busy and session.seq <= words[new_ids.SEQ]:
                    model.tables.admit_at_once(words[new_ids.TENSOR], ids)
