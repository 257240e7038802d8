"""Moving values between the server's types and a worker's, clipping them on the way."""

import math
from typing import Any, NamedTuple

import numpy as np

from hogwild.engine.compiler.decorators import helper, noinline
from hogwild.engine.compiler.halves import load_as, store_as
from hogwild.engine.compiler.intrinsics import copy
from hogwild.engine.compiler.vectors import LINE_BYTES, clamp
from hogwild.protocol import entries
from hogwild.protocol.entries import NO_CLIPPING, Clipping

size_as, offsets_size = helper(entries.size_as), helper(entries.offsets_size)


class Conversion(NamedTuple):
    target: int
    target_type: int
    source: int
    source_type: int
    size: int  # in bytes of the server's type


@helper
def clamps(low: float, high: float) -> bool:
    return (low > -math.inf) | (high < math.inf)


@helper
def clips(clipping: Clipping) -> bool:
    return bool(clamps(clipping[0], clipping[1]) | (clipping[2] != 1))


@helper
def clip(line: Any, clipping: Clipping) -> Any:
    low, high, scale = clipping
    return (clamp(line, low, high) if clamps(low, high) else line) * scale


@helper
def _convert_lines(like: Any, conversion: Conversion, clipping: Clipping) -> None:
    target, target_type, source, source_type, size = conversion
    whole = size & -LINE_BYTES
    for i in range(0, whole, LINE_BYTES):
        line = clip(load_as(like, source + size_as(i, source_type), LINE_BYTES, source_type), clipping)
        store_as(target + size_as(i, target_type), line, LINE_BYTES, target_type)
    if whole < size:
        line = clip(load_as(like, source + size_as(whole, source_type), size - whole, source_type), clipping)
        store_as(target + size_as(whole, target_type), line, size - whole, target_type)


@noinline
def convert(conversion: Conversion, itemsize: int, clipping: Clipping) -> None:
    """`itemsize` is that of the server's type, which must be a float."""
    if itemsize == 4:
        _convert_lines(np.float32(0), conversion, clipping)
    else:
        _convert_lines(np.float64(0), conversion, clipping)


@noinline
def copy_as(target: int, target_type: int, source: int, source_type: int, size: int) -> None:
    """Copies values that take `size` bytes on the server, converting them if the two types differ."""
    if target_type == source_type:
        copy(target, source, size_as(size, source_type))
    else:
        convert(Conversion(target, target_type, source, source_type, size), np.int64(4), NO_CLIPPING)
