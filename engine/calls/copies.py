"""`kernels.copies`, which moves a worker's values to and from a payload."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("copies")
__getattr__ = on_first_use(__name__, UNIT)
