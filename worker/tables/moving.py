"""Taking a table's rows from one optimizer to the next, as a module's other weights go along by themselves.

A table's *home* is the model that has its latest rows: its endpoints, name, lineage, and the table's index there.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np
import torch

from hogwild.protocol.entries import READ, as_array
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.protocol.model import TensorSpec
from hogwild.protocol.outline import Trainer
from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.tables.given import GivenRows
from hogwild.worker.tables.placeholder import Placeholder
from hogwild.worker.transports.choice import candidates

TO_KEEP_ROWS = "To keep them, give the run a folder, and go on under the same name or from an export of it"
_MOST_BYTES, _BYTES_A_READ = 1 << 30, 16 << 20
_PATIENCE_SECONDS = 3.0


class SharedTable(Protocol):
    """What an optimizer or a reader knows of a tensor. It is a table on the servers if it is `remote`."""

    spec: TensorSpec
    index: int
    group: int
    remote: bool
    trainer: Trainer | None
    home: object  # the one that its own model would be

    @property
    def placeholder(self) -> Placeholder: ...


def _home(client: ModelClient, local: SharedTable) -> tuple[tuple[str, ...], str, int, int]:
    return tuple(client.endpoints), client.name, lineage_of(client.epoch), local.index


def _readers(local: SharedTable) -> list[Any]:
    return [reader for reference in local.placeholder.readers if (reader := reference())]


def _is_trained_elsewhere(local: SharedTable, replaced: str | None = None) -> bool:
    return any(reader.trains and reader.model[1] != replaced for reader in _readers(local))


def note_home(client: ModelClient, local: SharedTable) -> None:
    """For a table that has just been given to an optimizer or a reader."""
    local.home = _home(client, local)
    if local.group != READ or not _is_trained_elsewhere(local):
        local.placeholder.home = local.home


def note_push(local: SharedTable, mark: int) -> None:
    """Before a push of its gradient. Every other model's rows are then old."""
    weight = local.placeholder
    if weight.home is not local.home or len(weight.readers) > 1:
        readers = _readers(local)
        first = next((reader for reader in readers if reader.is_open), None)
        if not (first and any(reader.local is local and reader.model == first.model for reader in readers)):
            raise HogwildError(
                f"a newer optimizer has {local.spec.name!r}, and its calls read that one's rows, so this optimizer"
                " cannot train it. Make each optimizer after the last step of the one before"
            )
        weight.home = local.home
        for reader in readers:
            reader.is_behind |= reader.model != first.model
    weight.changes += mark


def _take(client: ModelClient, local: SharedTable, index: int) -> bool:
    """Has the table hold its rows itself, unless it would start with them anyway. False if they are too many."""
    shared, weight = client.spec.tensors[index], local.placeholder
    if not client.fetch({})[index] and (shared.is_server_initialized or weight.given):
        weight.home = None
        return True
    rows = client.rows(index) if shared.keyed else shared.rows
    if rows * (4 * shared.row_length + 8) > _MOST_BYTES:
        return False
    ids = np.arange(rows)
    if shared.keyed:  # a search for all of its rows is what lists its ids
        ids = np.unique(client.top_k(index, np.zeros((1, shared.row_length), np.float32), rows)[1])
    values, step = np.empty((len(ids), shared.row_length), np.float32), _BYTES_A_READ // (4 * shared.row_length) + 1
    for start in range(0, len(ids), step):
        lookup = Lookup(index, PEEK, ids[start : start + step], values=values[start : start + step])
        client.transfer(as_array(()), lookups=[lookup])
    weight.start_from(GivenRows(torch.from_numpy(values), torch.from_numpy(ids) if shared.keyed else None))
    return True


def fetch_rows_before_closing(client: ModelClient, tensors: Iterable[SharedTable]) -> None:
    """From a model that goes with its last worker."""
    for local in tensors if client.is_temporary else ():
        if local.remote and local.placeholder.home == _home(client, local):
            with contextlib.suppress(HogwildError):
                _take(client, local, local.index)  # if they are too many, the table's next call says so


def fetch_rows(
    tensors: Iterable[SharedTable], groups: Sequence[dict[str, Any]], is_there: Callable[[Any], bool],
    replaced: str | None = None,
) -> None:  # fmt: skip
    """Before they are registered with another model, unless that has them already.

    One that is in no group goes on being read through its own optimizer, unless that one's model is being `replaced`.
    """
    grouped = {id(parameter) for group in groups for parameter in group["params"]}
    for local in tensors:
        if not (local.remote and local.placeholder.home):
            continue
        if (id(local.placeholder) not in grouped and _is_trained_elsewhere(local, replaced)) or is_there(local):
            continue
        if _take_from_home(local):
            local.spec = msgspec.structs.replace(local.spec, init=local.placeholder.init)
        elif local.placeholder.changes:
            raise HogwildError(
                f"{local.spec.name!r} would start again, without what it has learned: its rows were in model"
                f" {local.placeholder.home[1]!r}, and are out of reach, or take over {_MOST_BYTES >> 30} GiB."
                f" {TO_KEEP_ROWS}. To start it again, make a new table"
            )


def learned_elsewhere(tensors: Iterable[SharedTable], endpoints: Sequence[str], name: str) -> list[Any]:
    """The tables whose latest rows are still in another model."""
    tables = (local for local in tensors if local.remote and local.placeholder.home and local.placeholder.changes)
    return [local for local in tables if local.placeholder.home[:2] != (tuple(endpoints), name)]


def _take_from_home(local: SharedTable) -> bool:
    endpoints, name, lineage, index = local.placeholder.home
    client = ModelClient(endpoints, name, _PATIENCE_SECONDS, candidates)
    with contextlib.closing(client), contextlib.suppress(HogwildError):
        client.refresh()
        if lineage_of(client.epoch) == lineage:
            return _take(client, local, index)
        # Under `fresh=True`, another worker may have taken them along already.
        given = (each.name for each in client.spec.tensors if not each.is_server_initialized)
        return job.workers() > 1 and local.spec.name in given
    return False
