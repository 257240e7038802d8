"""Atomic operations for Python code, each of which is a full fence.

They are not kernels, so that a server which applies no push compiles nothing.
"""

import ctypes
import functools
from collections.abc import Callable

from hogwild.engine.calls import cpu, loader


def source() -> str:
    fence = "" if cpu.ATOMICS_ARE_FENCES else "fence seq_cst"
    return f"""
        define i64 @fetch_add(ptr %word, i64 %amount) {{
          %old = atomicrmw add ptr %word, i64 %amount seq_cst
          {fence}
          ret i64 %old
        }}
        define i64 @compare_and_swap(ptr %word, i64 %old, i64 %new) {{
          %outcome = cmpxchg ptr %word, i64 %old, i64 %new seq_cst seq_cst
          {fence}
          %swapped = extractvalue {{i64, i1}} %outcome, 1
          %result = zext i1 %swapped to i64
          ret i64 %result
        }}
    """


@functools.cache
def _functions() -> tuple[Callable[[int, int], int], Callable[[int, int, int], int]]:
    (engine := loader.new_engine(source())).finalize_object()
    word, address = ctypes.c_int64, ctypes.c_void_p
    return (
        ctypes.PYFUNCTYPE(word, address, word)(engine.get_function_address("fetch_add")),
        ctypes.PYFUNCTYPE(word, address, word, word)(engine.get_function_address("compare_and_swap")),
    )


def compare_and_swap(address: int, old: int, new: int) -> bool:
    return _functions()[1](address, old, new) != 0


def fetch_add(address: int, amount: int) -> int:
    return _functions()[0](address, amount)
