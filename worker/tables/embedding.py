"""Embedding tables whose rows live only on the servers."""

import hashlib
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.model import Keyed
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.table import BagsTable, RowsTable, Table


def _given_weight(embeddings: Tensor) -> Tensor:
    if not isinstance(embeddings, Tensor) or embeddings.dim() != 2 or not embeddings.is_floating_point():
        raise ValueError("from_pretrained takes a floating-point tensor of two dimensions")
    return embeddings.detach()


class _Fixed(Table):
    def _set_size(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, std: float) -> None:
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"a table needs at least one row and column, got {num_embeddings} x {embedding_dim}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is out of range for {num_embeddings} rows")
        self.num_embeddings = operator.index(num_embeddings)
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx) % self.num_embeddings
        self._set_up(self.num_embeddings, embedding_dim, std)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A table that starts from these rows. As in torch, it is frozen unless `freeze` is false."""
        weight = _given_weight(embeddings)
        with torch.random.fork_rng(devices=[]):  # torch's draws nothing
            table = cls(*weight.shape, **options)
        return table._start_from(GivenRows(weight), freeze)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Fixed, RowsTable):
    """`nn.Embedding(sparse=True)` for a table that no worker holds. Servers draw its rows from N(0, std²)."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, std: float = 1.0
    ) -> None:
        super().__init__()
        self._set_size(num_embeddings, embedding_dim, padding_idx, std)


class EmbeddingBag(_Fixed, BagsTable):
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
        super().__init__()
        self._set_pooling(mode, include_last_offset)
        self._set_size(num_embeddings, embedding_dim, padding_idx, std)


class _Keyed(Table):
    _keyed: Keyed

    def _set_keys(self, embedding_dim: int, std: float, max_rows: int | None, min_count: int) -> None:
        max_rows = None if max_rows is None else _count("max_rows", max_rows, 1 << 60)
        self._keyed = Keyed(max_rows, _count("min_count", min_count, 1 << 30))
        self._set_up(0, embedding_dim, std)

    @property
    def max_rows(self) -> int | None:
        return self._keyed.max_rows

    @property
    def min_count(self) -> int:
        return self._keyed.min_count

    @classmethod
    def from_pretrained(cls, ids: Tensor, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A table that starts with these ids and rows, as an export has them. It is frozen unless `freeze=False`."""
        weight = _given_weight(embeddings)
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32) or ids.shape != weight.shape[:1]:
            raise ValueError(f"from_pretrained takes an int64 tensor of {len(weight)} ids, one for each row")
        table = cls(weight.shape[1], **options)  # type: ignore[call-arg]
        if len(ids.unique()) < len(ids) or len(ids) > (table.max_rows or len(ids)):
            raise ValueError("the ids of from_pretrained must be distinct, and no more than max_rows")
        return table._start_from(GivenRows(weight, ids.to("cpu", torch.int64).contiguous()), freeze)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, max_rows={self.max_rows}, min_count={self.min_count}"


def _count(name: str, value: int, limit: int) -> int:
    if not hasattr(value, "__index__") or not 1 <= value < limit:
        raise ValueError(f"{name} must be a whole number from 1 to {limit - 1:,}, got {value!r}")
    return operator.index(value)


class KeyedEmbedding(_Keyed, RowsTable):
    """A table whose ids are any int64. In training mode an id gets a row, from N(0, std²), once it has been seen
    `min_count` times. Until then it reads as zeros. Beyond `max_rows`, the rows that are used least are evicted.
    """

    def __init__(
        self, embedding_dim: int, *, std: float = 1.0, max_rows: int | None = None, min_count: int = 1
    ) -> None:
        super().__init__()
        self._set_keys(embedding_dim, std, max_rows, min_count)


class KeyedEmbeddingBag(_Keyed, BagsTable):
    """A `KeyedEmbedding` that pools bags of ids, as `nn.EmbeddingBag` does."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        std: float = 1.0,
        max_rows: int | None = None,
        min_count: int = 1,
    ) -> None:
        super().__init__()
        self._set_pooling(mode, include_last_offset)
        self._set_keys(embedding_dim, std, max_rows, min_count)


def hash_ids(strings: Iterable[str]) -> Tensor:
    """An int64 id for each string: its 8-byte BLAKE2b digest, so the same in every process and release."""
    if isinstance(strings, str | bytes):
        raise TypeError("hash_ids takes a list of strings, not one string")
    digests = bytearray()
    for each in strings:
        if not isinstance(each, str):
            raise TypeError(f"hash_ids takes strings, got {each!r:.80} of type {type(each).__name__}")
        digests += hashlib.blake2b(each.encode(errors="surrogatepass"), digest_size=8).digest()
    return torch.from_numpy(np.frombuffer(digests, "<i8").copy())
