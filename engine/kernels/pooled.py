"""What pooling bags and scattering their gradients have in common."""

from typing import Any

import numpy as np

from hogwild.engine.calls.bags import LookupArgs
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.intrinsics import prefetch
from hogwild.engine.compiler.vectors import LINE_BYTES, load, mul_add, store
from hogwild.protocol.lookups import MEAN

_MOST_PREFETCHED_BYTES = 512


@helper
def members(lookup: LookupArgs, bag: int) -> tuple[int, int]:
    """Returns the range of a bag's ids."""
    if not lookup.pooling:
        return bag, bag + 1
    return lookup.offsets[bag], lookup.offsets[bag + 1] if bag + 1 < len(lookup.offsets) else len(lookup.ids)


@helper
def weight_of(lookup: LookupArgs, member: int, bag_size: int) -> Any:
    if lookup.pooling and len(lookup.weights):
        return lookup.weights[member]
    return np.float32(1 / bag_size) if lookup.pooling == MEAN else np.float32(1)


@helper
def prefetch_row(row: int, size: int) -> None:
    """Prefetches a row's first lines. Four at once cost less than a loop over them."""
    first = 0
    if size >= 4 * LINE_BYTES:
        prefetch(row), prefetch(row + 64), prefetch(row + 128), prefetch(row + 192)
        first = 4 * LINE_BYTES
    for line in range(first, min(size, _MOST_PREFETCHED_BYTES), LINE_BYTES):
        prefetch(row + line)


@helper
def _add_line(to: int, row: int, size: int, weight: Any, adds: bool, check: Any) -> Any:
    line = load(np.float32(0), row, size)
    line = mul_add(weight, line, load(np.float32(0), to, size)) if adds else line * weight
    store(to, line, size)
    return mul_add(line * line, 0.0, check)


@helper
def add_row(to: int, row: int, size: int, weight: Any, adds: bool) -> Any:
    """Adds a weighted row to `to`, or unless it `adds` overwrites `to`.

    Returns a line that has a NaN if the square of any result is not finite.
    """
    check, fours, whole, line = load(np.float32(0), 0, 0), size & -256, size & -LINE_BYTES, np.int64(LINE_BYTES)
    for i in range(0, fours, 256):
        check = _add_line(to + i, row + i, line, weight, adds, check)
        check = _add_line(to + i + 64, row + i + 64, line, weight, adds, check)
        check = _add_line(to + i + 128, row + i + 128, line, weight, adds, check)
        check = _add_line(to + i + 192, row + i + 192, line, weight, adds, check)
    for i in range(fours, whole, LINE_BYTES):
        check = _add_line(to + i, row + i, line, weight, adds, check)
    if whole < size:
        check = _add_line(to + whole, row + whole, size - whole, weight, adds, check)
    return check


@noinline
def clear(to: int, size: int) -> None:
    zeros, whole = load(np.float32(0), 0, 0), size & -LINE_BYTES
    for i in range(0, whole, LINE_BYTES):
        store(to + i, zeros, LINE_BYTES)
    if whole < size:
        store(to + whole, zeros, size - whole)
