"""`kernels.buffers`, which find the buffers that have changed."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("buffers")
__getattr__ = on_first_use(__name__, UNIT)

# A buffer's row. SIZE and ITEMSIZE are as on the server.
ADDRESS, SNAPSHOT, SIZE, TYPE, ITEMSIZE, REFUSES, LIVE, CHANGED = range(8)
