"""FBGEMM's row-wise Adagrad at its best.

The kernel that it generates has seven SSE instructions among its AVX ones, and some CPUs stall at each change from one
kind to the other. Those instructions have AVX encodings of the same length, which this writes over them.
"""

import ctypes
import re
from pathlib import Path

# Two runs of the kernel's code, each as it is generated and in AVX.
_ENCODINGS = (
    ("f30f10c8 c4e37d19c001 f30f58c1", "c5f210c8 c4e37d19c001 c5fa58c1"),  # movss, a vextractf128, addss
    (
        "f30f5ec1 f3430f100c10 f30f58c1 f3430f110410 f30f51c0",  # divss, movss, addss, movss, sqrtss
        "c5fa5ec1 c4817a100c10 c5fa58c1 c4817a110410 c5fa51c0",
    ),
)


class RowWiseKernel:
    """FBGEMM generates it in its first row-wise step, for the whole process."""

    def __init__(self) -> None:
        self._places: list[tuple[int, bytes, bytes]] = []
        self._is_avx = False
        for addresses in re.findall(r"^(\w+)-(\w+) rwx", Path("/proc/self/maps").read_text(), re.MULTILINE):
            start, end = (int(each, 16) for each in addresses)
            code = ctypes.string_at(start, end - start)
            for sse, avx in (map(bytes.fromhex, pair) for pair in _ENCODINGS):
                self._places += [(start + found.start(), sse, avx) for found in re.finditer(re.escape(sse), code)]

    @property
    def is_found(self) -> bool:
        """Another release, or another CPU, may have other code."""
        return len({sse for _, sse, _ in self._places}) == len(_ENCODINGS)

    def encode(self, in_avx: bool) -> None:
        for address, sse, avx in self._places if in_avx != self._is_avx else ():
            ctypes.memmove(address, avx if in_avx else sse, len(sse))
        self._is_avx = in_avx
