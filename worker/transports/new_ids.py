"""A worker's end of `engine/new_ids.py`."""

import select
import weakref

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine import new_ids
from hogwild.engine.calls import bags
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.lookups import Lookup

_PATIENCE_MS = 250  # for a server that has been paused or killed


class NewIdsClient:
    def __init__(self, slot: WorkerSlot) -> None:
        self._model, folder = slot.model, slot.model.folder
        self._server = str(folder.parent / new_ids.SERVER_FILE)
        self._socket, self._readable = new_ids.bound_to(folder / f"{new_ids.SERVER_FILE}-{slot.index}"), select.poll()
        if self._socket:
            self._readable.register(self._socket, select.POLLIN)
            weakref.finalize(self, self._socket.close)
        request = np.zeros(new_ids.HEADER_WORDS + new_ids.MOST_IDS, np.int64)
        self._words, self._ids = request.data, request[new_ids.HEADER_WORDS :]
        self._words[new_ids.WORKER] = slot.worker
        self.is_unanswered = False  # if so, make another: a worker that had this slot before may have taken its address

    def ask(self, lookup: Lookup, slots: np.ndarray, seq: int) -> bool:
        """Asks for the rows that a read has given up on. Returns whether they are worth looking for again."""
        model, words = self._model, self._words
        options, header = model.spec.tensors[lookup.tensor].keyed, model.keyed[lookup.tensor].header
        if not (self._socket and options and new_ids.needs_only_new_ids(options)):
            return False
        count = bags.list_missing(lookup.ids, slots, self._ids)
        is_full = not header[at.HAS_FREE] and header[at.KEYED_ROWS] + count > header[at.ROW_LIMIT]
        if is_full or count > new_ids.MOST_IDS:
            return False
        words[new_ids.NUMBER] += 1
        words[new_ids.EPOCH], words[new_ids.SEQ], words[new_ids.TENSOR] = model.words[at.EPOCH], seq, lookup.tensor
        try:
            self._socket.sendto(words[: new_ids.HEADER_WORDS + count], self._server)
            while self._readable.poll(_PATIENCE_MS):
                if self._socket.recv(8) == words[:1].tobytes():  # else it answers one that was given up on
                    return True
            self.is_unanswered = True
        except OSError:  # the server is gone, or has too many to answer
            pass
        return False
