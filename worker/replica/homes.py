"""Taking a table's rows from one optimizer to the next, as a module's other weights go along by themselves.

A table's *home* is the model that has its latest rows: its endpoints, name, lineage, and the table's index there.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from hogwild.protocol.entries import READ, as_array
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.protocol.messages import Describe
from hogwild.worker import job
from hogwild.worker.client.connection import ask
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.sparse.given import GivenRows
from hogwild.worker.transports.choice import candidates

log = logging.getLogger("hogwild")

TO_KEEP_ROWS = "To keep them, give the run a folder, and go on under the same name or from an export of it"
_MOST_BYTES, _BYTES_A_READ = 1 << 30, 16 << 20
_PATIENCE_SECONDS = 3.0


def _home(client: ModelClient, local: LocalTensor) -> tuple[tuple[str, ...], str, int, int]:
    return tuple(client.endpoints), client.name, lineage_of(client.epoch), local.index


def _readers(local: LocalTensor) -> list[Any]:
    return [reader for reference in local.placeholder.readers if (reader := reference())]


def _is_trained_elsewhere(local: LocalTensor, replaced: str | None = None) -> bool:
    return any(reader.trains and reader.model[1] != replaced for reader in _readers(local))


def settle(client: ModelClient, local: LocalTensor) -> None:
    """For a table that has just been given to an optimizer or a reader."""
    local.home = _home(client, local)
    if local.group != READ or not _is_trained_elsewhere(local):
        local.placeholder.home = local.home


def note_push(local: LocalTensor) -> None:
    """If it goes to the model that the table reads, every other model's rows are now old."""
    readers = _readers(local)
    first = next((reader for reader in readers if reader.is_open), None)
    if first and any(reader.local is local and reader.model == first.model for reader in readers):
        local.placeholder.home = local.home
        for reader in readers:
            reader.is_behind |= reader.model != first.model


def _take(client: ModelClient, local: LocalTensor, index: int) -> bool:
    """Has the table hold its rows itself, unless it would start with them anyway. False if they are too many."""
    shared, weight = client.spec.tensors[index], local.placeholder
    if not client.fetch({})[index] and (shared.is_drawn or weight.given):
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


def take_before_closing(client: ModelClient, tensors: Iterable[LocalTensor]) -> None:
    """From a model that goes with its last worker. At the end of the process nobody is left to want them."""
    for local in tensors if client.shards[0].temporary and threading.main_thread().is_alive() else ():
        if local.remote and local.placeholder.home == _home(client, local):
            with contextlib.suppress(HogwildError):
                if not _take(client, local, local.index):
                    log.warning("hogwild: the rows of %r go with the private server. %s", local.spec.name, TO_KEEP_ROWS)


def take_along(
    tensors: Iterable[LocalTensor], groups: Sequence[dict[str, Any]], is_there: Callable[[LocalTensor], bool],
    replaced: str | None = None,
) -> None:  # fmt: skip
    """Before they are registered with another model, unless that has them already.

    One that is in no group goes on being read through its own optimizer, unless that one's model is being `replaced`.
    """
    grouped = {id(parameter) for group in groups for parameter in group["params"]}
    for local in tensors:
        if not (local.remote and local.placeholder.home):
            continue
        if (id(local.tensor) not in grouped and _is_trained_elsewhere(local, replaced)) or is_there(local):
            continue
        if _take_from_home(local):
            local.spec = msgspec.structs.replace(local.spec, init=local.placeholder.init)
        elif local.placeholder.changes:
            warnings.warn(
                f"{local.spec.name!r} starts again, without what it has learned: its rows were in model"
                f" {local.placeholder.home[1]!r}, and are out of reach, or take over {_MOST_BYTES >> 30} GiB."
                f" {TO_KEEP_ROWS}",
                stacklevel=2,
            )


def learned_elsewhere(tensors: Iterable[LocalTensor], endpoints: Sequence[str], name: str) -> list[LocalTensor]:
    """The tables whose latest rows are still in another model."""
    tables = (local for local in tensors if local.remote and local.placeholder.home and local.placeholder.changes)
    return [local for local in tables if local.placeholder.home[:2] != (tuple(endpoints), name)]


def exists(endpoints: Sequence[str], name: str, timeout: float) -> bool:
    return ask(endpoints[0], Describe(model=name), timeout).spec is not None


def _take_from_home(local: LocalTensor) -> bool:
    endpoints, name, lineage, index = local.placeholder.home
    client = ModelClient(endpoints, name, _PATIENCE_SECONDS, candidates)
    with contextlib.closing(client), contextlib.suppress(HogwildError):
        client.refresh()
        if lineage_of(client.epoch) == lineage:
            return _take(client, local, index)
        # Under `fresh=True`, another worker may have taken them along already.
        given = (each.name for each in client.spec.tensors if not each.is_drawn)
        return job.workers() > 1 and local.spec.name in given
    return False
