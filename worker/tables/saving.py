"""A table in its module's `state_dict()`, and in copies and pickles."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.errors import LimitError
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.tables.served import Home
from hogwild.worker.tables.source import RowSource
from hogwild.worker.torch_internals import PlaceholderModule

TO_RESTORE = (
    "To restore a table with the rest, keep the servers' folder and use checkpoint(tag=...) with `hogwild rollback`, or"
    " load an export. To load only the rest, use load_state_dict(dict(saved), strict=False)"
)
_wants_rows = contextvars.ContextVar("wants_rows", default=True)


@contextlib.contextmanager
def without_rows() -> Iterator[None]:
    """For when hogwild itself reads a `state_dict()`."""
    token = _wants_rows.set(False)
    try:
        yield
    finally:
        _wants_rows.reset(token)


def as_int64(ids: Tensor) -> Tensor:
    """A uint64 id is the int64 with the same bits."""
    return ids.view(torch.int64) if ids.dtype is torch.uint64 else ids.long()


def checked_rows(weight: Any, ids: Any, is_keyed: bool) -> GivenRows:
    weight, ids = (torch.from_numpy(each.copy()) if isinstance(each, np.ndarray) else each for each in (weight, ids))
    if not isinstance(weight, Tensor) or weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError("the rows must be a floating-point tensor of two dimensions")
    if not is_keyed:
        return GivenRows(weight.detach())
    is_of_ids = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32, torch.uint64)
    if not is_of_ids or ids.shape != weight.shape[:1]:
        raise ValueError(f"the ids must be an int64 or uint64 tensor of {len(weight)}, one for each row")
    rows = GivenRows(weight.detach(), as_int64(ids).cpu().contiguous())
    if (rows.ids()[1:] == rows.ids()[:-1]).any():
        raise ValueError("the ids must be distinct")
    return rows


class _Origin:
    """Becomes a dict in a copy or a pickle. Tied tables share one, so their rows are fetched and saved once."""

    def __init__(self, weight: Placeholder) -> None:
        self._source, self.weight = weight.source, weakref.ref(weight)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source
        given = source.snapshot() if source.in_state_dict and not source.is_new else None
        is_left_out = given is None and source.held is not None and source.home is None
        origin = {
            "init": source.init, "keyed": source.keyed, "given": given, "home": source.home and tuple(source.home),
            "changes": source.changes, "is_latest": True, "in_state_dict": source.in_state_dict,
            "expects_rows": source.expects_rows or is_left_out,
        }  # fmt: skip
        return dict, (), None, None, iter(origin.items())


def _source_from(origin: Mapping[str, Any], rows: int, columns: int) -> RowSource:
    source = RowSource(rows, columns, origin["init"], origin.get("keyed"), origin.get("in_state_dict", True))
    source.home, source.changes = origin.get("home") and Home(*origin["home"]), origin.get("changes", 0)
    source.expects_rows = origin.get("expects_rows", False)
    # An older pickle of a table that was being trained has only the rows that it started from.
    if origin.get("is_latest") or not (source.home and source.changes):
        source.held = origin.get("given")
    return source


class SavedTable(PlaceholderModule):
    weight: Placeholder
    _source: RowSource  # the weight's, for when `torch.export` has put another tensor in that one's place
    embedding_dim: int
    _rows: int | None  # None if it is keyed

    def __getstate__(self) -> dict[str, Any]:
        weight = self.weight
        origin = vars(weight).setdefault("origin", _Origin(weight))
        own = {"_requires_grad": weight.requires_grad, "_origin": origin, "_tie": weight.tie}
        return {name: value for name, value in super().__getstate__().items() if name != "_source"} | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        trains, tie = state.pop("_requires_grad"), state.pop("_tie", [])
        origin = state.pop("_origin", None) or {"init": state.pop("_init")}  # older pickles have only this
        super().__setstate__({"_rows": state.get("num_embeddings")} | state)
        if isinstance(origin, _Origin):  # a shallow copy, which shares the weight
            tie = [origin.weight()]
        elif not tie:
            source = _source_from(origin, self._rows or 0, self.embedding_dim)
            tie.append(Placeholder.of(source, trains, self._like.device))
        self.weight = tie[0]

    def _save_weight(self, saved: dict[str, Any], prefix: str, note: dict[str, Any]) -> None:
        source = self._source
        if not (source.in_state_dict and _wants_rows.get()):
            note.update(changes=source.changes, started_from=source.started_from)
            return
        source.name = f"{prefix}weight"
        rows = source.lend(list(saved.values()))
        saved[f"{prefix}weight"] = rows.weight
        if rows.keys is not None:
            saved[f"{prefix}ids"] = rows.keys

    def _load_weight(
        self, saved: dict[str, Any], prefix: str, note: dict[str, Any], missing: list[str], errors: list[str]
    ) -> None:
        source, name = self.weight.source, f"{prefix}weight"
        weight, ids = saved.pop(name, None), saved.pop(f"{prefix}ids", None) if source.keyed else None
        if weight is None and ids is None:
            return self._check_note(note, name, missing, errors)
        try:
            rows, source.name = checked_rows(weight, ids, source.keyed is not None), name
            if rows.weight.shape != (shape := (self._rows or rows.rows(), self.embedding_dim)):
                raise ValueError(f"size mismatch: the rows are {list(rows.weight.shape)}, and the table {list(shape)}")
            with torch.inference_mode(False):
                if self._like.is_meta:  # as under `assign=True`
                    self._like = torch.empty_like(self._like, device=rows.weight.device)
                weight = rows.weight.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
                source.load(GivenRows(weight, None if rows.keys is None else rows.keys.clone()))
        except (ValueError, LimitError) as error:
            errors.append(f"cannot load {name}{f' and {prefix}ids' if source.keyed else ''}: {error}")
        return None

    def _check_note(self, note: dict[str, Any], name: str, missing: list[str], errors: list[str]) -> None:
        """For a `state_dict()` that has left the rows out."""
        source = self.weight.source
        if "changes" not in note:
            missing += [name] if source.in_state_dict else []
        elif not source.changes:  # a script that resumes loads before any step, and its servers may have the rows
            own = source.started_from if source.held is None else source.held.digest()
            is_restored = (source.was_given or source.held is not None) and own != note.get(
                "started_from"
            )  # as from an export
            source.expects_rows = bool(note["changes"]) and not is_restored
        elif note["changes"] != source.changes:
            errors.append(f"a state_dict() has no rows for {name!r}, which has changed since. {TO_RESTORE}")
