"""Whether the shards of a model are parts of the same weights."""

from collections.abc import Sequence
from typing import Protocol

from hogwild.protocol.messages import Described, Description

TO_MATCH = (
    "Stop the servers, and run `hogwild rollback` on all of their folders, to a tag. To accept the shards as they are,"
    " give it each one's checkpoint number, with commas between"
)


class Shard(Protocol):
    """A description of one, or its entry in a checkpoint."""

    @property
    def version(self) -> int: ...
    @property
    def writes(self) -> int: ...
    @property
    def reached(self) -> tuple[int, ...]: ...
    @property
    def rollback(self) -> int: ...


def ids(found: Sequence[Description | Described]) -> tuple[str, ...]:
    """As a model's spec lists its servers."""
    return tuple(each.server for each in found) if len(found) > 1 else ()


def address_mismatch(name: str, endpoints: Sequence[str], found: Sequence[Description | Described]) -> str | None:
    """Whether these are other servers than the model was registered with, or are in another order."""
    listed = {each.server: endpoint for each, endpoint in zip(found, endpoints, strict=True)}
    if len(listed) < len(found):
        return "the list of addresses names the same server twice"
    for each in found:
        if each.spec is None or each.spec.shards == ids(found):
            continue
        expected = each.spec.shards or (each.server,)
        if len(expected) != len(found):
            problem = f"address lists {len(found)}"
        elif set(expected) == listed.keys():
            problem = f"the addresses are in the wrong order; it is {','.join(listed[server] for server in expected)}"
        else:
            problem = f"{next(at for server, at in listed.items() if server not in expected)} is not one of them"
        return f"model {name!r} at {listed[each.server]} is held by {len(expected)} shard(s), but {problem}"
    return None


def rollback_mismatch(name: str, shards: Sequence[Shard]) -> str | None:
    if len({each.rollback for each in shards}) > 1:
        return f"the shards of model {name!r} do not match: only some of them have been rolled back"
    return None


def version_mismatch(name: str, shards: Sequence[Shard], now: Sequence[Shard] = ()) -> str | None:
    """Whether one lacks changes that all had acknowledged. Versions may differ without that, as after a worker's death.

    While they are being trained, `now` must describe them again, from after `shards`.
    """
    for reached in (each.reached for each in shards if each.reached):
        for number, (shard, changes) in enumerate(zip(now or shards, reached, strict=True)):
            if shard.version + shard.writes < changes:
                versions = ", ".join(str(each.version) for each in now or shards)
                return (
                    f"the shards of model {name!r} do not match: they are at versions {versions}, and shard {number}"
                    " lacks pushes or edits that the others have"
                )
    return None
