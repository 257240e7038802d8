"""`kernels.fingerprints`, which hash memory."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("fingerprints")
__getattr__ = on_first_use(__name__, UNIT)
