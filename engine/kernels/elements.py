"""Reading single elements of a push, for the kernels that sample its gradients."""

from typing import Any

import numpy as np

from hogwild.engine.compiler.decorators import helper
from hogwild.engine.compiler.halves import load_as
from hogwild.engine.compiler.intrinsics import floats, pointer
from hogwild.engine.compiler.vectors import add_up
from hogwild.engine.kernels.conversion import size_as
from hogwild.protocol.entries import ACTION, COUNT, ITEMSIZE, ROWS, SOURCE, SOURCE_TYPE, STORED, WHOLE

MOST_SAMPLES, LEAST_SPACING = 1024, 32


@helper
def element(entry: Any, source: int, position: int) -> float:
    itemsize, value_type = entry[ITEMSIZE], entry[SOURCE_TYPE]
    values = source + entry[SOURCE]
    if itemsize == 8:
        return float(floats(values)[position])
    if value_type == STORED:
        return np.float64(pointer(np.float32(0), values)[position])
    return np.float64(add_up(load_as(np.float32(0), values + size_as(4 * position, value_type), 4, value_type)))


@helper
def sample_spacing(entries: Any) -> int:
    """Returns a power of two, so that pushes of nearly the same tensors sample the same elements."""
    total, spacing = 0, 1
    for e in range(len(entries)):
        if entries[e, ACTION] >= 0 and entries[e, ROWS] == WHOLE:
            total += entries[e, COUNT]
    while total > spacing * (MOST_SAMPLES if spacing >= LEAST_SPACING else MOST_SAMPLES // 2):
        spacing *= 2
    return spacing
