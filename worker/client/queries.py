"""Asking a server things without joining a model. Only `pull` loads torch."""

import weakref
from typing import TYPE_CHECKING, Any

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import AbsentError
from hogwild.protocol.messages import Checkpoint, Report, Status
from hogwild.protocol.model import locate, mismatch
from hogwild.worker.client.connection import ask
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import environment

if TYPE_CHECKING:
    from torch import nn

_readers: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


def status(address: str, timeout: float = 5.0) -> dict[str, Any]:
    """Of one server, or of a set of shards as a whole."""
    endpoints = addresses.parse_list(address)
    shards = [ask(endpoint, Status(), timeout).info for endpoint in endpoints]
    whole: dict[str, Any] = {"servers": [], "models": {}}
    for endpoint, shard in zip(endpoints, shards, strict=True):
        versions = {name: model["version"] for name, model in shard["models"].items()}
        whole["servers"].append({"address": endpoint, **shard["server"], "versions": versions})
    # The first shard of each model has its metrics and counters.
    parts = sorted((item for shard in shards for item in shard["models"].items()), key=lambda item: item[1]["shard"])
    for name, part in parts:
        if (model := whole["models"].setdefault(name, part)) is not part:
            for key in ("parameters", "bytes"):
                model[key] += part[key]
            for key in ("rejected", "partial"):
                model[key] = max(model[key], part[key])
    listed = {server["id"] for server in whole["servers"]}
    for model in whole["models"].values():
        model["missing_shards"] = [number for number, server in enumerate(model["shards"]) if server not in listed]
    return whole


def stop(address: str, name: str = "default", timeout: float = 5.0) -> None:
    for endpoint in addresses.parse_list(address):
        ask(endpoint, Report(model=name, stop=True), timeout)


def checkpoint(address: str, timeout: float = 5.0) -> list[str]:
    return [ask(endpoint, Checkpoint(), timeout).info["path"] for endpoint in addresses.parse_list(address)]


def pull(
    model: "nn.Module", address: str | None = None, name: str = "default", *, strict: bool = True, timeout: float = 60.0
) -> int:
    """Loads the shared weights into `model`, with no optimizer, and returns their version.

    Raises if the server lacks any of the model's tensors, unless `strict` is false.
    """
    from hogwild.worker.hooks import ModuleHooks
    from hogwild.worker.replica.replica import Replica
    from hogwild.worker.replica.tensors import discover

    client = ModelClient(environment.endpoints(address, start=False), name, timeout)
    replica = Replica(client, [])
    try:
        client.refresh()
        tensors, shared, problems = discover(model, set()), client.spec, []
        for local, index in zip(tensors, locate(shared, [local.spec for local in tensors], False), strict=True):
            if index is None:
                problems += [f"{local.spec.name!r} ({local.spec}) is not on the server"] if strict else []
            elif shared.tensors[index].shape != local.spec.shape:
                problems.append(f"{local.spec.name!r} is {local.spec} here but {shared.tensors[index]} on the server")
            else:
                local.share_as(shared.tensors[index], index)
                replica.tensors.append(local)
        if problems:
            raise mismatch(name, problems, "With strict=False, tensors that the server lacks are left as they are")
        replica.fetch([local for local in replica.tensors if not local.remote])
        client.fetch({})
    except AbsentError as error:
        replica.close()
        known = sorted(status(client.shards[0].connection.endpoint, timeout)["models"])
        raise AbsentError(f"{error}; it has {known or 'none'}") from None
    except BaseException:
        replica.close()
        raise
    # Tables that live on the servers need a connection for as long as the model is used.
    if tables := [local for local in replica.tensors if local.remote]:
        hooks = _readers.setdefault(model, {})[name] = ModuleHooks()
        hooks.watch_tables(replica, None, tables)
        weakref.finalize(hooks, replica.close)
    else:
        replica.close()
    return client.version
