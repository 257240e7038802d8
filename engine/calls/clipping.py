"""`kernels.clipping`, which checks a worker's gradients and finds their norm."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("clipping")
__getattr__ = on_first_use(__name__, UNIT)
