"""What every table on the servers does, whether its ids are fixed or keyed, and whether it pools them or not."""

import functools
import math
import operator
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
from hogwild.worker.tables.calls import Reader, attach, checked_ids, checked_offsets, copied, room_for
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.torch_internals import (
    PlaceholderModule,
    call_uncompiled,
    compiler_callback,
    in_backward,
    in_transform,
    is_tracing,
    own_buffers,
    own_parameters,
    requires_grad,
)

_LARGE_ELEMENTS = 1 << 22  # a larger table is drawn by rows. Pickled tables' first values depend on this
_TO_RESTORE = (
    "To restore a table with the rest, keep the servers' folder and use checkpoint(tag=...) with `hogwild rollback`, or"
    " an export with from_pretrained. To load only the rest, use load_state_dict(dict(saved), strict=False)"
)


class Table(PlaceholderModule):
    weight: Placeholder
    padding_idx: int | None = None
    _keyed: Keyed | None = None

    def _set_up(self, rows: int, embedding_dim: int, std: float) -> None:
        if operator.index(embedding_dim) < 1:
            raise ValueError(f"a table needs at least one row and column, got embedding_dim={embedding_dim}")
        if embedding_dim > limits.COLUMNS:
            raise LimitError(f"embedding_dim is limited to {limits.COLUMNS:,}, got {embedding_dim:,}")
        if not 0 <= std < math.inf:
            raise ValueError(f"std must be finite and not negative, got {std}")
        self.embedding_dim = operator.index(embedding_dim)
        seed, is_large = int(torch.randint(1 << 59, (), device="cpu")), rows * self.embedding_dim > _LARGE_ELEMENTS
        init = NormalInit(float(std), seed, self.padding_idx, by_row=is_large)
        self._rows = None if self._keyed else rows
        self.weight = self._placeholder(True, init=init, keyed=self._keyed)

    def _placeholder(self, trains: bool, **origin: Any) -> Placeholder:
        return Placeholder.of_shape((self._rows or 0, self.embedding_dim), trains, self._like.device, **origin)

    def _start_from(self, given: GivenRows, freeze: bool) -> Self:
        self.weight.requires_grad_(not freeze)
        self.weight.start_from(given)
        return self.to(given.weight.device, given.weight.dtype)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and not isinstance(param, Placeholder):
            raise HogwildError(
                f"the weight of a hogwild.{type(self).__name__} can be tied only to another such table's. To start from"
                " given rows, use from_pretrained"
            )
        super().register_parameter(name, param)

    def _follow_device(self) -> None:
        self.weight.move_to(self._like.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        trains, tie = state.pop("_requires_grad"), state.pop("_tie", [])
        origin = state.pop("_origin", None) or {"init": state.pop("_init")}  # older pickles have only this
        super().__setstate__({"_rows": state.get("num_embeddings")} | state)
        if not tie:
            tie.append(self._placeholder(trains, **origin))
        self.weight = tie[0]

    def __getstate__(self) -> dict[str, Any]:
        weight = self.weight
        own = {"_requires_grad": weight.requires_grad, "_origin": weight.origin(), "_tie": weight.tie}
        return super().__getstate__() | own

    def _note_for_loading(self) -> dict[str, Any]:
        return {"changes": self.weight.changes}

    def _check_note(self, note: dict[str, Any], name: str, missing: list[str], errors: list[str]) -> None:
        weight = self.weight
        if "changes" not in note:
            missing.append(name)
        elif not weight.changes:  # a script that resumes loads before any step, and its servers may have the rows
            weight.expects_rows = bool(note["changes"])
        elif note["changes"] != weight.changes:
            errors.append(f"a state_dict() has no rows for {name!r}, which has changed since. {_TO_RESTORE}")

    def __bool__(self) -> bool:
        return True  # even with no rows

    def _reader(self) -> Reader:
        weight = own_parameters(self)["weight"]
        references = weight.readers
        for reference in references:
            if (reader := reference()) is not None and reader.is_open:
                if weight.expects_rows and not (weight.given or reader.has_been_trained):
                    raise HogwildError(f"the loaded state_dict() had no rows for this untrained table. {_TO_RESTORE}")
                weight.expects_rows = False
                return reader  # type: ignore[no-any-return]
        if weight.given and weight.home is None:
            return weight.given  # type: ignore[no-any-return]
        for reader in filter(None, (reference() for reference in references)):
            reader.check_usable()
        raise HogwildError(
            f"the rows of a hogwild.{type(self).__name__} live on a server: first give the model to a hogwild"
            " optimizer, or to hogwild.pull, and keep that optimizer open"
        )

    def _lookup(self, input: Tensor) -> Lookup:
        if is_tracing() or is_exporting():
            raise HogwildError(
                f"a hogwild.{type(self).__name__} cannot be traced or exported, since its rows live on the servers."
                " Load the file from `hogwild export` into torch's own embedding first"
            )
        if in_transform():
            raise HogwildError(
                f"a hogwild.{type(self).__name__} cannot be called inside vmap or another transform of torch.func. Call"
                " it outside, on all the ids at once, and pass its result in"
            )
        sees = self._keyed is not None and self.training and not in_backward()  # there it is being recomputed
        sees = sees and requires_grad(own_parameters(self)["weight"])
        return Lookup(0, SEE if sees else PEEK, checked_ids(input, self._rows))

    def _result(self, reader: Reader, lookup: Lookup, shape: tuple[int, ...], padding: int | None = None) -> Tensor:
        like, shape = own_buffers(self)["_like"], (*shape, self.embedding_dim)
        values = room_for(shape)
        lookup.values = values if len(shape) == 2 else values.reshape(-1, self.embedding_dim)
        in_place = like.is_cpu and like.dtype is torch.float32
        result = torch.from_numpy(values) if in_place else like.new_empty(shape)
        return reader.look_up(lookup, attach(own_parameters(self)["weight"], (result, lookup, padding)), in_place)

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest dot products of each query with a row, best first, and those rows' ids.

        If the table has fewer rows, it returns them all. No gradient flows through it.
        """
        k = operator.index(k)
        if not queries.dim() or queries.shape[-1] != self.embedding_dim or k < 0:
            raise ValueError(
                f"topk takes queries of {self.embedding_dim} columns, and k ≥ 0; got {list(queries.shape)} and {k}"
            )
        flat = copied(queries, np.float32).reshape(-1, self.embedding_dim)
        if not np.isfinite(flat).all():
            raise ValueError("a query of topk holds a NaN or an infinity")
        reader = self._reader()
        if max(len(flat), 1) * k > limits.TOP_SCORES >> 8:
            k = min(k, len(self))
        if len(flat) * k > limits.TOP_SCORES:
            raise LimitError(f"one topk may return {limits.TOP_SCORES:,} scores; give it fewer queries at a time")
        found, ids = map(torch.from_numpy, reader.top_k(flat, k))
        scores, places = found.topk(k := min(k, found.shape[1]))
        shape = *queries.shape[:-1], k
        ids = ids.gather(1, places).to(queries.device)
        return scores.view(shape).to(queries.device, self._like.dtype), ids.view(shape)

    def __len__(self) -> int:
        if self._rows is not None:
            return self._rows
        return self._reader().rows() if self.weight.home or self.weight.given else 0


class RowsTable(Table):
    def forward(self, input: Tensor) -> Tensor:
        if (is_compiling() or compiler_callback()) and not is_exporting():
            return call_uncompiled(RowsTable.forward, self, input)  # type: ignore[no-any-return]
        return self._result(self._reader(), self._lookup(input), input.shape, self.padding_idx)

    def prefetch(self, input: Tensor) -> None:
        """Says what a later call will be, so that its rows come with the next step's reply, or with other tables'."""
        self._reader().prefetch(self._lookup(input))


@functools.lru_cache(maxsize=64)
def _even_offsets(bags: int, size: int) -> np.ndarray:
    return np.arange(bags) * size


class BagsTable(Table):
    def _set_pooling(self, mode: str, include_last_offset: bool) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if (is_compiling() or compiler_callback()) and not is_exporting():
            return call_uncompiled(BagsTable.forward, self, input, offsets, per_sample_weights)  # type: ignore[no-any-return]
        reader, weights = self._reader(), per_sample_weights
        lookup = self._bags(input, offsets, weights)
        if not self._pools_here(reader, weights):
            return self._result(reader, self._without_padding(lookup), (len(lookup.offsets),))
        rows = self._result(reader, Lookup(0, lookup.kind, lookup.ids), (len(lookup.ids),), self.padding_idx)
        positions, padding = torch.arange(len(rows), device=rows.device), None
        if self.padding_idx is not None and len(pads := np.flatnonzero(lookup.ids == self.padding_idx)):
            positions[torch.from_numpy(pads)] = padding = int(pads[0])
        return functional.embedding_bag(
            positions, rows, torch.from_numpy(lookup.offsets).to(rows.device), mode=self.mode,
            per_sample_weights=None if weights is None else weights.reshape(-1)[: len(rows)], padding_idx=padding,
        )  # fmt: skip

    def prefetch(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> None:
        """Says what a later call will be, so that its bags come with the next step's reply, or with other tables'."""
        reader, lookup = self._reader(), self._bags(input, offsets, per_sample_weights)
        here = self._pools_here(reader, per_sample_weights)
        reader.prefetch(Lookup(0, lookup.kind, lookup.ids) if here else self._without_padding(lookup))

    def _pools_here(self, reader: Reader, weights: Tensor | None) -> bool:
        """These gradients depend on the rows' values, which must then be fetched."""
        learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        return self.mode == "max" or learns_weights or reader.needs_rows

    def _without_padding(self, lookup: Lookup) -> Lookup:
        return lookup if self.padding_idx is None else lookup.only(lookup.ids != self.padding_idx)

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Lookup:
        lookup, dimensions = self._lookup(input), input.dim()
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
