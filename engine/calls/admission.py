"""`kernels.admission`, which gives a keyed table's new ids their rows."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("admission")
__getattr__ = on_first_use(__name__, UNIT)
