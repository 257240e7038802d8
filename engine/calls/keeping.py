"""`kernels.keeping`, which leaves a copy of a push where the server can finish it."""

from hogwild.engine import layout as at
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use
from hogwild.engine.calls.push import STATE_BITS
from hogwild.protocol.entries import COLUMNS

UNIT = Unit("keeping")
__getattr__ = on_first_use(__name__, UNIT)


def room_for(payload_bytes: int, entries: int, groups: int) -> int:
    return at.KEPT_TABLE + (8 * COLUMNS + 64) * entries + 8 * (STATE_BITS + 1) * groups + payload_bytes
