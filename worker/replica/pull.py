"""Reading a shared model with no optimizer."""

import weakref

from torch import nn

from hogwild.protocol.errors import AbsentError
from hogwild.protocol.model import locate, mismatch
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.queries import status
from hogwild.worker.discovery import environment
from hogwild.worker.replica.module_hooks import ModuleHooks
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import discover
from hogwild.worker.transports.choice import candidates

_readers: "weakref.WeakKeyDictionary[nn.Module, dict[str, ModuleHooks]]" = weakref.WeakKeyDictionary()


def pull(
    model: nn.Module, address: str | None = None, name: str = "default", *, strict: bool = True, timeout: float = 60.0
) -> int:
    """Loads the shared weights into `model`, with no optimizer, and returns their version.

    Raises if the server lacks any of the model's tensors, unless `strict` is false.
    """

    client = ModelClient(environment.endpoints(address, start=False), name, timeout, candidates)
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
