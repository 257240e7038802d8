"""The pass over all of a push's values that comes before any is applied."""

from typing import Any

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.kernels.spans import CACHED_ELEMENTS, gradient_elements, lane_part
from hogwild.engine.llvm.compiler import helper, stage
from hogwild.engine.llvm.intrinsics import FLUSH_DENORMALS, pointer, swap_float_mode, words
from hogwild.engine.llvm.vectors import LINE_BYTES, any_nan, load, mul_add
from hogwild.protocol.entries import ACTION, COUNT, IDS, ROWS, SOURCE, TENSOR, WRITE

BAD_GRADIENT, BAD_ROWS, BAD_BUFFER = range(3)


@helper
def _taint(like: Any, address: int, size: int, sofar: Any) -> Any:
    """`sofar`, turned NaN wherever a value's square is not finite."""
    values = load(like, address, size)
    return mul_add(values * values, 0.0, sofar)


@helper
def _too_large(like: Any, address: int, size: int) -> bool:
    a = b = c = d = load(like, address, 0)
    quarter = size // 4 & -LINE_BYTES
    for i in range(address, address + quarter, LINE_BYTES):  # four streams keep more reads in flight than one
        a = _taint(like, i, LINE_BYTES, a)
        b = _taint(like, i + quarter, LINE_BYTES, b)
        c = _taint(like, i + 2 * quarter, LINE_BYTES, c)
        d = _taint(like, i + 3 * quarter, LINE_BYTES, d)
    for i in range(4 * quarter, size, LINE_BYTES):
        a = _taint(like, address + i, size - i, a)
    return bool(any_nan(a + b + c + d))


@helper
def _bad_gradient(address: int, itemsize: int, n: int) -> bool:
    float_mode = swap_float_mode(FLUSH_DENORMALS)
    bad = _too_large(np.float32(0), address, 4 * n) if itemsize == 4 else _too_large(np.float64(0), address, 8 * n)
    swap_float_mode(float_mode)
    return bool(bad)


@helper
def _turns_non_finite(like: Any, new_at: int, old_at: int, n: int) -> bool:
    new, old, found = pointer(like, new_at), pointer(like, old_at), False
    for i in range(n):
        found |= np.isfinite(old[i]) & ~np.isfinite(new[i])
    return found


@helper
def bad_rows(stored: Any, entry: Any, source: int) -> bool:
    ids, least = words(source + entry[IDS]), stored[at.FIRST_ROW]
    for i in range(entry[ROWS]):
        if not least <= ids[i] < stored[at.FIRST_ROW] + stored[at.ROW_COUNT]:
            return True
        least = ids[i] + 1
    return False


@stage
def check(addresses: Any, entries: Any, source: int, lane: int, lanes: int) -> int:
    """-1 if this lane's share is fit to apply, else 4 * the offending entry + the reason."""
    start, total = 0, gradient_elements(entries)
    for e in range(len(entries)):
        entry = entries[e]
        stored, values, n = addresses[entry[TENSOR]], source + entry[SOURCE], entry[COUNT]
        size = stored[at.ITEMSIZE]
        if lane == 0 and bad_rows(stored, entry, source):
            return 4 * e + BAD_ROWS
        if entry[ACTION] >= 0:
            first, last = lane_part(n, start, total, total < CACHED_ELEMENTS, lane, lanes)
            if first < last and _bad_gradient(values + first * size, size, last - first):
                return 4 * e + BAD_GRADIENT
            start += n
        elif lane == 0 and entry[ACTION] == WRITE and stored[at.IS_FLOAT]:
            # Masks hold infinities on purpose, so only an element that was finite must stay so.
            if size == 4 and _turns_non_finite(np.float32(0), values, stored[at.WEIGHTS_AT], n):
                return 4 * e + BAD_BUFFER
            if size == 8 and _turns_non_finite(np.float64(0), values, stored[at.WEIGHTS_AT], n):
                return 4 * e + BAD_BUFFER
    return -1
