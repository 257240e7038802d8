"""What the kernels need beyond plain numba: raw pointers, atomics, ordering, and a safe cache."""

import functools
import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hogwild.protocol import entries as table
from hogwild.protocol import limits, rules

_BYTES = ir.IntType(8).as_pointer()
_WORDS = ir.IntType(64).as_pointer()
_INNER = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
FLUSH_DENORMALS = 0x9F80  # the default mode, plus flush-to-zero


@functools.cache
def _source_digest() -> str:
    sources = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        *(Path(str(m.__file__)) for m in (limits, rules, table)),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def kernel(signature: str, *, nogil: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """Compiles an entry point now, or loads it from numba's cache. No fastmath: it deletes NaN checks."""

    def compile_now(function: Callable[..., Any]) -> Any:
        # numba's cache watches only the defining file, but is filed under this name.
        function.__qualname__ += f"_{_source_digest()}"
        options = {"nogil": nogil, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # no folder to cache in
            return numba.njit(signature, **options)(function)

    return compile_now


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call. It is cached as part of them."""
    return numba.njit(forceinline=True, **_INNER)(function)


def stage(function: Callable[..., Any]) -> Any:
    """As `helper`, but too large to be worth copying into each caller."""
    return numba.njit(**_INNER)(function)


@intrinsic
def pointer(_: Any, like: Any, address: Any) -> Any:
    """`address` as a pointer to values of the type of `like`."""
    result = types.CPointer(types.unliteral(like))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(result))

    return result(like, types.int64), emit


@helper
def words(address: int) -> Any:
    return pointer(np.int64(0), address)


@helper
def floats(address: int) -> Any:
    return pointer(np.float64(0), address)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _copy_line(_: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, ir.VectorType(ir.IntType(64), 8).as_pointer()) for address in args)
        builder.store(builder.load(start, align=1), to, align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@helper
def copy(target: int, source: int, size: int) -> None:
    """A cache line at a time: from a few kilobytes up memcpy uses `rep movsb`, which some CPUs do badly."""
    whole = size & ~63
    for offset in range(0, whole, 64):
        _copy_line(target + offset, source + offset)
    if whole < size:
        _memcpy(target + whole, source + whole, size - whole)


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to a 64-bit word and returns what it held. Also a full fence."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _WORDS), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def in_order(_: Any) -> Any:
    """Keeps earlier stores before later ones, so that a kill leaves a prefix of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def drain(_: Any) -> Any:
    """Finishes streamed stores, which no weaker fence orders."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() == "x86_64":
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence"), [])
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def atomic_swap(_: Any, address: Any, value: Any) -> Any:
    """Atomically replaces a 64-bit word and returns what it held. Also a full fence."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", builder.inttoptr(args[0], _WORDS), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets this thread's floating-point mode and returns the old one. Only x86 is slow on denormals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() != "x86_64":
            return args[0]
        word, kind = ir.IntType(32), ir.FunctionType(ir.VoidType(), [_BYTES])
        get, put = (
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{op}mxcsr") for op in ("st", "ld")
        )
        slot = cgutils.alloca_once(builder, word)
        builder.call(get, [builder.bitcast(slot, _BYTES)])
        old = builder.load(slot)
        builder.store(builder.trunc(args[0], word), slot)
        builder.call(put, [builder.bitcast(slot, _BYTES)])
        return builder.zext(old, ir.IntType(64))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit
