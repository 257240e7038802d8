"""Embedding tables whose rows live only on the servers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.model import NormalInit
from hogwild.worker.sparse.placeholder import Placeholder
from hogwild.worker.sparse.rows import sparse
from hogwild.worker.torch_internals import PlaceholderModule


class _Lookup(torch.autograd.Function):
    """Gives fetched rows a sparse gradient on the table, as `nn.Embedding(sparse=True)` would have."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        ctx.ids, ctx.shape = ids.to(weight.device), weight.shape
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sparse(ctx.ids, gradient, ctx.shape, True), None, None


class _Table(PlaceholderModule):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, std: float) -> None:
        super().__init__()
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"a table needs at least one row and column, got {num_embeddings} x {embedding_dim}")
        if not 0 <= std < math.inf:
            raise ValueError(f"std must be finite and not negative, got {std}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is out of range for {num_embeddings} rows")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self._init = NormalInit(float(std), int(torch.randint(1 << 59, (), device="cpu")), self.padding_idx)
        self._make_placeholder(requires_grad=True)

    def _make_placeholder(self, requires_grad: bool) -> None:
        self.weight = Placeholder.of_shape(self.num_embeddings, self.embedding_dim, requires_grad, self._like.device)
        vars(self.weight)["_hogwild_init"] = self._init

    def _follow_device(self) -> None:
        self.weight.move_to(self._like.device)

    def _fetch(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The rows that `input` names, `input` as positions among them, and the padding row's position."""
        if input.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be int64 or int32, got {input.dtype}")
        unique, positions = input.unique(return_inverse=True)
        ids = unique.to("cpu", torch.int64)
        for id_ in (int(ids[0]), int(ids[-1])) if len(ids) else ():
            if not 0 <= id_ < self.num_embeddings:
                raise IndexError(f"id {id_} is out of range for a table of {self.num_embeddings} rows")
        read = next((reader for reader in getattr(self.weight, "_hogwild_readers", ()) if reader.alive), None)
        if read is None:
            raise HogwildError(
                f"the rows of a hogwild.{type(self).__name__} live on a server: first give the model to a hogwild"
                " optimizer, or to hogwild.pull, and keep that optimizer open"
            )
        padding = (ids == self.padding_idx).nonzero().flatten().tolist() if self.padding_idx is not None else []
        rows = _Lookup.apply(self.weight, ids, read(ids).to(self.weight.device)).to(self._like)
        return rows, positions.to(input.dtype), padding[0] if padding else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_placeholder(state["_requires_grad"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_requires_grad": self.weight.requires_grad}

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Table):
    """`nn.Embedding(sparse=True)` for a table that no worker holds. Servers draw its rows from N(0, std²)."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, std: float = 1.0
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, std)

    def forward(self, input: Tensor) -> Tensor:
        rows, positions, padding = self._fetch(input)
        return functional.embedding(positions, rows, padding)


class EmbeddingBag(_Table):
    """`nn.EmbeddingBag(sparse=True)` for a table that no worker holds. Servers draw its rows from N(0, std²)."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        std: float = 1.0,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        super().__init__(num_embeddings, embedding_dim, padding_idx, std)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        rows, positions, padding = self._fetch(input)
        return functional.embedding_bag(
            positions,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
