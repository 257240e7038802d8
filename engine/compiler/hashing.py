"""A hash of cache lines, as in UMAC's NH: each word is keyed by its place, and the products of its halves are summed.

The sums are eight 64-bit integers, carried in a line of float64 that no arithmetic touches.
"""

import hashlib
import struct
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hogwild.engine.compiler.intrinsics import emit_call
from hogwild.engine.compiler.vectors import repeat

_WORD = ir.IntType(64)
_WORDS = ir.VectorType(_WORD, 8)
# Fixed pseudo-random keys. If they were multiples of one number, some changes would cancel out.
_KEY_STEP, *_FIRST_KEYS = struct.unpack("<9q", hashlib.shake_128(b"hogwild").digest(72))


@intrinsic
def mix(_: Any, sums: Any, line: Any, number: Any) -> Any:
    """Adds a line to the sums. `number` is its position, which selects its keys."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        before, words = (builder.bitcast(each, _WORDS) for each in args[:2])
        shift = repeat(builder, builder.mul(args[2], _WORD(_KEY_STEP | 1)), 8)
        keyed = builder.xor(words, builder.add(shift, _WORDS(_FIRST_KEYS)))
        product = builder.mul(builder.and_(keyed, _WORDS([0xFFFFFFFF] * 8)), builder.lshr(keyed, _WORDS([32] * 8)))
        return builder.bitcast(builder.add(before, builder.add(product, words)), args[0].type)

    return sums(sums, line, types.int64), emit


@intrinsic
def digest(_: Any, sums: Any) -> Any:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_call(builder, "llvm.vector.reduce.add.v8i64", _WORD, builder.bitcast(args[0], _WORDS))

    return types.int64(sums), emit
