"""Sparse gradients as lists of rows. A table's gradient travels as a lookup, and is shown as a sparse tensor."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.calls import rows
from hogwild.engine.lookups import summed
from hogwild.protocol.lookups import GRADIENT, Lookup
from hogwild.worker.threads import split_updating
from hogwild.worker.torch_internals import sparse_parts, without_subclasses

_MOST_EMPTY_ROWS = 4096


def _flat(ids: Tensor) -> np.ndarray:
    values = ids.numpy() if ids.is_cpu else ids.numpy(force=True)  # forcing takes four more calls into torch
    return np.ascontiguousarray(values.ravel(), np.int64)


def distinct_ids(ids: Tensor) -> np.ndarray:
    return rows.distinct(_flat(ids))


def sum_repeats(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For one or more rows of float32 or float64, on the CPU. Several times quicker than torch's `coalesce`."""
    values, grouping = values.contiguous(), rows.grouped(_flat(ids))
    found, (count, *row_shape) = grouping[0], values.shape
    sums, split = values.new_empty((len(found), *row_shape)), split_updating(values.numel())
    rows.sum_groups(grouping, values.data_ptr(), sums.data_ptr(), values.nbytes // count, values.itemsize, split)
    return torch.from_numpy(found), sums


def sparse(ids: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, shape, is_coalesced=coalesced, check_invariants=False)


def ids_and_values(gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A gradient of any sparse layout as whole rows, on its own device."""
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.dtype is not dtype:
        gradient = gradient.to(dtype)
    if gradient.layout is not torch.sparse_coo:
        gradient = gradient.to_sparse_coo()
    indices, values = sparse_parts(gradient)
    if indices.shape[0] > 1:  # a tensor's len() is several times slower
        ids, where = indices[0].unique(return_inverse=True)
        whole_rows = values.new_zeros(len(ids), *gradient.shape[1:])
        return ids, whole_rows.index_put_((where, *indices[1:]), values, accumulate=True)
    if gradient.is_cpu and values.shape[0] and not gradient.is_coalesced():
        return sum_repeats(indices, values)
    indices, values = sparse_parts(gradient.coalesce())
    return indices[0], values


def height_for(ids: np.ndarray) -> int:
    """Of a keyed table's gradient. Its empty rows depend on the ids, so that torch refuses to add one for other ids."""
    return len(ids) + zlib.crc32(ids.data) % _MOST_EMPTY_ROWS


class _Gradient(Tensor):
    """A sparse gradient that torch's clipping can take, as frameworks do by default."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        with without_subclasses():
            if function is torch.linalg.vector_norm and len(args) < 3 and "dim" not in keywords:
                values = args[0].coalesce().values().reshape(-1)
                return function(torch.cat([values, values.new_zeros(1)]), *args[1:], **keywords)
            if function is Tensor.clamp_ and args[0].is_coalesced():
                args[0].values().clamp_(*args[1:], **keywords)
                return args[0]
            return function(*args, **keywords)


def clippable(gradient: Tensor) -> Tensor:
    gradient.__class__ = _Gradient
    return gradient


def as_sparse(gradient: Lookup, rows: int | None, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Also its distinct ids, in order. With no `rows`, as for a keyed table, its first rows are for those."""
    gradient = summed(gradient)
    order = np.argsort(gradient.ids)
    ids, values = gradient.ids[order], torch.from_numpy(gradient.values[order]).to(device)
    named = torch.arange(len(ids), device=device) if rows is None else torch.from_numpy(ids).to(device)
    return sparse(named, values, torch.Size((height_for(ids) if rows is None else rows, values.shape[1])), True), ids


def from_sparse(gradient: Tensor, ids: np.ndarray | None = None) -> Lookup | None:
    """A keyed table's rows stand for `ids`. None if it names a row that does not exist."""
    rows, values = (each.cpu().contiguous().numpy() for each in ids_and_values(gradient, torch.float32))
    if len(rows) and not 0 <= rows.min() <= rows.max() < (gradient.shape[0] if ids is None else len(ids)):
        return None
    return Lookup(0, GRADIENT, rows if ids is None else ids[rows], values=values)


def without(calls: list[np.ndarray], removed: np.ndarray) -> list[np.ndarray]:
    """Each call's ids, less the `removed` ones."""
    return [ids[~np.isin(ids, removed)] for ids in calls]
