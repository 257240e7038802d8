"""Embedding tables whose rows live only on the servers."""

import hashlib
import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.lookups import signed
from hogwild.protocol.model import Keyed
from hogwild.worker.tables.saving import checked_rows
from hogwild.worker.tables.table import DEFAULT_STD, BagsTable, RowsTable, Table


class _Fixed(Table):
    def _set_size(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, std: float, in_state_dict: bool
    ) -> None:
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"a table needs at least one row and column, got {num_embeddings} x {embedding_dim}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is out of range for {num_embeddings} rows")
        self.num_embeddings = operator.index(num_embeddings)
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx) % self.num_embeddings
        self._set_up(self.num_embeddings, embedding_dim, std, in_state_dict)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A table that starts from these rows. As in torch, it is frozen unless `freeze` is false."""
        rows = checked_rows(embeddings, None, is_keyed=False)
        with torch.random.fork_rng(devices=[]):  # torch's draws nothing
            table = cls(*rows.weight.shape, **options)
        return table._start_from(rows, freeze)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Fixed, RowsTable):
    """`nn.Embedding(sparse=True)` for a table that no worker holds. Servers draw its rows from N(0, std²)."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 1.0,
        in_state_dict: bool = True,
    ) -> None:
        super().__init__()
        self._set_size(num_embeddings, embedding_dim, padding_idx, std, in_state_dict)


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
        in_state_dict: bool = True,
    ) -> None:
        super().__init__()
        self._set_pooling(mode, include_last_offset)
        self._set_size(num_embeddings, embedding_dim, padding_idx, std, in_state_dict)


class _Keyed(Table):
    _keyed: Keyed

    def _set_keys(
        self, max_rows: int | None, min_count: int, steps_to_live: int | None, padding_idx: int | None
    ) -> None:
        self._keyed = Keyed(
            None if max_rows is None else _count("max_rows", max_rows, 1 << 60),
            _count("min_count", min_count, 1 << 30),
            None if steps_to_live is None else _count("steps_to_live", steps_to_live, 1 << 30),
        )
        self.padding_idx = None if padding_idx is None else signed(padding_idx)

    @property
    def max_rows(self) -> int | None:
        return self._keyed.max_rows

    @property
    def min_count(self) -> int:
        return self._keyed.min_count

    @property
    def steps_to_live(self) -> int | None:
        return self._keyed.steps_to_live

    @classmethod
    def from_pretrained(cls, ids: Tensor, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A table that starts with these ids and rows, as an export has them. It is frozen unless `freeze=False`.

        Unless `std` is given, new rows start at the scale of these.
        """
        rows = checked_rows(embeddings, ids, is_keyed=True)
        if "std" not in options and rows.rows():
            options["std"] = _root_mean_square(rows.weight)
        table = cls(rows.weight.shape[1], **options)  # type: ignore[call-arg]
        if rows.rows() > (table.max_rows or rows.rows()):
            raise ValueError(f"from_pretrained was given {rows.rows():,} rows, which is more than max_rows")
        return table._start_from(rows, freeze)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, {self._keyed}"


def _root_mean_square(rows: Tensor) -> float:
    squares = sum(float(part.double().square().sum()) for part in rows.split((1 << 20) // max(rows.shape[1], 1) + 1))
    if not math.isfinite(squares):
        raise ValueError("the rows of from_pretrained hold a NaN or an infinity")
    return math.sqrt(squares / max(rows.numel(), 1))


def _count(name: str, value: int, limit: int) -> int:
    if not hasattr(value, "__index__") or not 1 <= value < limit:
        raise ValueError(f"{name} must be a whole number from 1 to {limit - 1:,}, got {value!r}")
    return operator.index(value)


class KeyedEmbedding(_Keyed, RowsTable):
    """A table whose ids are any int64 or uint64. An id gets a row, from N(0, std²), once it has been trained on
    `min_count` times. Until then it reads as zeros. Beyond `max_rows`, the rows that are used least are evicted. A row
    goes once it has not been used for `steps_to_live` pushes.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        std: float = DEFAULT_STD,
        max_rows: int | None = None,
        min_count: int = 1,
        steps_to_live: int | None = None,
        in_state_dict: bool = True,
    ) -> None:
        super().__init__()
        self._set_keys(max_rows, min_count, steps_to_live, padding_idx)
        self._set_up(0, embedding_dim, std, in_state_dict)


class KeyedEmbeddingBag(_Keyed, BagsTable):
    """A `KeyedEmbedding` that pools bags of ids, as `nn.EmbeddingBag` does."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        std: float = DEFAULT_STD,
        max_rows: int | None = None,
        min_count: int = 1,
        steps_to_live: int | None = None,
        in_state_dict: bool = True,
    ) -> None:
        super().__init__()
        self._set_pooling(mode, include_last_offset)
        self._set_keys(max_rows, min_count, steps_to_live, padding_idx)
        self._set_up(0, embedding_dim, std, in_state_dict)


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
