"""Reading a shared model with no optimizer."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from hogwild.protocol.errors import AbsentError, HogwildError
from hogwild.protocol.messages import Describe
from hogwild.protocol.model import locate, mismatch
from hogwild.protocol.outline import LEFT_OUT, Outline, Trainer, is_also_trained
from hogwild.worker import job
from hogwild.worker.client import registration
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.queries import status
from hogwild.worker.discovery import environment
from hogwild.worker.replica import first_weights, owners
from hogwild.worker.replica.members import Member, members, plain_name, shareable
from hogwild.worker.replica.outline import EXTRA_STATE, sort_out, unpack
from hogwild.worker.replica.replica import fetch_into, marking_changes
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.remote import RemoteTables
from hogwild.worker.tables.saving import without_rows
from hogwild.worker.tables.served import ServedRows
from hogwild.worker.transports.choice import candidates
from hogwild.worker.warn import listed

_readers: "weakref.WeakKeyDictionary[nn.Module, dict[str, RemoteTables]]" = weakref.WeakKeyDictionary()


class _Unnamed(str):
    """Tells a name that was left out from one that was chosen."""


_UNNAMED = _Unnamed("default")


def pull(
    model: nn.Module, address: str | None = None, name: str = _UNNAMED, *, strict: bool = True, timeout: float = 60.0
) -> int:
    """Loads the shared weights into `model`, with no optimizer, and returns a version that they are at least as new as.

    With no `name`, HOGWILD_NAME gives it, if set. Raises if the server lacks any of the model's tensors, unless
    `strict` is false.
    """
    endpoints, clients = environment.endpoints(address, timeout, start=False), dict[str, ModelClient]()
    wanted: dict[ModelClient, list[LocalTensor]] = {}

    def connect(name: str) -> ModelClient:
        if name not in clients:
            clients[name] = ModelClient(endpoints, name, timeout, candidates)
            clients[name].refresh()
            registration.check_versions(clients[name], even_in_use=True)
        return clients[name]

    try:
        client, found, problems = connect(job.default_name() if name is _UNNAMED else name), members(model), []
        outline = client.outline(extras=True)
        if name is _UNNAMED:
            _check_default_is_meant(client, outline)
        extras = unpack(outline.extras)
        if strict and outline.extras and outline.extras.left_out:
            problems.append(f"{listed(outline.extras.left_out)} stayed with the workers: {LEFT_OUT}")
        own_buffers = _own_buffers(model, found, extras)
        tensors = list(shareable([each for each in found if id(each.tensor) not in own_buffers], set()))
        for local, index in zip(tensors, _locate(model, tensors, client, outline), strict=True):
            source, lack = client, "is not on the server"
            if index is not None and (trainer := outline.place(index, client.spec.tensors[index]).trainer):
                index, lack = None, "is trained by another optimizer, whose model is not on this server"
                with contextlib.suppress(AbsentError):
                    source, index = (connect(trainer.model), trainer.tensor) if trainer != Trainer() else (source, None)
            if index is None or index >= len(source.spec.tensors):
                problems += [f"{local.spec.name!r} ({local.spec}) {lack}"] if strict else []
                continue
            shared = source.spec.tensors[index]
            if (shared.shape, bool(shared.keyed)) != (local.spec.shape, bool(local.spec.keyed)):
                problems.append(f"{local.spec.name!r} is {local.spec} here but {shared} on the server")
            else:
                local.share_as(shared, index)
                wanted.setdefault(source, []).append(local)
        if problems:
            raise mismatch(
                client.name, problems, "With strict=False, tensors that the server lacks are left as they are"
            )
        first_weights.note_read(client)
        client.fetch({})  # the version first, so that the weights are at least as new
        version = client.version
        for source, some in wanted.items():
            _fetch(source, [local for local in some if not local.remote])
        _load_extras(model, own_buffers.values(), extras)
    except BaseException as error:
        for each in clients.values():
            each.close()
        if isinstance(error, AbsentError):
            raise AbsentError(f"{error}; it has {sorted(status(endpoints[0], timeout)['models']) or 'none'}") from None
        raise
    for each in clients.values():
        _keep_for_tables(model, each, [local for local in wanted.get(each, ()) if local.remote])
    return min(version, client.version)  # a restore may have come between


def _check_default_is_meant(client: ModelClient, outline: Outline) -> None:
    """Looks only at a script's other unnamed optimizers, since whoever chose a name knows to pass it."""
    for name in itertools.islice(job.default_names(), 1, None):
        if (other := client.ask(Describe(model=name))).spec is None:
            return
        if is_also_trained(client.spec, outline, other.spec, other.live):
            raise HogwildError(
                f"the optimizer of {name!r} has trained the same module as that of {client.name!r}, as in a second"
                f" phase. Choose one, as with name={name!r}"
            )


