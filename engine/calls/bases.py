"""`kernels.bases`, which compare a worker's tensors with their base copies, and make their look-ahead values."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("bases")
__getattr__ = on_first_use(globals(), UNIT)

# A row of `mark_changed`: a run of SIZE bytes at ADDRESS, and the same run of the base copy.
# A push may leave the base copy's CHECKSUM, which spares reading that. Zero is none.
ADDRESS, SIZE, BASE, CHANGED, CHECKSUM, FOUND_CHECKSUM, COMPARE_COLUMNS = range(7)
# A row of `add_offsets` begins with ADDRESS and SIZE too. The sums go to SUMS, and have this FINGERPRINT.
OFFSETS, SUMS, ITEMSIZE, VALUE_TYPE, FINGERPRINT, LOOK_AHEAD_COLUMNS = range(2, 8)
