"""Sparse gradients and lookups as lists of rows, each named once, in order."""

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol import limits

_POSITION_BITS = 63 - limits.ELEMENTS.bit_length()


class RowSorter:
    """With numpy and torch. The same-host transports, having loaded numba anyway, bring a quicker one."""

    def distinct(self, ids: np.ndarray) -> np.ndarray:
        ordered = np.sort(ids)
        return ordered[_is_first(ordered)]

    def sum_repeats(self, ids: np.ndarray, values: Tensor) -> tuple[np.ndarray, Tensor]:
        """Several times quicker than torch's: numpy's plain sort is vectorised, so positions ride in the low bits."""
        keys = np.sort(ids << _POSITION_BITS | np.arange(len(ids)))
        ids, order = keys >> _POSITION_BITS, keys & ((1 << _POSITION_BITS) - 1)
        first = _is_first(ids)
        sums = values.index_select(0, torch.from_numpy(order[first]))
        if len(repeats := np.flatnonzero(~first)):
            rows = repeats - np.arange(1, len(repeats) + 1)
            sums.index_add_(0, torch.from_numpy(rows), values.index_select(0, torch.from_numpy(order[repeats])))
        return ids[first], sums


PLAIN_SORTER = RowSorter()


def _is_first(ordered: np.ndarray) -> np.ndarray:
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return first


def flat_ids(ids: Tensor) -> np.ndarray:
    return np.ascontiguousarray(ids.numpy(force=True).ravel(), np.int64)


def sparse(ids: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, shape, is_coalesced=coalesced, check_invariants=False)


def _split(gradient: Tensor, sorter: RowSorter) -> tuple[Tensor, Tensor]:
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.layout is not torch.sparse_coo:
        gradient = gradient.to_sparse_coo()
    if gradient.sparse_dim() > 1:
        first, *rest = gradient._indices()
        ids, where = first.unique(return_inverse=True)
        values = gradient._values().new_zeros(len(ids), *gradient.shape[1:])
        return ids, values.index_put_((where, *rest), gradient._values(), accumulate=True)
    if gradient.is_cpu and 0 < gradient._nnz() < 1 << _POSITION_BITS and not gradient.is_coalesced():
        found, sums = sorter.sum_repeats(flat_ids(gradient._indices()), gradient._values())
        return torch.from_numpy(found), sums
    gradient = gradient.coalesce()
    return gradient._indices()[0], gradient._values()


def by_rows(gradient: Tensor) -> Tensor:
    return sparse(*_split(gradient, PLAIN_SORTER), gradient.shape, True)


def rows_to_send(gradient: Tensor, dtype: torch.dtype, sorter: RowSorter) -> tuple[Tensor, Tensor]:
    """The ids and their values, contiguous and on the CPU."""
    ids, values = _split(gradient if gradient.dtype is dtype else gradient.to(dtype), sorter)
    return (
        (ids.contiguous(), values.contiguous()) if ids.is_cpu else (ids.cpu().contiguous(), values.cpu().contiguous())
    )