def _locate(model: nn.Module, tensors: list[LocalTensor], client: ModelClient, outline: Outline) -> list[int | None]:
    """Finds each one's index by its path in the trained module, or else by its key in that one's `state_dict()`."""
    if client.spec.positional:
        return locate(client.spec, [local.spec for local in tensors], False)
    places = outline.every_place(client.spec)
    by_path = {path: index for index, place in places.items() for path in place.paths}
    if all(local.spec.name in by_path for local in tensors):
        return [by_path[local.spec.name] for local in tensors]
    by_key = {key: index for index, place in places.items() for key in place.keys}
    keys, _ = sort_out(model, tensors)
    return [
        by_path.get(local.spec.name, next((by_key[key] for key in keys.get(local, ()) if key in by_key), None))
        for local in tensors
    ]


def _own_buffers(model: nn.Module, found: list[Member], extras: dict[str, Any]) -> dict[int, tuple[Member, str]]:
    """The buffers that were a worker's own, by `id`, each with its key among the extras."""
    if not extras:
        return {}
    with without_rows():
        keys = {id(value): plain_name(key) for key, value in model.state_dict(keep_vars=True).items()}
    buffers = ((each, keys.get(id(each.tensor), "")) for each in found if each.buffer)
    return {id(each.tensor): (each, key) for each, key in buffers if key in extras}


def _fetch(client: ModelClient, tensors: list[LocalTensor]) -> None:
    with contextlib.ExitStack() as stack:
        for optimizer in owners.of_model(client):
            stack.enter_context(optimizer.around_reader({id(local.tensor) for local in tensors}))
        with marking_changes(tensors):
            fetch_into(client, tensors)


def _load_extras(model: nn.Module, buffers: Iterable[tuple[Member, str]], extras: dict[str, Any]) -> None:
    for member, key in buffers:
        holder: Any = member.holder
        for slot in [slot for slot, tensor in holder.items() if tensor is member.tensor]:
            holder[slot] = extras[key].to(member.tensor.device)
    if any(key.endswith(EXTRA_STATE) for key in extras):
        with without_rows():
            saved = model.state_dict()  # for its metadata, without which tables would be missing
        wanted = [key for key in saved if key.endswith(EXTRA_STATE) and plain_name(key) in extras]
        saved.clear()
        saved.update({key: extras[plain_name(key)] for key in wanted})
        model.load_state_dict(saved, strict=False)


def _keep_for_tables(model: nn.Module, client: ModelClient, remote: list[LocalTensor]) -> None:
    """Tables that live on the servers need a connection for as long as the model is used."""
    for local in list(remote):  # one that an optimizer trains in another model takes these rows as a load
        source, served = local.placeholder.source, ServedRows(client, local.index)
        if trainer := source.trainer():
            remote.remove(local)
            if trainer.client.server == client.server and trainer.home[1:] == served.home[1:]:
                source.move_to(trainer.joined_home)
            else:
                source.load(served.snapshot())
    if not remote:
        return client.close()
    if earlier := _readers.setdefault(model, {}).get(client.name):
        earlier.detach()
    tables = _readers[model][client.name] = RemoteTables(client)
    tables.attach(model, remote)
    weakref.finalize(tables, client.close)
    return None
