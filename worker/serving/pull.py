"""`hogwild.pull`: loads a model's dense weights once, and leaves its tables on the servers."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from hogwild.protocol.errors import AbsentError
from hogwild.protocol.rules import WEIGHTS
from hogwild.worker.client import registration
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.queries import status
from hogwild.worker.discovery import environment
from hogwild.worker.hooks import CallWrapper
from hogwild.worker.replica import first_weights, owners
from hogwild.worker.replica.replica import marking_changes
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.serving.gate import Gate
from hogwild.worker.serving.matching import UNNAMED, Match, Shared
from hogwild.worker.tables.remote import RemoteTables
from hogwild.worker.tables.served import ServedRows
from hogwild.worker.transports.choice import candidates


class _Pulled:
    """What a module keeps from one pull to the next."""

    def __init__(self, model: nn.Module) -> None:
        self.gate, self.tables = Gate(), dict[str, RemoteTables]()
        if not isinstance(model, torch.jit.ScriptModule):
            CallWrapper(model, self._call)

    def _call(self, _: nn.Module, forward: Callable[..., Any], args: Any, keywords: Any) -> Any:
        with self.gate.calling():
            return forward(*args, **keywords)


_pulled: "weakref.WeakKeyDictionary[nn.Module, _Pulled]" = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    for each in _pulled.values():
        each.gate.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def pull(
    model: nn.Module, address: str | None = None, name: str = UNNAMED, *, strict: bool = True, timeout: float = 60.0
) -> int:
    """Loads the shared weights into `model`, with no optimizer, and returns a version that they are at least as new as.

    With no `name`, HOGWILD_NAME gives it, if set. Raises if the server lacks any of the model's tensors, unless
    `strict` is false. Other threads may be calling the model.
    """
    endpoints, clients = environment.endpoints(address, timeout, start=False), dict[str, ModelClient]()
    described: dict[str, Shared] = {}

    def describe(name: str) -> Shared:
        if name not in described:
            client = clients[name] = clients.get(name) or ModelClient(endpoints, name, timeout, candidates)
            client.keep_to_its_lineage()
            described[name] = Shared(client.spec, client.outline(extras=True), client.live)
        return described[name]

    try:
        match = Match(
            model, name, describe, strict, "With strict=False, tensors that the server lacks are left as they are"
        )
        wanted, client = {clients[name]: some for name, some in match.tensors.items()}, clients[match.name]
        for each in wanted:
            registration.check_versions(each, even_in_use=True)
        first_weights.note_read(client)
        client.fetch({})  # the version first, so that the weights are at least as new
        version = client.version
        _load(model, match, wanted)
    except AbsentError as error:
        raise AbsentError(f"{error}; it has {sorted(status(endpoints[0], timeout)['models']) or 'none'}") from None
    finally:
        kept = [each.client for each in _pulled[model].tables.values()] if model in _pulled else []
        for each in (each for each in clients.values() if each not in kept):
            each.close()
    return min(version, client.version)  # a restore may have come between


def _load(model: nn.Module, match: Match, wanted: dict[ModelClient, list[LocalTensor]]) -> None:
    """Everything is fetched before anything is changed, so that a failure leaves the model as it was."""
    pulled, fetched = _pulled.get(model) or _pulled.setdefault(model, _Pulled(model)), dict[LocalTensor, np.ndarray]()
    with contextlib.ExitStack() as writing:
        with contextlib.ExitStack() as optimizers:
            for client, tensors in wanted.items():
                dense = {local: np.empty(local.count, local.spec.stored) for local in tensors if not local.remote}
                for optimizer in owners.of_model(client):
                    optimizers.enter_context(optimizer.around_reader({id(local.tensor) for local in dense}))
                client.fetch({(local.index, WEIGHTS): values for local, values in dense.items()})
                fetched |= dense
            writing.enter_context(pulled.gate.writing())
            with marking_changes(fetched):
                for local, values in fetched.items():
                    local.assign(values)
        match.load_extras()
        for client, tensors in wanted.items():
            _connect_tables(model, pulled, client, [local for local in tensors if local.remote])


def _connect_tables(model: nn.Module, pulled: _Pulled, client: ModelClient, remote: list[LocalTensor]) -> None:
    """Tables that live on the servers need a connection for as long as the model is used."""
    for local in list(remote):  # one that an optimizer trains in another model takes these rows as a load
        source, served = local.placeholder.source, ServedRows(client, local.index)
        if trainer := source.trainer():
            remote.remove(local)
            if trainer.client.server == client.server and trainer.home[1:] == served.home[1:]:
                source.move_to(trainer.joined_home)
            else:
                source.load(served.snapshot())
    if remote:
        (tables := RemoteTables(client)).attach(model, remote)
        weakref.finalize(tables.batcher, client.close)  # which each table holds, so a call under way keeps it
        if earlier := pulled.tables.get(client.name):
            earlier.detach()
        pulled.tables[client.name] = tables
