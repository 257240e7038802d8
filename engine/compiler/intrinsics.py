"""Raw pointers, atomics, the order of stores, and calls into the C library."""

import fcntl
import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hogwild.engine.calls import cpu
from hogwild.engine.compiler.decorators import helper

_BYTES = ir.IntType(8).as_pointer()
_WORDS = ir.IntType(64).as_pointer()
FLUSH_DENORMALS = 0x9F80  # the default mode, plus flush-to-zero


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Calls a function of the C library, or one of LLVM's own."""
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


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
def address_of(array: Any) -> Any:
    return np.int64(array.ctypes.data)


@helper
def floats(address: int) -> Any:
    return pointer(np.float64(0), address)


@intrinsic(prefer_literal=True)
def zeroed_stack(_: Any, size: Any) -> Any:
    """The address of `size` zero bytes, which last until the calling function returns. `size` must be a constant."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(ir.IntType(64), (size.literal_value + 7) // 8), zfill=True)
        return builder.ptrtoint(room, ir.IntType(64))

    return types.int64(size), emit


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
    """Copies a cache line at a time. From a few kilobytes up memcpy uses `rep movsb`, which is slow on some CPUs."""
    fours, whole = size & ~255, size & ~63
    for offset in range(0, fours, 256):  # unrolled, since a table's row is often just four lines
        to, start = target + offset, source + offset
        _copy_line(to, start), _copy_line(to + 64, start + 64)
        _copy_line(to + 128, start + 128), _copy_line(to + 192, start + 192)
    for offset in range(fours, whole, 64):
        _copy_line(target + offset, source + offset)
    if whole < size:
        _memcpy(target + whole, source + whole, size - whole)


@intrinsic
def same_bytes(_: Any, first: Any, second: Any, size: Any) -> Any:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = (builder.inttoptr(address, _BYTES) for address in args[:2])
        return cgutils.is_null(builder, emit_call(builder, "memcmp", ir.IntType(32), *starts, args[2]))

    return types.boolean(types.int64, types.int64, types.int64), emit


def _emit_atomic(builder: Any, operation: str, address: Any, value: Any) -> Any:
    old = builder.atomic_rmw(operation, builder.inttoptr(address, _WORDS), value, "seq_cst")
    if not cpu.ATOMICS_ARE_FENCES:
        builder.fence("seq_cst")
    return old


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to a 64-bit word and returns what it held. Also a full fence."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_atomic(builder, "add", *args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def scramble(_: Any, number: Any) -> Any:
    """Multiplies by a large odd number, wrapping around. With `*`, LLVM may assume that nothing overflows."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.mul(args[0], ir.IntType(64)(0x2545F4914F6CDD1D))

    return types.int64(types.int64), emit


@helper
def mix(number: int) -> int:
    """A bijective hash. Each bit of the result depends on every bit of the number."""
    number = scramble(number ^ (number >> 32 & 0xFFFFFFFF))
    return int(scramble(number ^ (number >> 32 & 0xFFFFFFFF)))


@intrinsic
def fence(_: Any) -> Any:
    """Keeps earlier stores before later ones, so that a kill leaves a prefix of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def stream_fence(_: Any) -> Any:
    """Finishes streamed stores, which `fence` does not order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() == "x86_64":
            emit_call(builder, "llvm.x86.sse.sfence", ir.VoidType())
        builder.fence("acq_rel")
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_call(builder, "sched_yield", ir.IntType(32))
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def is_locked(_: Any, descriptor: Any, byte: Any) -> Any:
    """Whether a byte of a file is locked through any other opening of it. An error counts as locked."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        short, word, long = ir.IntType(16), ir.IntType(32), ir.IntType(64)
        fields = [short(fcntl.F_WRLCK), short(0), args[1], long(1), word(0)]  # struct flock
        query = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        call = cgutils.get_or_insert_function(builder.module, ir.FunctionType(word, [word, word], True), "fcntl")
        builder.call(call, [builder.trunc(args[0], word), word(fcntl.F_OFD_GETLK), query])
        return builder.icmp_signed("!=", builder.load(cgutils.gep_inbounds(builder, query, 0, 0)), short(fcntl.F_UNLCK))

    return types.boolean(types.int64, types.int64), emit


@intrinsic
def atomic_swap(_: Any, address: Any, value: Any) -> Any:
    """Atomically replaces a 64-bit word and returns what it held. Also a full fence."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_atomic(builder, "xchg", *args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets this thread's floating-point mode and returns the old one. Only x86 is slow on denormals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() != "x86_64":
            return args[0]
        word = ir.IntType(32)
        slot = cgutils.alloca_once(builder, word)
        emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))
        old = builder.load(slot)
        builder.store(builder.trunc(args[0], word), slot)
        emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))
        return builder.zext(old, ir.IntType(64))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for_reading, keep_close, as_data = map(ir.IntType(32), (0, 3, 1))
        address = builder.inttoptr(args[0], _BYTES)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, keep_close, as_data)
        return context.get_dummy_value()

    return types.void(types.int64), emit
