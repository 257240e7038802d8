"""Takes the look-ahead offsets from a reply that has come in a message."""

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol import offsets
from hogwild.protocol.entries import PayloadLayout


class OffsetsReader:
    def __init__(self, layout: PayloadLayout) -> None:
        self._layout, self._blocks = layout, offsets.blocks_in(layout)
        self._plain = np.empty(offsets.room_for(layout), np.uint8)
        self.sent = np.empty(offsets.sent_size(layout), np.uint8) if self._blocks else self._plain

    def read(self, entries: np.ndarray) -> None:
        """From `sent`, to the addresses in the worker's entries."""
        copies.unpack_offsets(target=self._plain, source=self.sent, blocks=self._blocks)
        copies.read_offsets(own=entries, sent=self._layout.offsets, offsets_at=self._plain.ctypes.data)
