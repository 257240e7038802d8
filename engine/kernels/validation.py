"""Checks all of a push's values before any is applied. The same pass can copy the gradients and find their norm."""

import math
from typing import Any, NamedTuple

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls.arguments import Entries
from hogwild.engine.calls.faults import BAD_BUFFER, BAD_GRADIENT, BAD_ROWS, NOT_FINITE
from hogwild.engine.compiler import DOUBLES
from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.halves import load_as, store_as
from hogwild.engine.compiler.intrinsics import FLUSH_DENORMALS, floats, prefetch, swap_float_mode, words
from hogwild.engine.compiler.vectors import (
    LINE_BYTES,
    add_up,
    any_nan,
    clamp,
    if_above,
    load,
    mul_add,
    only_first,
    stream,
)
from hogwild.engine.kernels.conversion import clamps, size_as
from hogwild.engine.kernels.spans import CACHED_ELEMENTS, gradient_elements, lane_part
from hogwild.protocol.entries import (
    ACTION,
    BFLOAT16,
    COUNT,
    HEIGHT,
    IDS,
    ITEMSIZE,
    ROWS,
    SCATTERED_ROWS,
    SOURCE,
    SOURCE_TYPE,
    STORED,
    TENSOR,
    WRITE,
)

SHRINK = 2.0**-24  # values are summed as (SHRINK * value)², so that a sum of finite squares stays finite
_BYTES_AHEAD = 1024
_RUN_BYTES = 16 << 10  # summed in the values' own type; a longer run would lose precision


class Gradients(NamedTuple):
    """A push's gradients, and the bounds that they are clamped to for their norm."""

    entries: Entries
    source: int
    low: float
    high: float


class Destination(NamedTuple):
    """Where gradients are copied to as they are checked."""

    entries: Any  # each gradient goes to the SOURCE of its entry here, which must begin a cache line
    source: int  # zero for no copy
    streams: bool


class _Values(NamedTuple):
    address: int
    value_type: int
    low: float
    high: float
    copy_at: int  # zero for no copy
    streams: bool


@helper
def _add_squares(like: Any, values: _Values, offset: int, size: int, sofar: Any) -> Any:
    address, value_type, low, high, copy_at, streamed = values
    line = load_as(like, address + size_as(offset, value_type), size, value_type)
    if streamed and size == LINE_BYTES:
        stream(copy_at + offset, line)
    elif copy_at:
        prefetch(copy_at + size_as(offset, value_type) + _BYTES_AHEAD)
        store_as(copy_at + size_as(offset, value_type), line, size, value_type)
    prefetch(address + size_as(offset, value_type) + _BYTES_AHEAD)
    if clamps(low, high):
        sofar = mul_add(line * line, 0.0, sofar)  # NaN wherever a square is not finite, which clamping would hide
        line = only_first(clamp(line, low, high), size)
    return mul_add(line, line, sofar)


@helper
def _sum_squares(like: Any, values: _Values, size: int) -> float:
    """The result is not finite if any one square is not."""
    zero, quarter, total = load(like, 0, 0), size // 4 & -LINE_BYTES, 0.0
    for start in range(0, quarter, _RUN_BYTES):
        a = b = c = d = zero
        for i in range(start, min(start + _RUN_BYTES, quarter), LINE_BYTES):
            a = _add_squares(like, values, i, LINE_BYTES, a)  # four streams keep more reads in flight than one
            b = _add_squares(like, values, i + quarter, LINE_BYTES, b)
            c = _add_squares(like, values, i + 2 * quarter, LINE_BYTES, c)
            d = _add_squares(like, values, i + 3 * quarter, LINE_BYTES, d)
        total += add_up(a + b + c + d) * SHRINK**2
    rest = 4 * quarter
    if not total < math.inf:  # perhaps only the sum overflowed, so start again, a line at a time
        rest, total = 0, 0.0
    for i in range(rest, size, LINE_BYTES):
        total += add_up(_add_squares(like, values, i, min(size - i, LINE_BYTES), zero) * SHRINK**2)
    return total


