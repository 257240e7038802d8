"""Has the servers agree with a worker on a model's tensors, and checks that its shards are of one model."""

import functools
import logging
from collections.abc import Sequence

import msgspec
import numpy as np

from hogwild.protocol import shards
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Attendance, Description
from hogwild.protocol.model import ModelSpec, differences, locate, mismatch
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.shard import ShardClient, Values
from hogwild.worker.warn import listed

log = logging.getLogger("hogwild")

_REMEDY = (
    "To start from the old weights, run `hogwild export FOLDER old.pt`, load the entries that fit with"
    ' model.load_state_dict(torch.load("old.pt"), strict=False), and give another name= or folder. To discard them,'
    " pass fresh=True"
)


def register(client: ModelClient, own: ModelSpec, values: Values) -> list[int]:
    """Registers the tensors of `own` that the servers lack. Returns each tensor's index in the shared model.

    `values` gives their weights, by their positions in `own`.
    """
    found = client.describe()
    _check_none_is_empty(client, found)
    may_gain = _may_gain(client, found[0], own)
    while True:
        for description in found:
            if description.spec and (
                problems := differences(description.spec, own, may_gain or description is not found[0])
            ):
                raise mismatch(client.name, problems, _REMEDY)
        target = found[0].spec or msgspec.structs.replace(own, shards=shards.ids(found))
        indices = locate(target, own.tensors, own.positional)
        new = tuple(tensor for tensor, index in zip(own.tensors, indices, strict=True) if index is None)
        if not new and all(each.spec and len(each.spec.tensors) >= len(target.tensors) for each in found):
            break
        target = msgspec.structs.replace(target, tensors=target.tensors + new, added=target.added + len(new))
        send = functools.partial(_send, target, found, _by_index(locate(target, own.tensors, own.positional), values))
        if new or not found[0].spec:  # the first shard settles a race between different models
            send(client.shards[0])
        else:
            client.each(send)
        found = client.describe()
    client.adopt(found)
    tables = {index for index, tensor in enumerate(client.spec.tensors) if tensor.init}
    remote = {index for index, tensor in zip(indices, own.tensors, strict=True) if tensor.init}
    for shard in client.shards:
        shard.values, shard.looks_up = _by_index(indices, values), bool(tables) and tables <= remote
    return [index for index in indices if index is not None]


def _may_gain(client: ModelClient, found: Description, own: ModelSpec) -> bool:
    """A run that resumes may have more tensors. Workers that train together must agree."""
    if not (found.spec and differences(found.spec, own)) or differences(found.spec, own, may_gain=True):
        return False
    indices = locate(found.spec, own.tensors, own.positional)
    new = [tensor for tensor, index in zip(own.tensors, indices, strict=True) if index is None]
    lacked = [tensor for index, tensor in enumerate(found.spec.tensors) if index not in set(indices)]
    if renamed := [
        f"{old.name!r} is not here, and {one.name!r} is new" for old in lacked for one in new if one.is_like(old)
    ]:
        raise mismatch(client.name, renamed, _REMEDY)
    # The server waits until it knows whether any worker is still there. One of this job may have added them meanwhile.
    if client.ask(Attendance(model=client.name)).info["workers"]:
        if (spec := client.describe()[0].spec) and (gained := differences(spec, own)):
            raise mismatch(client.name, gained, "Other workers are training it. To add tensors, first end those")
    elif not (found.version or found.joins):  # the first worker of another script is about to join
        return False
    else:
        log.warning("hogwild: model %r gains %s, and keeps the rest", client.name, listed([each.name for each in new]))
    return True


def _send(spec: ModelSpec, found: Sequence[Description], values: Values, shard: ShardClient) -> None:
    shard.register(spec, found[shard.index], values)


def _by_index(indices: Sequence[int | None], values: Values) -> Values:
    positions = {index: position for position, index in enumerate(indices)}

    def by_index(index: int) -> np.ndarray:
        if index not in positions:
            raise MismatchError(f"a server lacks tensor {index}, which this worker does not have either")
        return values(positions[index])

    return by_index


def _check_none_is_empty(client: ModelClient, found: Sequence[Description]) -> None:
    """A shard may lack the model while that is being registered, but not once anyone has pushed."""
    if all(each.spec for each in found) or not (version := max(each.version for each in found)):
        return
    for shard, description in zip(client.shards, client.describe(), strict=True):
        if not description.spec:
            raise MismatchError(
                f"shard {shard.index}, at {shard.connection.endpoint}, has lost its part of model {client.name!r},"
                f" which the others hold at version {version}. Start it on a folder that has its checkpoints, or"
                " start the model again with fresh=True"
            )


def check_versions(client: ModelClient, even_in_use: bool) -> None:
    """Refuses shards of which one has gone back to a checkpoint. A worker that was there would move it forward."""
    found = client.describe() if len(client.shards) > 1 else []
    if not all(each.spec for each in found) or (any(each.in_use for each in found) and not even_in_use):
        return
    if problem := shards.version_mismatch(client.name, found) and shards.version_mismatch(
        client.name, found, client.describe()
    ):
        raise MismatchError(f"{problem}. It stays so unless a worker returns. {shards.TO_MATCH}")
