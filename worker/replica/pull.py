"""Reading a shared model with no optimizer."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from hogwild.protocol.errors import AbsentError
from hogwild.protocol.model import locate, mismatch
from hogwild.protocol.outline import LEFT_OUT, Outline, Trainer
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.queries import status
from hogwild.worker.discovery import environment
from hogwild.worker.replica import neighbours, state_dicts
from hogwild.worker.replica.members import Member, members, plain_name, shareable
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tables import Tables
from hogwild.worker.replica.tensors import LocalTensor
from hogwild.worker.transports.choice import candidates

_readers: "weakref.WeakKeyDictionary[nn.Module, dict[str, Tables]]" = weakref.WeakKeyDictionary()


def pull(
    model: nn.Module, address: str | None = None, name: str = "default", *, strict: bool = True, timeout: float = 60.0
) -> int:
    """Loads the shared weights into `model`, with no optimizer, and returns a version that they are at least as new as.

    Raises if the server lacks any of the model's tensors, unless `strict` is false.
    """
    endpoints, replicas = environment.endpoints(address, timeout, start=False), dict[str, Replica]()

    def connect(name: str) -> Replica:
        if name not in replicas:
            replicas[name] = Replica(ModelClient(endpoints, name, timeout, candidates), [])
            replicas[name].client.refresh()
        return replicas[name]

    try:
        client, found, problems = connect(name).client, members(model), []
        outline = client.outline(extras=True)
        extras = state_dicts.unpack(outline.extras)
        own_buffers = _own_buffers(model, found, extras)
        tensors = list(shareable([each for each in found if id(each.tensor) not in own_buffers], set()))
        for local, index in zip(tensors, _locate(model, tensors, client, outline), strict=True):
            source, lack = replicas[name], "is not on the server"
            if index is not None and (trainer := outline.place(index, client.spec.tensors[index]).trainer):
                index, lack = None, "is trained by another optimizer, whose model is not on this server"
                with contextlib.suppress(AbsentError):
                    source, index = (connect(trainer.model), trainer.tensor) if trainer != Trainer() else (source, None)
            if index is None or index >= len(source.client.spec.tensors):
                problems += [f"{local.spec.name!r} ({local.spec}) {lack}"] if strict else []
            elif (shared := source.client.spec.tensors[index]).shape != local.spec.shape or bool(shared.keyed) != bool(
                local.spec.keyed
            ):
                problems.append(f"{local.spec.name!r} is {local.spec} here but {shared} on the server")
            else:
                local.share_as(shared, index)
                source.tensors.append(local)
        if problems:
            raise mismatch(name, problems, "With strict=False, tensors that the server lacks are left as they are")
        client.fetch({})  # the version first, so that the weights are at least as new
        version = client.version
        _fetch(list(replicas.values()))
        _load_extras(model, own_buffers.values(), extras, outline)
    except BaseException as error:
        for replica in replicas.values():
            replica.close()
        if isinstance(error, AbsentError):
            raise AbsentError(f"{error}; it has {sorted(status(endpoints[0], timeout)['models']) or 'none'}") from None
        raise
    for replica in replicas.values():
        _keep_for_tables(model, replica)
    return min(version, client.version)  # a restore may have come between


def _locate(model: nn.Module, tensors: list[LocalTensor], client: ModelClient, outline: Outline) -> list[int | None]:
    """By where the trained module held each, or else by its name in that module's `state_dict()`."""
    if client.spec.positional:
        return locate(client.spec, [local.spec for local in tensors], False)
    places = outline.every_place(client.spec)
    by_path = {path: index for index, place in places.items() for path in place.paths}
    if all(local.spec.name in by_path for local in tensors):
        return [by_path[local.spec.name] for local in tensors]
    by_key = {key: index for index, place in places.items() for key in place.keys}
    keys, _ = state_dicts.sort_out(model, tensors)
    return [
        by_path.get(local.spec.name, next((by_key[key] for key in keys.get(local, ()) if key in by_key), None))
        for local in tensors
    ]


def _own_buffers(model: nn.Module, found: list[Member], extras: dict[str, Any]) -> dict[int, tuple[Member, str]]:
    """The buffers that were a worker's own, by `id`, each with its key among the extras."""
    if not extras:
        return {}
    keys = {id(value): plain_name(key) for key, value in model.state_dict(keep_vars=True).items()}
    buffers = ((each, keys.get(id(each.tensor), "")) for each in found if each.buffer)
    return {id(each.tensor): (each, key) for each, key in buffers if key in extras}


def _fetch(replicas: list[Replica]) -> None:
    held = {replica: [local for local in replica.tensors if not local.remote] for replica in replicas}
    for replica, tensors in held.items():
        with replica.marking(tensors):
            replica.fetch(tensors)
    # An optimizer of the same model must not take its own shared weights for an edit, and send them back.
    fetched = {id(local.tensor) for tensors in held.values() for local in tensors}
    for other in {other for replica in replicas for other in neighbours.of_the_same_model(replica)}:
        with other.lock:
            other.accept([local for local in other.own() if id(local.tensor) in fetched])


def _load_extras(
    model: nn.Module, buffers: Iterable[tuple[Member, str]], extras: dict[str, Any], outline: Outline
) -> None:
    for member, key in buffers:
        holder: Any = member.holder
        for slot in [slot for slot, tensor in holder.items() if tensor is member.tensor]:
            holder[slot] = extras[key].to(member.tensor.device)
    if any(key.endswith(state_dicts.EXTRA_STATE) for key in extras):
        saved = model.state_dict()  # for its metadata, without which tables would warn that they are not restored
        wanted = [key for key in saved if key.endswith(state_dicts.EXTRA_STATE) and plain_name(key) in extras]
        saved.clear()
        saved.update({key: extras[plain_name(key)] for key in wanted})
        model.load_state_dict(saved, strict=False)
    if outline.extras and (left_out := outline.extras.left_out):
        warnings.warn(f"{', '.join(map(repr, left_out[:4]))} stayed with the workers: {LEFT_OUT}", stacklevel=3)


def _keep_for_tables(model: nn.Module, replica: Replica) -> None:
    """Tables that live on the servers need a connection for as long as the model is used."""
    if remote := [local for local in replica.tensors if local.remote]:
        if earlier := _readers.setdefault(model, {}).get(replica.client.name):
            earlier.remove()
        tables = _readers[model][replica.client.name] = Tables(replica)
        tables.find(model, remote)
        weakref.finalize(tables, replica.close)
    else:
        replica.close()
