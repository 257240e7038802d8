"""`kernels.row_prints`, which find the rows that have changed."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("row_prints")
__getattr__ = on_first_use(__name__, UNIT)

UNKNOWN = 0  # in place of the fingerprint of a row that has been refreshed, and is about to be pushed
# How rows are compared. An unknown one counts as changed only if DOUBTING. A glance reads only most rows' first line.
TRUSTING, DOUBTING, GLANCE_AND_FORGET = range(3)
