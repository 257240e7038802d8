"""What a worker does to gradients before a push: accumulate, sum repeated rows, clamp, clip."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol import limits
from hogwild.protocol.errors import RejectedError
from hogwild.worker.tensors import LocalTensor

Gradients = dict[LocalTensor, Tensor]
_POSITION_BITS = 63 - limits.ELEMENTS.bit_length()


class Rows(NamedTuple):
    ids: Tensor  # increasing
    values: Tensor


def by_rows(gradient: Tensor) -> Tensor:
    """A sparse gradient as whole rows, each named once, in order."""
    gradient = gradient.detach()
    if gradient.layout != torch.sparse_coo:
        gradient = gradient.to_sparse_coo()
    if gradient.sparse_dim() == 1:
        on_cpu = gradient.is_cpu and 0 < gradient._nnz() < 1 << _POSITION_BITS
        return _coalesce(gradient) if on_cpu and not gradient.is_coalesced() else gradient.coalesce()
    first, *rest = gradient._indices()
    ids, where = first.unique(return_inverse=True)
    values = gradient._values().new_zeros(len(ids), *gradient.shape[1:])
    return sparse(ids, values.index_put_((where, *rest), gradient._values(), accumulate=True), gradient.shape, True)


def _coalesce(gradient: Tensor) -> Tensor:
    """Several times quicker than torch's: numpy's plain sort is vectorised, so positions ride in the low bits."""
    values = gradient._values()
    keys = np.sort(gradient._indices().numpy()[0] << _POSITION_BITS | np.arange(len(values)))
    ids, order = keys >> _POSITION_BITS, keys & ((1 << _POSITION_BITS) - 1)
    first = _is_first(ids)
    sums = values.index_select(0, torch.from_numpy(order[first]))
    if len(repeats := np.flatnonzero(~first)):
        rows = repeats - np.arange(1, len(repeats) + 1)
        sums.index_add_(0, torch.from_numpy(rows), values.index_select(0, torch.from_numpy(order[repeats])))
    return sparse(torch.from_numpy(ids[first]), sums, gradient.shape, True)


def _is_first(ordered: np.ndarray) -> np.ndarray:
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return first


def distinct(ids: Tensor) -> np.ndarray:
    """Each id once, in order."""
    ordered = np.sort(ids.detach().to("cpu", torch.int64).numpy(), axis=None)
    return ordered[_is_first(ordered)]


def sparse(ids: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, shape, is_coalesced=coalesced, check_invariants=False)


def rows_to_send(gradient: Tensor, dtype: torch.dtype) -> Rows:
    gradient = by_rows(gradient.to(dtype))
    return Rows(gradient._indices()[0].cpu().contiguous(), gradient._values().cpu().contiguous())


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def checked_norm(local: LocalTensor, gradient: Tensor) -> float:
    """The server's check, made here: clamping would hide a fault, and shards must all take a push or none."""
    values = _values(gradient)
    norm = float(torch.linalg.vector_norm(values))
    if math.isfinite(norm):
        return norm
    largest = values.abs().max()
    if not torch.isfinite(largest * largest):
        raise RejectedError(
            f"tensor {local.spec.name!r}: its gradient holds a NaN, an infinity, or a value whose square"
            " overflows; nothing was applied"
        )
    return float(largest) * float(torch.linalg.vector_norm(values / largest))


class Shaper:
    def __init__(self, accumulate: int, clamp: tuple[float, float] | None, clip_norm: float | None) -> None:
        if isinstance(accumulate, bool) or not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate must be a whole number of at least 1, got {accumulate!r}")
        if clamp is not None and not (isinstance(clamp, tuple | list) and len(clamp) == 2 and clamp[0] <= clamp[1]):
            raise ValueError(f"clamp must be (low, high) with low <= high, got {clamp!r}")
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, got {clip_norm!r}")
        self._accumulate, self._clamp, self._clip_norm = accumulate, clamp, clip_norm
        self.active = accumulate > 1 or clamp is not None or clip_norm is not None
        self.sums: Gradients = {}
        self.calls = 0

    def shape(self, gradients: Mapping[LocalTensor, Tensor]) -> Gradients | None:
        """The gradients to push, or None while the window stays open. The caller's are left as they are."""
        plain = {
            local: (
                gradient.detach().to(local.stored)
                if gradient.layout == torch.strided
                else by_rows(gradient.to(local.stored))
            )
            for local, gradient in gradients.items()
        }
        norms = [checked_norm(local, gradient) for local, gradient in plain.items()]
        if self._accumulate == 1 and not self.calls:
            return self._limit(plain, norms)
        for local, gradient in plain.items():
            total = self.sums.get(local)
            if total is None:
                self.sums[local] = gradient.clone()
            elif total.is_sparse:
                self.sums[local] = gradient + total.to(gradient.device)
            else:
                total.add_(gradient.to(total.device))
        self.calls += 1
        return self.close_window() if self.calls >= self._accumulate else None

    def close_window(self) -> Gradients:
        means = {
            local: (by_rows(total) if total.is_sparse else total) / self.calls for local, total in self.sums.items()
        }
        self.sums, self.calls = {}, 0
        return self._limit(means, [checked_norm(local, mean) for local, mean in means.items()])

    def _limit(self, gradients: Gradients, norms: list[float]) -> Gradients:
        if self._clamp is not None:
            gradients = {local: _like(each, _values(each).clamp(*self._clamp)) for local, each in gradients.items()}
            if self._clip_norm is not None:
                norms = [checked_norm(local, gradient) for local, gradient in gradients.items()]
        if self._clip_norm is not None and (norm := math.hypot(*norms)) > self._clip_norm:
            scale = self._clip_norm / norm
            gradients = {local: _like(each, _values(each) * scale) for local, each in gradients.items()}
        return gradients


def _like(gradient: Tensor, values: Tensor) -> Tensor:
    return sparse(gradient._indices()[0], values, gradient.shape, True) if gradient.is_sparse else values
