"""A worker's own pass over its gradients before a push, which checks them and finds their norm."""

import math

from hogwild.engine.calls.arguments import (
    Entries,
    Float64s,
)
from hogwild.engine.calls.splits import Split
from hogwild.engine.compiler.decorators import kernel
from hogwild.engine.compiler.intrinsics import address_of
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.kernels.validation import SHRINK, Gradients, check_gradients


@kernel
def measure(entries: Entries, low: float, high: float, sums: Float64s, split: Split) -> tuple[int, float]:
    """Returns the fault or -1, and the norm after clamping. `sums` is scratch space, with an element for each lane."""
    gradients = Gradients(entries=entries, source=0, low=low, high=high)
    fault = run_lanes(split, check_gradients, (gradients, address_of(sums)))
    total = 0.0
    for lane in range(split.lanes):
        total += sums[lane]
    return fault, math.sqrt(total) / SHRINK
