"""Divides a checkpoint among another number of shards."""

import logging
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hogwild._saved.reading import WholeModel, read_models
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.folders import make_folder
from hogwild.protocol.outline import Outline
from hogwild.protocol.staleness import Policy
from hogwild.server.reports import Reports
from hogwild.server.storage import saving
from hogwild.server.storage.catalog import Catalog

log = logging.getLogger("hogwild")


def reshard(directory: str | Path, targets: Sequence[Path], which: str | None = None) -> None:
    """Writes the checkpoint again as one for each of `targets`, for servers to resume from."""
    models = [WholeModel(parts) for parts in read_models(directory, which).values()]
    if len({target.resolve() for target in targets}) < len(targets):
        raise ValueError("each shard needs a folder of its own")
    for target in targets:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise HogwildError(f"{target} is not an empty folder")
    for model in models:
        if conflict := Policy.parse(model.entry.staleness).conflict(sharded=len(targets) > 1):
            log.warning("%s. The new shards of %r start with 'plain'", conflict, model.entry.name)
    servers = tuple(secrets.token_hex(8) for _ in targets)
    try:
        for shard, target in enumerate(targets):
            make_folder(target)
            saving.save(Catalog(target), servers[shard], [_part(model, servers, shard) for model in models])
    except BaseException:
        for target in targets:
            shutil.rmtree(target / "checkpoints", ignore_errors=True)
        raise


def _part(model: WholeModel, servers: tuple[str, ...], shard: int) -> saving.Part:
    old, sharded = model.entry, len(servers) > 1
    keyed = {index: table.part(shard, len(servers)) for index, table in model.keyed.items()}
    entry = msgspec.structs.replace(
        old.without_workers(),
        spec=msgspec.structs.replace(old.spec, shards=servers if sharded else ()),
        shard=shard,
        reached=(),
        arrays=model.shared_arrays(),
        rewritten=tuple(sorted({index for each in model.entries for index in each.rewritten})),
        staleness=str(Policy()) if Policy.parse(old.staleness).conflict(sharded=sharded) else old.staleness,
        reports=old.reports if shard == 0 else Reports(),
        outline=old.outline if shard == 0 else Outline(),
        keyed={index: figures for index, (figures, _) in keyed.items()},
    )
    rows = entry.rows()
    return saving.Part(
        entry, lambda key: keyed[key[0]][1](key[1]) if key[0] in keyed else model.chunks(key, rows[key[0]])
    )
