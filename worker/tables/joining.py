"""What a table brings to a new optimizer: its rows, if that one's model lacks it, and its options."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import row_limits
from hogwild.protocol.messages import Configure, ListRows
from hogwild.protocol.model import ModelSpec, other_options
from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery.hosting import job_id
from hogwild.worker.tables.remote import SharedTable


def bring_rows(
    tensors: Iterable[SharedTable], groups: Sequence[dict[str, Any]], client: ModelClient, stored: ModelSpec | None,
    replaces: bool = False,
) -> None:  # fmt: skip
    """Gives each table the `first_rows` to register, if the `stored` model lacks it or it holds them anyway.

    One that is in no group stays with the optimizer that trains it, unless the new model `replaces` that one's.
    """
    grouped = {id(parameter) for group in groups for parameter in group["params"]}
    for local in (each for each in tensors if each.remote):
        source = local.placeholder.source
        source.name, trainer = local.spec.name, source.trainer()
        if id(local.placeholder) not in grouped and trainer and not (replaces and trainer.client.name == client.name):
            continue
        if source.own_rows() is None and _is_stored(local, client, stored):
            continue
        try:
            local.first_rows = rows = source.for_new_model()
        except HogwildError:
            if not _has_been_brought(local, client):
                raise
        else:
            init = msgspec.structs.replace(source.init, given=rows.rows() if rows else 0)
            local.spec = msgspec.structs.replace(local.spec, init=init)


def _has_been_brought(local: SharedTable, client: ModelClient) -> bool:
    """Under `fresh=True`, another worker may have taken the rows to the new model already."""
    spec = client.describe()[0].spec if job.workers() > 1 else None
    is_new = spec and spec.started_by.startswith(f"{job_id(job.current())}/")
    return bool(
        spec and is_new and any(each.name == local.spec.name and each.init and each.init.given for each in spec.tensors)
    )


def restorer(tensors: Iterable[SharedTable]) -> Callable[[], None]:
    """Returns what puts their rows back where they are now, for an optimizer that could not be made."""
    sources = [each.placeholder.source for each in tensors if each.remote]
    before = [(source, source.own_rows(), source.home) for source in sources]

    def restore() -> None:
        for source, held, home in before:
            source.held, source.home = held, home

    return restore


def loaded(tensors: Iterable[SharedTable]) -> list[Any]:
    """The tables that hold rows from outside the servers."""
    return [each for each in tensors if each.first_rows and each.placeholder.source.home is None]


def left_behind(tensors: Iterable[SharedTable], client: ModelClient, stored: ModelSpec | None) -> list[Any]:
    """The tables that have learned in another model, and are about to take this one's rows."""
    here, tables = (tuple(client.endpoints), client.name), (each for each in tensors if each.remote)
    learned = (each for each in tables if each.placeholder.source.changes and _is_stored(each, client, stored))
    moved = [each for each in learned if (home := each.placeholder.source.home) and home[:2] != here]
    return moved if moved and client.describe()[0].version else []


def _is_stored(local: SharedTable, client: ModelClient, stored: ModelSpec | None) -> bool:
    if stored and stored.positional and not client.shards[0].worker:
        return True
    return any(local.spec.name in (each.name, *each.aliases) for each in (stored.tensors if stored else ()))


def configure(tensors: Iterable[SharedTable], client: ModelClient) -> None:
    """Gives the servers the options of keyed tables that resume with others. It must precede joining."""
    keyed = [(local, local.spec.keyed, local.placeholder.source) for local in tensors if local.spec.keyed]
    specs = [each.spec for each in client.describe() if each.spec] if keyed else []
    for local, options, source in keyed:
        stored = [spec.tensors[local.index] for spec in specs]
        std = (source.init if source.has_own_std else stored[0].init or source.init).std
        if all(each.keyed == options and each.init and each.init.std == std for each in stored):
            continue
        held = [shard.request(ListRows(model=client.name, tensor=local.index)).rows for shard in client.shards]
        if options.max_rows and sum(held) > options.max_rows:
            held = [min(rows, options.max_rows // len(held)) for rows in held]
        for shard, limit in zip(client.shards, row_limits(options.max_rows, held), strict=True):
            shard.connection.call(Configure(model=client.name, tensor=local.index, keyed=options, std=std, limit=limit))


def check_options(tensors: Iterable[SharedTable], client: ModelClient) -> None:
    """Once a worker has joined, nobody can change them. Another may have done so just before."""
    if keyed := [local for local in tensors if local.spec.keyed and not local.trainer]:
        client.refresh()
        for local in (each for each in keyed if each.spec.keyed != client.spec.tensors[each.index].keyed):
            assert local.spec.keyed
            raise other_options(client.name, client.spec.tensors[local.index], local.spec.keyed, "another worker")
