"""Taking a table's rows from one optimizer to the next, as a module's other weights go along by themselves.

A table's *home* is the model that has its latest rows: its endpoints, name, lineage, and the table's index there.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence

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


def _is_trained_elsewhere(local: LocalTensor) -> bool:
    return any((reader := reference()) and reader.trains for reference in local.placeholder.readers)


def settle(client: ModelClient, local: LocalTensor) -> None:
    """For a table that has just been given to an optimizer or a reader."""
    if local.group != READ or not _is_trained_elsewhere(local):
        local.placeholder.home = _home(client, local)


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


def take_along(tensors: Iterable[LocalTensor], is_there: Callable[[LocalTensor], bool]) -> None:
    """Before they are registered with another model, unless that has them already."""
    for local in tensors:
        if not (local.remote and local.placeholder.home) or (local.spec.frozen and _is_trained_elsewhere(local)):
            continue
        if is_there(local):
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
