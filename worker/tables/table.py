"""What every table on the servers does, whether its ids are fixed or keyed, and whether it pools them or not."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.nn import functional

from hogwild.protocol import limits
from hogwild.protocol.errors import HogwildError, LimitError
from hogwild.protocol.lookups import MEAN, NO_WEIGHTS, PEEK, SEE, SUM, Lookup
from hogwild.protocol.model import Keyed, NormalInit
from hogwild.worker.tables import search
from hogwild.worker.tables.calls import Ids, as_ids, attach, checked_ids, checked_offsets, copied, room_for
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.tables.rows import without
from hogwild.worker.tables.saving import TO_RESTORE, SavedTable, as_int64
from hogwild.worker.tables.source import Reader, RowSource
from hogwild.worker.torch_internals import (
    call_uncompiled,
    compiler_callback,
    in_backward,
    in_transform,
    is_tracing,
    own_buffers,
    own_parameters,
    requires_grad,
    will_have_gradients,
)

_LARGE_ELEMENTS = 1 << 22  # a larger table is drawn by rows. Pickled tables' first values depend on this


class _Default(float):
    """An option that was not given, which a run that resumes must tell from the same number given on purpose."""


DEFAULT_STD = _Default(1.0)


class Table(SavedTable):
    padding_idx: int | None = None
    _keyed: Keyed | None = None

    def _set_up(self, rows: int, embedding_dim: int, std: float, in_state_dict: bool) -> None:
        if operator.index(embedding_dim) < 1:
            raise ValueError(f"a table needs at least one row and column, got embedding_dim={embedding_dim}")
        if embedding_dim > limits.COLUMNS:
            raise LimitError(f"embedding_dim is limited to {limits.COLUMNS:,}, got {embedding_dim:,}")
        if not 0 <= std < math.inf:
            raise ValueError(f"std must be finite and not negative, got {std}")
        self.embedding_dim = operator.index(embedding_dim)
        seed, is_large = int(torch.randint(1 << 59, (), device="cpu")), rows * self.embedding_dim > _LARGE_ELEMENTS
        init = NormalInit(float(std), seed, None if self._keyed else self.padding_idx, by_row=is_large)
        self._rows = None if self._keyed else rows
        source = RowSource(rows, self.embedding_dim, init, self._keyed, bool(in_state_dict))
        source.has_own_std = std is not DEFAULT_STD
        self.weight = Placeholder.of(source, True, self._like.device)

    def _start_from(self, given: GivenRows, freeze: bool) -> Self:
        self.weight.requires_grad_(not freeze)
        self._source.load(given)
        return self.to(given.weight.device, given.weight.dtype)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and not isinstance(param, Placeholder):
            raise HogwildError(
                f"the weight of a hogwild.{type(self).__name__} can be tied only to another such table's. To start from"
                " given rows, use from_pretrained or load_state_dict"
            )
        super().register_parameter(name, param)
        if name == "weight":
            self._source = param.source

    def _follow_device(self) -> None:
        self.weight.move_to(self._like.device)

    def __bool__(self) -> bool:
        return True  # even with no rows

    def _reader(self) -> Reader:
        if (source := self._source).expects_rows:
            if source.is_new or not source.reader().has_been_trained:
                raise HogwildError(
                    f"the state_dict() or the copy that this table came from had no rows for it, as under"
                    f" in_state_dict=False, and no server has trained it. {TO_RESTORE}"
                )
            source.expects_rows = False
        return source.reader()

    # Calls.

    def _lookup(self, input: Tensor, reader: Reader) -> Lookup:
        if in_transform():
            raise HogwildError(
                f"a hogwild.{type(self).__name__} cannot be called inside vmap or another transform of torch.func. Call"
                " it outside, on all the ids at once, and pass its result in"
            )
        # In a backward pass it is being recomputed. Any other call's ids are seen if its gradient is pushed.
        sees = self._keyed is not None and self.training and not in_backward() and will_have_gradients()
        sees = sees and not isinstance(reader, GivenRows) and requires_grad(own_parameters(self)["weight"])
        return Lookup(0, SEE if sees else PEEK, checked_ids(input, self._rows))

    def _result(self, reader: Reader, lookup: Lookup, shape: tuple[int, ...], padding: int | None = None) -> Tensor:
        like, shape = own_buffers(self)["_like"], (*shape, self.embedding_dim)
        values = room_for(shape)
        lookup.values = values if len(shape) == 2 else values.reshape(-1, self.embedding_dim)
        in_place = like.is_cpu and like.dtype is torch.float32
        result = torch.from_numpy(values) if in_place else like.new_empty(shape)
        return reader.look_up(
            lookup, attach(own_parameters(self)["weight"], (result, lookup, padding, self.training)), in_place
        )

    def _without_padding(self, lookup: Lookup) -> Lookup:
        return lookup if self.padding_idx is None else lookup.only(lookup.ids != self.padding_idx)

    def _traced_rows(self, ids: Tensor) -> Tensor:
        if (held := self._source.held) is None:
            raise HogwildError(
                f"a hogwild.{type(self).__name__} can be traced or exported only while it holds its rows. Use"
                " copy.deepcopy(model), or a model that has loaded a state_dict() or the file from `hogwild export`"
            )
        return held.traced(ids).to(self._like.dtype)

    # Looking after the rows.

    def __len__(self) -> int:
        if self._rows is not None:
            return self._rows
        return 0 if self._source.is_new else self._reader().rows()

    def ids(self) -> Tensor:
        """Those that have a row, in rising order."""
        if self._rows is not None or self._source.is_new:
            return torch.arange(self._rows or 0, device="cpu")
        return torch.from_numpy(self._reader().ids().copy())

    def contains(self, ids: Ids) -> Tensor:
        """Whether each id has a row."""
        flat = checked_ids(ids := as_ids(ids), None)
        if self._rows is not None or self._source.is_new:
            known = (flat >= 0) & (flat < (self._rows or 0))
        else:
            known = self._reader().contains(flat)
        return torch.from_numpy(known).view(ids.shape).to(ids.device)

    def assign(self, ids: Ids, rows: Tensor) -> None:
        """Writes a row for each id, and makes any that is missing. A row that exists keeps its optimizer state."""
        flat, rows = checked_ids(ids := as_ids(ids), self._rows), torch.as_tensor(rows)
        if rows.shape != (shape := (*ids.shape, self.embedding_dim)):
            raise ValueError(f"assign takes a row for each id, so {list(shape)}; got {list(rows.shape)}")
        flat, firsts, places = np.unique(flat, return_index=True, return_inverse=True)
        values = copied(rows, np.float32).reshape(-1, self.embedding_dim)
        if not np.isfinite(values).all():
            raise ValueError("a row for assign holds a NaN or an infinity")
        if len(flat) < len(places) and (conflicts := (values[firsts[places]] != values).any(1)).any():
            raise ValueError(f"assign was given different rows for the id {flat[places[conflicts.argmax()]]}")
        self._source.check_fits(len(flat))
        self._source.write(flat, values[firsts])

    def delete(self, ids: Ids) -> None:
        """Removes these ids' rows, with their optimizer state. An id that has none is passed over."""
        if self._rows is not None:
            raise TypeError(
                "every id of a fixed table has a row, so it has no delete(). Use assign(), or a keyed table"
            )
        self._source.write(flat := np.unique(checked_ids(as_ids(ids), None)), None)
        self.weight.unseen = without(self.weight.unseen, flat)

    def topk(self, queries: Tensor, k: int, exclude: Sequence[Ids] | None = None) -> tuple[Tensor, Tensor]:
        """The `k` largest dot products of each query with a row, best first, and those rows' ids.

        If the table has fewer rows, it returns them all. `exclude` has the ids to leave out, for each query. If that
        leaves a query too few, it ends with scores of −inf and ids of −1. No gradient flows through it.
        """
        k = operator.index(k)
        if not queries.dim() or queries.shape[-1] != self.embedding_dim or k < 0:
            raise ValueError(
                f"topk takes queries of {self.embedding_dim} columns, and k ≥ 0; got {list(queries.shape)} and {k}"
            )
        flat = copied(queries, np.float32).reshape(-1, self.embedding_dim)
        if not np.isfinite(flat).all():
            raise ValueError("a query of topk holds a NaN or an infinity")
        if exclude is not None and len(exclude) != len(flat):
            raise ValueError(f"exclude takes a tensor of ids for each of the {len(flat)} queries; got {len(exclude)}")
        reader = self._reader()
        if exclude is None:
            k = min(k, len(self)) if max(len(flat), 1) * k > limits.TOP_SCORES >> 8 else k
            scores, ids = search.best(reader.top_k, flat, k)
        else:
            excluded = [checked_ids(as_ids(each), None) for each in exclude]
            scores, ids = search.best_without(reader.top_k, flat, k, excluded, len(self))
        shape = *queries.shape[:-1], scores.shape[1]
        return scores.view(shape).to(queries.device, self._like.dtype), ids.view(shape).to(queries.device)