@helper
def check_lane(gradients: Gradients, copy: Destination, lane: int, lanes: int) -> tuple[int, float]:
    """Returns the fault in a lane's elements or -1, and their sum of squares after clamping."""
    entries, source, low, high = gradients
    float_mode = swap_float_mode(FLUSH_DENORMALS)
    start, total, squares, fault = 0, gradient_elements(entries), 0.0, -1
    for e in range(len(entries)):
        entry = entries[e]
        if entry[ACTION] < 0:
            continue
        first, last = lane_part(entry[COUNT], start, total, total < CACHED_ELEMENTS, lane, lanes)
        first, last = first & -16, last if last == entry[COUNT] else last & -16  # lanes meet at the end of a line
        start += entry[COUNT]
        if first >= last or entry[HEIGHT] == SCATTERED_ROWS:
            continue
        itemsize, value_type = entry[ITEMSIZE], entry[SOURCE_TYPE]
        skipped, size = size_as(first * itemsize, value_type), itemsize * (last - first)
        address = source + entry[SOURCE] + skipped
        to = copy.source + copy.entries[e, SOURCE] + skipped if copy.source else 0
        single = np.float32(0)
        if DOUBLES and itemsize == 8:
            squares += _sum_squares(np.float64(0), _Values(address, value_type, low, high, to, copy.streams), size)
        elif value_type == STORED and not clamps(low, high):  # the usual cases get loops with fewer branches
            squares += _sum_squares(single, _Values(address, STORED, -math.inf, math.inf, to, copy.streams), size)
        elif value_type == BFLOAT16 and not clamps(low, high):
            squares += _sum_squares(single, _Values(address, BFLOAT16, -math.inf, math.inf, to, False), size)
        else:
            squares += _sum_squares(single, _Values(address, value_type, low, high, to, False), size)
        if not squares < math.inf:
            fault = 4 * e + BAD_GRADIENT
            break
    swap_float_mode(float_mode)
    return fault, squares


@noinline
def check_gradients(gradients: Gradients, sums_at: int, lane: int, lanes: int) -> int:
    """Returns the fault in a lane's elements, or -1. If `sums_at` is set, stores their sum of squares in that array."""
    no_copy = Destination(entries=gradients.entries, source=0, streams=False)
    fault, squares = check_lane(gradients, no_copy, lane, lanes)
    if sums_at:
        floats(sums_at)[lane] = squares
    return int(fault)


@helper
def _lines_gain_invalid(like: Any, descriptor: Any, entry: Any, source: int) -> bool:
    new, new_type, old = source + entry[SOURCE], entry[SOURCE_TYPE], descriptor[at.WEIGHTS_AT]
    size, limit = entry[COUNT] * entry[ITEMSIZE], math.inf if descriptor[at.REFUSES] == NOT_FINITE else 1.0
    zero = found = load(like, 0, 0)
    for i in range(0, size, LINE_BYTES):
        left = min(size - i, LINE_BYTES)
        # Times zero, a finite value gives zero and any other gives NaN. A finite limit lets infinities through.
        before = clamp(load(like, old + i, left), -limit, limit) * 0.0
        after = clamp(load_as(like, new + size_as(i, new_type), left, new_type), -limit, limit) * 0.0
        found = found + if_above(zero + 1.0, before, after, zero)
    return bool(any_nan(found))


@noinline
def _gains_invalid(descriptor: Any, entry: Any, source: int) -> bool:
    """Whether writing a buffer would replace a valid element with one that its descriptor REFUSES."""
    if entry[ITEMSIZE] == 4:
        return bool(_lines_gain_invalid(np.float32(0), descriptor, entry, source))
    return bool(_lines_gain_invalid(np.float64(0), descriptor, entry, source))


@helper
def bad_rows(descriptor: Any, entry: Any, source: int) -> bool:
    ids, least = words(source + entry[IDS]), descriptor[at.FIRST_ROW]
    for i in range(0 if entry[HEIGHT] == SCATTERED_ROWS else entry[ROWS]):
        if not least <= ids[i] < descriptor[at.FIRST_ROW] + descriptor[at.ROW_COUNT]:
            return True
        least = ids[i] + 1
    return False


@helper
def check_rows_and_buffers(addresses: Any, entries: Any, source: int) -> int:
    """Returns the fault, or -1."""
    for e in range(len(entries)):
        entry = entries[e]
        descriptor = addresses[entry[TENSOR]]
        if bad_rows(descriptor, entry, source):
            return 4 * e + BAD_ROWS
        if entry[ACTION] == WRITE and descriptor[at.REFUSES] and _gains_invalid(descriptor, entry, source):
            return 4 * e + BAD_BUFFER
    return -1
