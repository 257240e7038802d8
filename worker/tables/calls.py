"""One call of a table that lives on the servers: its arguments as a lookup, and its place in autograd."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import bags
from hogwild.engine.calls.splits import COPY_COST
from hogwild.protocol import limits
from hogwild.protocol.errors import HogwildError, LimitError
from hogwild.protocol.lookups import GRADIENT, NO_OFFSETS, SEE, Lookup, signed, too_much_to_read
from hogwild.protocol.shortage import reason_for
from hogwild.worker import torch_internals
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.tables.rows import as_sparse, sparse
from hogwild.worker.threads import split_updating

Ids = Tensor | np.ndarray | Iterable[int]


def _address_of(values: Tensor) -> int:
    """Zero unless a kernel can read them there. Going by way of numpy takes several times as long."""
    try:
        return values.data_ptr() if type(values) is Tensor and values.is_cpu and not values.is_neg() else 0
    except RuntimeError:  # it is sparse, or stands for another
        return 0


def copied(values: Tensor, dtype: type) -> np.ndarray:
    """A script may change its own before the step."""
    try:
        array = values.numpy()
    except (RuntimeError, TypeError):  # it is on a GPU, has a graph, or has a type that numpy lacks
        array = (values.float() if values.is_floating_point() else values).numpy(force=True)
    return array.astype(dtype, "C")


def _copied_rows(gradient: Tensor) -> np.ndarray:
    address = _address_of(gradient) if gradient.dtype is torch.float32 else 0
    if not address or len(strides := gradient.stride()) != 2 or strides[1] != 1:
        return copied(gradient, np.float32).reshape(-1, gradient.shape[-1])
    rows = np.empty(gradient.shape, np.float32)
    bags.gather(address, 4 * strides[0], rows, split_updating(COPY_COST * rows.size))
    return rows


def room_for(shape: tuple[int, ...]) -> np.ndarray:
    """For a lookup's values."""
    if (size := 4 * math.prod(shape)) > limits.LOOKUP_BYTES:
        raise too_much_to_read(size)
    try:
        return np.empty(shape, np.float32)
    except MemoryError as error:
        raise LimitError(f"{reason_for(error)}. Or read the table in parts") from None


def as_ids(ids: Ids) -> Tensor:
    if isinstance(ids, Tensor | np.ndarray):
        given = ids if isinstance(ids, Tensor) else torch.from_numpy(ids.copy())
        return given if given.numel() else given.long()  # `torch.tensor([])` is float
    return torch.tensor([signed(each) for each in ids], dtype=torch.int64, device="cpu")


def checked_ids(input: Tensor, rows: int | None) -> np.ndarray:
    least, most = bags.ANY_ID if rows is None else (0, rows - 1)
    if input.is_nested or input.layout is not torch.strided:
        raise TypeError("ids must be a plain tensor, not a nested or sparse one. Pass values(), and to a bag offsets")
    if input.dtype is torch.int64 and (address := _address_of(input)) and input.is_contiguous():
        position = bags.take_ids(address, ids := np.empty(input.numel(), np.int64), least, most)
    elif input.dtype in (torch.int64, torch.int32, torch.uint64):  # numpy keeps the bits of a uint64
        position = bags.check(ids := copied(input, np.int64).ravel(), NO_OFFSETS, least, most)
    else:
        raise TypeError(f"ids must be int64, int32 or uint64, got {input.dtype}")
    if position != bags.VALID:
        raise IndexError(f"id {ids[position]} is out of range for a table of {rows} rows")
    return ids


def checked_offsets(offsets: Tensor, ids: np.ndarray) -> np.ndarray:
    if offsets.dim() != 1 or (offsets.dtype is not torch.int64 and offsets.dtype is not torch.int32):
        raise ValueError(f"offsets must be one dimension of int64 or int32, got {list(offsets.shape)}, {offsets.dtype}")
    starts = copied(offsets, np.int64)
    if bags.check(ids, starts, *bags.ANY_ID) != bags.VALID:
        raise ValueError(f"offsets must start at 0, never fall, and be at most {len(ids)}, the number of ids")
    return starts


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Placeholder, call: tuple[Tensor, Lookup, int | None, bool]) -> Tensor:
        result, lookup, padding, is_training = call
        ctx.call = weight, lookup.ids, lookup.pooling, lookup.offsets, lookup.weights, padding
        ctx.was_seen = lookup.kind == SEE or (
            is_training and weight.source.held is None and torch_internals.in_backward()
        )  # or recomputed
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        weight, ids, pooling, offsets, weights, padding = ctx.call
        trains, is_hooked, has_gradient = torch_internals.gradient_state(weight)
        if not trains or weight.is_muted:  # it may have been frozen since
            return None, None
        lookup = Lookup(0, GRADIENT, ids, pooling, offsets, weights, _copied_rows(gradient))
        if torch.is_grad_enabled() and not weight.keyed:
            return _differentiable(lookup, gradient, weight, padding), None
        if padding is not None:
            lookup = lookup.only(ids != padding)
        is_usual = torch_internals.fills_every_grad() and not is_hooked
        if not weight.keyed and (has_gradient or not is_usual):
            return as_sparse(lookup, weight.shape[0], weight.device)[0], None
        if is_usual or _is_wanted(ctx.next_functions[0][0], is_hooked):
            weight.unshown.append(lookup)
            if weight.keyed and not ctx.was_seen:
                weight.unseen.append(ids)
        return None, None


# `attach(weight, (result, lookup, padding, is_training))` has the result's gradient left on the weight, as a lookup.
attach = torch_internals.applier(_Rows)


def _differentiable(lookup: Lookup, gradient: Tensor, weight: Placeholder, padding: int | None) -> Tensor:
    """For `create_graph=True`."""
    sums = lookup.as_sum() if padding is None else lookup.as_sum().only(lookup.ids != padding)
    owners = np.repeat(np.arange(sums.bags), np.diff(sums.offsets, append=len(sums.ids)))
    ids, places, weights = (torch.from_numpy(each).to(weight.device) for each in (sums.ids, owners, sums.weights))
    rows = gradient.reshape(-1, weight.shape[1]).to(weight.device, torch.float32)[places] * weights[:, None]
    return sparse(ids, rows, weight.shape, False)


def _is_wanted(accumulator: Any, is_hooked: bool) -> bool:
    """Of a keyed table's gradient."""
    try:
        if not is_hooked:
            return bool(torch_internals.will_run(accumulator))
    except RuntimeError:
        pass
    raise HogwildError(
        "a keyed table's gradient does not pass through autograd, so neither hooks on its weight nor"
        " torch.autograd.grad can have it. Call backward(), and then read weight.grad"
    )
