"""`kernels.reading`, which copies weights out of the arena."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("reading")
__getattr__ = on_first_use(__name__, UNIT)
