"""A table's gradient travels as a lookup, and is shown as a sparse tensor. These convert between the two."""

import zlib

import numpy as np
import torch
from torch import Tensor

from hogwild.engine.lookups import summed
from hogwild.protocol.lookups import GRADIENT, Lookup
from hogwild.worker.tables.rows import ids_and_values, sparse

_MOST_EMPTY_ROWS = 4096


def height_for(ids: np.ndarray) -> int:
    """Of a keyed table's gradient. Its empty rows depend on the ids, so that torch refuses to add one for other ids."""
    return len(ids) + zlib.crc32(ids.data) % _MOST_EMPTY_ROWS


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
