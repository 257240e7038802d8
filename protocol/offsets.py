"""Look-ahead offsets in a message. They are only a prediction, so four bits each train as well as sixteen."""

from hogwild.protocol.entries import PayloadLayout
from hogwild.protocol.payload import padded

BLOCK = 128  # offsets that share a scale
PLAIN_BYTES, PACKED_BYTES = 2 * BLOCK, 2 + BLOCK // 2  # of a block


def blocks_in(layout: PayloadLayout) -> int:
    """Zero if they are sent as they are, since some are `float64`."""
    return -(-layout.look_ahead_size // PLAIN_BYTES) if layout.has_only_float32_gradients else 0


def room_for(layout: PayloadLayout) -> int:
    """The bytes that they need before they are packed."""
    return max(layout.look_ahead_size, blocks_in(layout) * PLAIN_BYTES)


def sent_size(layout: PayloadLayout) -> int:
    return padded(blocks_in(layout) * PACKED_BYTES) or layout.look_ahead_size
