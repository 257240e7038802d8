"""Keeping a kernel's arguments in memory, so that a later kernel can take any number of them."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def store_record(_: Any, address: Any, room: Any, record: Any) -> Any:
    """Writes a tuple, if it fits in `room` bytes, and returns whether it did. Its arrays are not kept alive."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, room, value = args
        fits = builder.icmp_signed(">=", room, room.type(context.get_abi_sizeof(value.type)))
        with builder.if_then(fits):
            builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=8)
        return fits

    return types.boolean(types.int64, types.int64, record), emit


@intrinsic
def load_record(_: Any, like: Any, address: Any) -> Any:
    """Reads a tuple of the type of `like`."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[1], args[0].type.as_pointer()), align=8)

    return like(like, types.int64), emit
