"""The arguments of `kernels.bases`, which compares a worker's tensors with their base copies and adds look-ahead."""

from typing import Annotated

import numpy as np

from hogwild.engine.calls.arguments import Array
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("bases")
__getattr__ = on_first_use(globals(), UNIT)

# A row of `mark_changed`: a run of SIZE bytes at ADDRESS, and the same run of the base copy.
# A push may store the base copy's CHECKSUM, so that the base copy need not be read. Zero means none.
ADDRESS, SIZE, BASE, CHANGED, CHECKSUM, FOUND_CHECKSUM, COMPARE_COLUMNS = range(7)
Compared = Annotated[np.ndarray, Array("int64", (None, COMPARE_COLUMNS))]

# A row of `add_offsets` also begins with ADDRESS and SIZE. It writes the values plus OFFSETS to SUMS, and stores the
# FINGERPRINT of what it wrote.
OFFSETS, SUMS, ITEMSIZE, VALUE_TYPE, FINGERPRINT, LOOK_AHEAD_COLUMNS = range(2, 8)
Summed = Annotated[np.ndarray, Array("int64", (None, LOOK_AHEAD_COLUMNS))]