class RowsTable(Table):
    def forward(self, input: Tensor) -> Tensor:
        if is_exporting() or (not is_compiling() and is_tracing()):
            rows = self._traced_rows(ids := as_int64(input))
            return rows.masked_fill(ids.eq(self.padding_idx or 0).unsqueeze(-1), 0.0) if self._skips_padding else rows
        if is_compiling() or compiler_callback():
            return call_uncompiled(RowsTable.forward, self, input)  # type: ignore[no-any-return]
        lookup = self._lookup(input, reader := self._reader())
        if not self._skips_padding:
            return self._result(reader, lookup, input.shape, self.padding_idx)
        is_wanted, lookup = torch.from_numpy(lookup.ids != self.padding_idx), self._without_padding(lookup)
        rows = self._result(reader, lookup, (len(lookup.ids),))
        every = rows.new_zeros((len(is_wanted), self.embedding_dim)).index_put((is_wanted.to(rows.device),), rows)
        return every.view(*input.shape, self.embedding_dim)

    @property
    def _skips_padding(self) -> bool:
        """A fixed table has a row for it, as in torch."""
        return self.padding_idx is not None and self._keyed is not None

    def prefetch(self, input: Tensor) -> None:
        """Says what a later call will be, so that its rows come with the next step's reply, or with other tables'."""
        lookup = self._lookup(input, reader := self._reader())
        reader.prefetch(self._without_padding(lookup) if self._skips_padding else lookup)


