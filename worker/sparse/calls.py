"""One call of a table that lives on the servers: its arguments as a lookup, and its place in autograd."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import bags
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import GRADIENT, NO_OFFSETS, Lookup
from hogwild.worker import torch_internals
from hogwild.worker.sparse.gradients import as_sparse
from hogwild.worker.sparse.placeholder import Placeholder


class Reader(Protocol):
    """What answers for a table: an optimizer, or what `hogwild.pull` has left."""

    @property
    def is_open(self) -> bool: ...

    @property
    def needs_rows(self) -> bool:
        """Whether bags must be pooled here, from rows that may be read a second time."""

    def look_up(self, lookup: Lookup, result: Tensor) -> Tensor:
        """Returns the result, filled or awaiting its values."""

    def prefetch(self, lookup: Lookup) -> None: ...

    def top_k(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]: ...

    def rows(self) -> int: ...


def copied(values: Tensor, dtype: type) -> np.ndarray:
    """Flat. A script may change its own before the step."""
    return (
        (values.numpy() if values.is_cpu and not values.requires_grad else values.numpy(force=True))
        .astype(dtype, "C")
        .ravel()
    )


def checked_ids(input: Tensor, rows: int | None) -> np.ndarray:
    if input.dtype is not torch.int64 and input.dtype is not torch.int32:
        raise TypeError(f"ids must be int64 or int32, got {input.dtype}")
    ids = copied(input, np.int64)
    if rows is not None and (position := bags.check(ids, NO_OFFSETS, 0, rows - 1)) != bags.SOUND:
        raise IndexError(f"id {ids[position]} is out of range for a table of {rows} rows")
    return ids


def checked_offsets(offsets: Tensor, ids: np.ndarray) -> np.ndarray:
    if offsets.dim() != 1 or (offsets.dtype is not torch.int64 and offsets.dtype is not torch.int32):
        raise ValueError(f"offsets must be one dimension of int64 or int32, got {list(offsets.shape)}, {offsets.dtype}")
    starts = copied(offsets, np.int64)
    if bags.check(ids, starts, -(1 << 63), (1 << 63) - 1) != bags.SOUND:
        raise ValueError(f"offsets must start at 0, never fall, and be at most {len(ids)}, the number of ids")
    return starts


class Rows(torch.autograd.Function):
    """An empty result, for a reader to fill. Its gradient is left on the table's weight, as a lookup."""

    @staticmethod
    def forward(
        ctx: Any, weight: Placeholder, lookup: Lookup, shape: tuple[int, ...], like: Tensor, padding: int | None
    ) -> Tensor:
        ctx.call = weight, lookup.ids, lookup.pooling, lookup.offsets, lookup.weights, padding
        return like.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        weight, ids, pooling, offsets, weights, padding = ctx.call
        values = copied(gradient if gradient.dtype is torch.float32 else gradient.float(), np.float32)
        lookup = Lookup(0, GRADIENT, ids, pooling, offsets, weights, values.reshape(-1, gradient.shape[-1]))
        if padding is not None:
            lookup = lookup.only(ids != padding)
        is_usual = torch_internals.fills_every_grad() and not torch_internals.has_gradient_hooks(weight)
        if not (is_usual or weight.keyed):
            return as_sparse(lookup, weight.shape[0], weight.device)[0], None, None, None, None
        if is_usual or _is_wanted(weight, ctx.next_functions[0][0]):
            weight.unshown.append(lookup)
        return None, None, None, None, None


def _is_wanted(keyed: Placeholder, accumulator: Any) -> bool:
    try:
        if not torch_internals.has_gradient_hooks(keyed):
            return bool(torch_internals.will_run(accumulator))
    except RuntimeError:
        pass
    raise HogwildError(
        "a keyed table's gradient does not pass through autograd, so neither hooks on its weight nor"
        " torch.autograd.grad can have it. Call backward(), and then read weight.grad"
    )
