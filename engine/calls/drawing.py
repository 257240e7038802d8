"""`kernels.drawing`, which gives a fixed table its first values."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("drawing")
__getattr__ = on_first_use(__name__, UNIT)
