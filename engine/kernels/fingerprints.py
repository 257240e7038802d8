"""64-bit hashes of memory."""

from typing import Any

import numpy as np

from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.hashing import digest, mix
from hogwild.engine.compiler.intrinsics import pointer
from hogwild.engine.compiler.vectors import LINE_BYTES, load


@helper
def _line_at(address: int, size: int) -> Any:
    return load(np.float64(0), address, size)


@helper
def _add_run(sums: Any, address: int, start: int, size: int) -> Any:
    """Adds a run's bytes to the sums, from `start`, which must begin a cache line."""
    whole = max(size & -LINE_BYTES, start)
    for offset in range(start, whole, LINE_BYTES):
        sums = mix(sums, _line_at(address + offset, np.int64(LINE_BYTES)), offset >> 6)
    if whole < size:
        sums = mix(sums, _line_at(address + whole, size - whole & -8), whole >> 6)
        for offset in range(size & -8, size):  # less than a word
            byte = _line_at(0, np.int64(0)) + np.float64(pointer(np.uint8(0), address)[offset])
            sums = mix(sums, byte, offset)
    return sums


@noinline
def fingerprint(address: int, size: int) -> int:
    return int(digest(_add_run(_line_at(0, np.int64(0)), address, np.int64(0), size)))


@kernel
def of_memory(address: int, size: int) -> int:
    return int(fingerprint(address, size))
