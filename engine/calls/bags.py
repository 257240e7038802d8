"""The arguments and results of `kernels.bags`, which pools a lookup's rows and scatters its gradient over them."""

import operator
from typing import Annotated, NamedTuple

import numpy as np

from hogwild.engine.calls.arguments import Array, Float32Rows, Float32s, Int64s
from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use
from hogwild.protocol.lookups import Lookup

UNIT = Unit("bags")
__getattr__ = on_first_use(globals(), UNIT)

VALID, BAD_OFFSETS = -1, -2  # what `check` returns, unless it is the position of an id that is out of range
ANY_ID = -(1 << 63), (1 << 63) - 1  # the bounds of a keyed table's ids
# What a read does about an id that has no row.
GIVES_UP, READS_ZEROS, READS_FIRST_VALUES = range(3)
MOST_USES = 1 << 30
GRADIENT_WORDS = 48
Gradients = Annotated[np.ndarray, Array("int64", (None, GRADIENT_WORDS))]  # as `list_gradient` writes them


class LookupArgs(NamedTuple):
    """The fields of a `protocol.lookups.Lookup`."""

    tensor: int
    kind: int
    ids: Int64s
    pooling: int
    offsets: Int64s
    weights: Float32s
    values: Float32Rows


_fields_of = operator.attrgetter(*LookupArgs._fields)


def lookup_args(lookup: Lookup) -> LookupArgs:
    return tuple.__new__(LookupArgs, _fields_of(lookup))  # several times quicker than calling the class
