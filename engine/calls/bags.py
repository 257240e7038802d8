"""`kernels.bags`, which pools a lookup's rows and spreads its gradient over them."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("bags")
__getattr__ = on_first_use(globals(), UNIT)

SOUND, BAD_OFFSETS = -1, -2  # what `check` returns, unless it is the position of an id that is out of range
ANY_ID = -(1 << 63), (1 << 63) - 1  # the bounds for a keyed table's
# What a read does about an id that has no row.
GIVES_UP, READS_ZEROS, READS_FIRST_VALUES = range(3)
MOST_USES = 1 << 30
