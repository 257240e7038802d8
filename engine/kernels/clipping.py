"""A worker's own pass over its gradients before a push, which checks them and finds their norm."""

import math
from typing import Any

import numpy as np

from hogwild.engine.compiler.decorators import kernel
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.kernels.validation import SHRINK, check_gradients


@kernel(f"Tuple((i8, f8))(i8[:, ::1], f8, f8, f8[::1], {SPLIT})")
def measure(entries: Any, low: float, high: float, sums: Any, split: Any) -> tuple[int, float]:
    """Returns the fault, and the norm after clamping. `sums` has room for each lane's part of it."""
    fault = run_lanes(split, check_gradients, (entries, 0, low, high, np.int64(sums.ctypes.data)))
    total = 0.0
    for lane in range(split[0]):
        total += sums[lane]
    return fault, math.sqrt(total) / SHRINK
