"""What a worker does to gradients before a push: accumulate, clamp, clip."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hogwild.protocol.errors import RejectedError
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.rows import by_rows, sparse

Gradients = dict[LocalTensor, Tensor]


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