@functools.lru_cache(maxsize=64)
def _even_offsets(bags: int, size: int) -> np.ndarray:
    return np.arange(bags) * size


class BagsTable(Table):
    def _set_pooling(self, mode: str, include_last_offset: bool) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if is_exporting() or (not is_compiling() and is_tracing()):
            return self._traced_bags(as_int64(input), offsets, per_sample_weights)
        if is_compiling() or compiler_callback():
            return call_uncompiled(BagsTable.forward, self, input, offsets, per_sample_weights)  # type: ignore[no-any-return]
        reader, weights = self._reader(), per_sample_weights
        lookup = self._without_padding(padded := self._bags(reader, input, offsets, weights))
        if not self._pools_here(reader, weights):
            return self._result(reader, lookup, (len(lookup.offsets),))
        rows = self._result(reader, Lookup(0, lookup.kind, lookup.ids), (len(lookup.ids),))
        if weights is not None:
            weights = weights.reshape(-1)[: len(padded.ids)]
            weights = weights if lookup is padded else weights[torch.from_numpy(padded.ids != self.padding_idx)]
        positions, starts = (
            torch.arange(len(rows), device=rows.device),
            torch.from_numpy(lookup.offsets).to(rows.device),
        )
        return functional.embedding_bag(positions, rows, starts, mode=self.mode, per_sample_weights=weights)

    def _traced_bags(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """torch's own `embedding_bag` would fix the size of the batch."""
        starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1] if offsets is None else offsets.long()
        count = starts.shape[0] - int(self.include_last_offset and offsets is not None)
        rows = self._traced_rows(ids := ids.reshape(-1))
        bags = torch.searchsorted(starts, torch.arange(ids.shape[0], device=ids.device), right=True) - 1
        if self.padding_idx is not None:  # it goes to a spare bag, as do any ids past the last offset
            bags = torch.where(ids.eq(self.padding_idx), torch.full_like(bags, count), bags)
        if weights is not None:
            rows = rows * weights.reshape(-1, 1)
        pooled, how = rows.new_zeros((count + 1, self.embedding_dim)), "amax" if self.mode == "max" else self.mode
        return pooled.scatter_reduce(0, bags.unsqueeze(1).expand_as(rows), rows, how, include_self=False)[:-1]

    def prefetch(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> None:
        """Says what a later call will be, so that its bags come with the next step's reply, or with other tables'."""
        lookup = self._without_padding(self._bags(reader := self._reader(), input, offsets, per_sample_weights))
        reader.prefetch(Lookup(0, lookup.kind, lookup.ids) if self._pools_here(reader, per_sample_weights) else lookup)

    def _pools_here(self, reader: Reader, weights: Tensor | None) -> bool:
        """These gradients depend on the rows' values, which must then be fetched."""
        learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        return self.mode == "max" or learns_weights or reader.needs_rows

    def _bags(self, reader: Reader, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Lookup:
        lookup, dimensions = self._lookup(input, reader), input.dim()
        lookup.pooling, lookup.weights = MEAN if self.mode == "mean" else SUM, NO_WEIGHTS
        if weights is not None:
            if self.mode != "sum":
                raise NotImplementedError(f"per_sample_weights goes only with mode='sum', not {self.mode!r}")
            if weights.shape != input.shape:
                raise ValueError(f"per_sample_weights has shape {list(weights.shape)}, and the ids {list(input.shape)}")
            lookup.weights = copied(weights, np.float32).ravel()
        if dimensions == 2 and offsets is None:
            lookup.offsets = _even_offsets(*input.shape)
        elif dimensions != 1 or offsets is None:
            raise ValueError(
                f"a bag takes ids of two dimensions and no offsets, or of one with offsets; got {list(input.shape)} and"
                f" {'none' if offsets is None else 'offsets'}"
            )
        else:
            lookup.offsets = checked_offsets(offsets, lookup.ids)
            if self.include_last_offset and not len(lookup.offsets):
                raise ValueError("with include_last_offset, offsets must have at least one element")
            if self.include_last_offset:
                end, lookup.offsets = lookup.offsets[-1], lookup.offsets[:-1]
                lookup.ids, lookup.weights = lookup.ids[:end], lookup.weights[:end]
        return lookup
