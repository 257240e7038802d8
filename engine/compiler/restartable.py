"""Changing weights in place, with no pause between reading one and writing it.

A worker that was preempted there would write back an old value, and undo every push since. So on x86 the read and write
are in a restartable sequence (Linux's rseq): a thread that is interrupted inside one starts it again.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hogwild.engine.calls.loader import SEQUENCE_AT
from hogwild.engine.compiler import LEVEL
from hogwild.engine.compiler.vectors import LINE_BYTES, repeat

_WORD, _INDEX = ir.IntType(64), ir.IntType(32)
_REGISTER_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32}.get(LEVEL, 16)
# Its operands: the result, a spare register, the address, `keep`, `move`, and where the thread notes its sequence.
_SEQUENCE = """
0:  leaq 3f(%rip), $1
    movq $1, %fs:($5)
1:  vmul{kind} ($2), $3, $0
    vsub{kind} $4, $0, $0
    {store} $0, ($2)
2:  .subsection 1
    .balign 32
3:  .quad 0, 1b, 2b - 1b, 4f
    .long 0x53053053
4:  jmp 0b
    .previous
"""


def _in_a_sequence(builder: Any, address: Any, keep: Any, move: Any, sequence_at: Any) -> Any:
    """Emits the change of one register, which holds a vector or a single value."""
    packed = isinstance(move.type, ir.VectorType)
    kind = "sp"[packed] + "sd"[(move.type.element if packed else move.type) == ir.DoubleType()]
    text = _SEQUENCE.format(kind=kind, store=f"vmovu{kind}" if packed else f"vmov{kind}")
    arguments = [address, keep, move, sequence_at]
    signature = ir.FunctionType(ir.LiteralStructType([move.type, _WORD]), [each.type for each in arguments])
    return builder.extract_value(builder.asm(signature, text, "=&v,=&r,r,v,v,r,~{memory}", arguments, True), 0)


def _plainly(builder: Any, address: Any, keep: Any, move: Any, _: Any) -> Any:
    builder.fence("acq_rel", "singlethread")  # a compiler barrier is enough, since a kill comes between instructions
    where = builder.inttoptr(address, move.type.as_pointer())
    builder.store(result := builder.fsub(builder.fmul(builder.load(where, align=1), keep), move), where, align=1)
    return result


def _whole_line(builder: Any, change: Any, address: Any, keep: Any, moves: Any, sequence_at: Any) -> Any:
    total, parts = moves.type.count, []
    count = total * _REGISTER_BYTES // LINE_BYTES
    for first in range(0, total, count):
        move = builder.shuffle_vector(moves, moves, ir.VectorType(_INDEX, count)(list(range(first, first + count))))
        start = builder.add(address, _WORD(first * LINE_BYTES // total))
        parts.append(change(builder, start, repeat(builder, keep, count), move, sequence_at))
    while len(parts) > 1:
        count *= 2
        both = ir.VectorType(_INDEX, count)(list(range(count)))
        parts = [builder.shuffle_vector(*parts[number : number + 2], both) for number in range(0, len(parts), 2)]
    return parts[0]


def _part_of_a_line(builder: Any, change: Any, address: Any, keep: Any, moves: Any, sequence_at: Any, size: Any) -> Any:
    itemsize, result = _WORD(LINE_BYTES // moves.type.count), cgutils.alloca_once_value(builder, moves.type(None))
    with cgutils.for_range(builder, builder.udiv(size, itemsize)) as loop:
        start = builder.add(address, builder.mul(loop.index, itemsize))
        value = change(builder, start, keep, builder.extract_element(moves, loop.index), sequence_at)
        builder.store(builder.insert_element(builder.load(result), value, loop.index), result)
    return builder.load(result)


@intrinsic
def shrink_and_move(_: Any, address: Any, keep: Any, move: Any, size: Any) -> Any:
    """Replaces `size` bytes of weights with `keep * weights - move`, and returns that.

    It stores them after all earlier stores, and from the lowest address up. A repair counts on both.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, keep, moves, size = args
        keep, result = (
            context.cast(builder, keep, types.float64, move.element),
            cgutils.alloca_once(builder, moves.type),
        )

        def emit_with(change: Any, sequence_at: Any) -> None:
            with builder.if_else(builder.icmp_signed("==", size, _WORD(LINE_BYTES)), likely=True) as (whole, part):
                with whole:
                    builder.store(_whole_line(builder, change, address, keep, moves, sequence_at), result)
                with part:
                    builder.store(_part_of_a_line(builder, change, address, keep, moves, sequence_at, size), result)

        if _REGISTER_BYTES == 16:
            emit_with(_plainly, None)
            return builder.load(result)
        word = builder.module.globals.get(SEQUENCE_AT) or ir.GlobalVariable(builder.module, _WORD, SEQUENCE_AT)
        sequence_at = builder.load(word)
        with builder.if_else(cgutils.is_not_null(builder, sequence_at), likely=True) as (with_one, without):
            with with_one:
                emit_with(_in_a_sequence, sequence_at)
            with without:
                emit_with(_plainly, None)
        return builder.load(result)

    return move(types.int64, types.float64, move, types.int64), emit
