"""A table's initial values. A row's depend only on its id and the table's seed, so sharding does not change them."""

from typing import Any

from hogwild.engine.calls.arguments import (
    Float32Rows,
)
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import address_of, mix
from hogwild.engine.compiler.randomness import exponent, mantissa, uniform
from hogwild.engine.compiler.vectors import LINE_BYTES, sqrt, store


@helper
def _normal(u: Any) -> Any:
    """The quantile √2·erfinv(u), to 0.03%. Both polynomials are least-squares fits.

    Nothing here is fused or approximated by the CPU, so that all CPUs agree.
    """
    tail = (1.0 - u) * (1.0 + u)
    m = mantissa(tail)
    log2 = ((((0.0434343 * m - 0.4049157) * m + 1.594069) * m - 3.4927758) * m + 5.0471065) * m - 2.7868866
    s = sqrt(1.0 - exponent(tail) - log2)
    ratio = (((0.0271365 - 0.0014449 * s) * s - 0.196107) * s + 0.651443) * s - 0.8114357
    return u * ((ratio * s + 0.7886304) * s + 0.7947899)


@noinline
def init_row(row_at: int, size: int, seed: int, std: float, id_: int) -> None:
    key, whole = mix(mix(id_) ^ seed), size & -LINE_BYTES
    for i in range(0, whole, LINE_BYTES):
        store(row_at + i, _normal(uniform(key, i >> 2)) * std + 0.0, LINE_BYTES)  # adding 0.0 turns -0.0 into 0.0
    if whole < size:
        store(row_at + whole, _normal(uniform(key, whole >> 2)) * std + 0.0, size - whole)


@kernel
def init_rows(rows: Float32Rows, *, seed: int, std: float, first_id: int) -> None:
    size = 4 * rows.shape[1]
    for row in range(len(rows)):
        init_row(address_of(rows) + row * size, size, seed, std, first_id + row)
