"""The types that a kernel's parameters are annotated with. Each call is checked against them.

A parameter is an `int`, a `float`, a `bool`, one of the arrays below, or a tuple or `NamedTuple` of those. Addresses
are plain integers, which no check can tell apart, so a kernel takes several of them in a record or by keyword.
"""

from typing import Annotated, NamedTuple

import numpy as np

from hogwild.engine.layout import ADDRESS_COLUMNS
from hogwild.protocol.entries import COLUMNS


class Array(NamedTuple):
    """A C-contiguous numpy array."""

    dtype: str
    shape: tuple[int | None, ...] = (None,)  # None allows any length

    def __str__(self) -> str:
        lengths = ", ".join("any" if length is None else str(length) for length in self.shape)
        return f"a C-contiguous {self.dtype} array of shape [{lengths}]"


Bytes = Annotated[np.ndarray, Array("uint8")]
Int32s = Annotated[np.ndarray, Array("int32")]
Int64s = Annotated[np.ndarray, Array("int64")]
Float32s = Annotated[np.ndarray, Array("float32")]
Float64s = Annotated[np.ndarray, Array("float64")]
Float32Rows = Annotated[np.ndarray, Array("float32", (None, None))]

Entries = Annotated[np.ndarray, Array("int64", (None, COLUMNS))]  # a row for each `protocol.entries.Entry`
Descriptor = Annotated[np.ndarray, Array("int64", (ADDRESS_COLUMNS,))]  # where one tensor lies in this process
Addresses = Annotated[np.ndarray, Array("int64", (None, ADDRESS_COLUMNS))]  # a descriptor for each tensor of a model
