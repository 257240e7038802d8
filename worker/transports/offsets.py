"""Takes the look-ahead offsets from a reply that has come in a message."""

import numpy as np

from hogwild.engine.calls import copies
from hogwild.protocol import offsets
from hogwild.protocol.entries import PayloadLayout


class OffsetsReader:
    def __init__(self, layout: PayloadLayout) -> None:
        self._layout, self._blocks = layout, offsets.blocks_in(layout)
        self._plain = np.empty(offsets.room_for(layout) if self._blocks else 0, np.uint8)

    def read(self, sent: np.ndarray, entries: np.ndarray) -> None:
        """To the addresses in the worker's entries."""
        copies.unpack_offsets(target=self._plain, source=sent, blocks=self._blocks)
        plain = self._plain if self._blocks else sent
        copies.read_offsets(own=entries, sent=self._layout.offsets, offsets_at=plain.ctypes.data)
