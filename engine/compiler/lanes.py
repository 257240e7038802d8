"""Splits a kernel's work into lanes, and runs them on several threads without leaving the kernel."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hogwild.engine.compiler.intrinsics import emit_call
from hogwild.engine.layout import MAX_LANES

_WORD, _HALF_WORD, _POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


def _callee(dispatcher: Any, signature: Any) -> Callable[..., Any]:
    """Returns `call(context, builder, values)`, which emits a call of the function and returns its result."""
    if apart := getattr(dispatcher, "apart", None):
        if signature != apart.signature:
            raise TypeError(f"{apart.symbol} is compiled as {apart.signature}, and called as {signature}")
        symbol, libraries = apart.symbol, []
    else:
        dispatcher.compile(signature)
        compiled = dispatcher.overloads[signature.args]
        symbol, libraries = compiled.fndesc.mangled_name, [compiled.library]

    def call(context: Any, builder: Any, values: Any) -> Any:
        context.add_linking_libs(libraries)
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        function = cgutils.get_or_insert_function(builder.module, kind, symbol)
        return context.call_conv.call_function(builder, function, signature.return_type, signature.args, values)[1]

    return call


def _emit_member(context: Any, module: Any, call: Callable[..., Any], job_type: Any) -> Any:
    """Emits what each thread runs. The calling thread starts with lane 0, and all take lanes until none is left."""
    member = ir.Function(module, ir.FunctionType(_POINTER, [_POINTER]), module.get_unique_name("lane_member"))
    member.linkage = "internal"
    builder = ir.IRBuilder(member.append_basic_block())
    job = builder.bitcast(member.args[0], job_type.as_pointer())
    args, caller, lanes, untaken, least = (cgutils.gep_inbounds(builder, job, 0, field) for field in range(5))
    entry, take, test, work, done = builder.block, *(member.append_basic_block() for _ in range(4))
    builder.cbranch(
        builder.icmp_signed("==", emit_call(builder, "pthread_self", _WORD), builder.load(caller)), test, take
    )

    builder.position_at_end(take)
    taken = builder.atomic_rmw("add", untaken, _WORD(1), "monotonic")
    builder.branch(test)

    builder.position_at_end(test)
    lane = builder.phi(_WORD)
    lane.add_incoming(_WORD(0), entry)
    lane.add_incoming(taken, take)
    builder.cbranch(builder.icmp_signed("<", lane, builder.load(lanes)), work, done)

    builder.position_at_end(work)
    values = [*cgutils.unpack_tuple(builder, builder.load(args)), lane, builder.load(lanes)]
    builder.atomic_rmw("umin", least, call(context, builder, values), "monotonic")
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret(_POINTER(None))
    return member


def _emit_new_threads(builder: Any, member: Any, job: Any, threads: Any) -> None:
    """If a thread cannot be started, the others take its lanes."""
    ids, started = cgutils.alloca_once(builder, _WORD, size=MAX_LANES), cgutils.alloca_once_value(builder, _WORD(0))
    with cgutils.for_range(builder, builder.sub(threads, _WORD(1))):
        count = builder.load(started)
        error = emit_call(builder, "pthread_create", _HALF_WORD, builder.gep(ids, [count]), _POINTER(None), member, job)
        builder.store(builder.add(count, builder.zext(cgutils.is_null(builder, error), _WORD)), started)
    builder.call(member, [job])
    with cgutils.for_range(builder, builder.load(started)) as loop:
        emit_call(builder, "pthread_join", _HALF_WORD, builder.load(builder.gep(ids, [loop.index])), _POINTER(None))


@intrinsic
def run_lanes(_: Any, split: Any, function: Any, args: Any) -> Any:
    """Calls `function(*args, lane, lanes)` for every lane. Returns the least result that is not -1, or -1."""
    call = _callee(function.dispatcher, types.int64(*map(types.unliteral, args), types.int64, types.int64))

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lanes, threads, pool = cgutils.unpack_tuple(builder, values[0])
        fields = [values[2], emit_call(builder, "pthread_self", _WORD), lanes, _WORD(1), _WORD(-1)]
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        member = _emit_member(context, builder.module, call, ir.LiteralStructType([each.type for each in fields]))
        address = builder.bitcast(job, _POINTER)
        with builder.if_else(cgutils.is_null(builder, pool)) as (without_pool, with_pool):
            with without_pool:
                _emit_new_threads(builder, member, address, threads)
            with with_pool:
                parallel = ir.FunctionType(ir.VoidType(), [member.type, _POINTER, _HALF_WORD, _HALF_WORD])
                count, no_flags = builder.trunc(threads, _HALF_WORD), _HALF_WORD(0)
                builder.call(builder.inttoptr(pool, parallel.as_pointer()), [member, address, count, no_flags])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, 4))

    return types.int64(split, function, args), emit
