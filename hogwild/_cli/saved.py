"""The commands for what a run has saved or holds: its checkpoints, its models and its memory."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from hogwild._cli import values

_FOLDERS = "the run's folder, or its shards' folders with commas between"
_WHICH = "a checkpoint's tag or number, as `hogwild checkpoints` lists them, or each shard's number, with commas"


def add_commands(commands: argparse._SubParsersAction) -> None:
    def add(name: str, summary: str, example: str, run: Any) -> argparse.ArgumentParser:
        command = values.add_command(commands, name, summary, f"hogwild {name} {example}")
        command.set_defaults(run=run)
        return command

    checkpoint = add("checkpoint", "have a running server save now", "--address host:5555 --tag best", _checkpoint)
    values.add_address(checkpoint)
    checkpoint.add_argument("--tag", help="keep this checkpoint until the tag is used again")

    checkpoints = add("checkpoints", "list a run's checkpoints, oldest first", "run", _checkpoints)
    checkpoints.add_argument("dir", metavar="DIR", help=_FOLDERS)
    checkpoints.add_argument("--json", action="store_true", help="print JSON")

    rollback = add("rollback", "make a stopped run's next start resume from a checkpoint", "run best", _rollback)
    rollback.add_argument("dir", metavar="DIR", help=_FOLDERS)
    rollback.add_argument("which", metavar="WHICH", help=_WHICH)
    rollback.add_argument("--name", help="whose tag is meant, if several models have it. All models go back")

    untag = add("untag", "drop a tag of a stopped run, so that its checkpoint is pruned", "run best", _untag)
    untag.add_argument("dir", metavar="DIR", help=_FOLDERS)
    untag.add_argument("tag", metavar="TAG", help="as `hogwild checkpoints` lists it")
    untag.add_argument("--name", help="whose tag is meant, if several models have it")

    forget = add("forget", "erase ids from every checkpoint of a stopped run", "run users ids.txt", _forget)
    forget.add_argument("dir", metavar="DIR", help=_FOLDERS)
    forget.add_argument("table", metavar="TABLE", help="a keyed table, as in an export's TABLE.ids")
    forget.add_argument("file", metavar="FILE", type=Path, help="a text file with an id on each line")
    forget.add_argument("--name", action="append", default=[], help="only in this model (default: in all)")

    summary = "write a run's weights as a file that plain PyTorch loads"
    export = add("export", summary, "run model.pt --checkpoint best", _export)
    export.add_argument("dir", metavar="DIR", help=_FOLDERS)
    export.add_argument("file", metavar="FILE", type=Path, help="a .pt or .safetensors file")
    export.add_argument("--name", action="append", default=[], help="which model; several are merged")
    export.add_argument("--checkpoint", metavar="WHICH", help=f"{_WHICH} (default: the newest)")
    export.add_argument("--trained-only", action="store_true", help="leave out frozen tensors; load with strict=False")

    delete = add(
        "delete", "remove a model that no worker is using from a server", "trial-3 --address host:5555", _delete
    )
    delete.add_argument("name", metavar="NAME", help="the model, as `hogwild status` lists it")
    values.add_address(delete)

    reshard = add("reshard", "copy a checkpoint onto another number of shards", "run new-a new-b", _reshard)
    reshard.add_argument("dir", metavar="DIR", help=_FOLDERS)
    reshard.add_argument("targets", metavar="NEW_DIR", nargs="+", type=Path, help="an empty folder for each new shard")
    reshard.add_argument("--checkpoint", metavar="WHICH", help=f"{_WHICH} (default: the newest)")

    clean = add("clean", "checkpoint, then free, the shared memory that dead servers left", "--list", _clean)
    clean.add_argument("--list", action="store_true", help="only list it")


def _checkpoint(args: argparse.Namespace) -> int:
    from hogwild.worker.client.queries import checkpoint

    for path in checkpoint(args.address, args.timeout, args.tag):
        print(f"saved {path}")
    return 0


def _checkpoints(args: argparse.Namespace) -> int:
    from hogwild._saved.reading import folders
    from hogwild.server.history import listing

    found = dict(zip(folders(args.dir), listing(folders(args.dir)), strict=True))
    if args.json:
        print(json.dumps([{"dir": str(folder), **entry} for folder, entries in found.items() for entry in entries]))
        return 0
    for folder, entries in found.items():
        if len(found) > 1 or not entries:
            print(f"{folder}:" if entries else f"{folder} has no checkpoint")
        for entry in entries:
            print(f"{entry['number']:>6}  {_describe(entry)}")
    return 0


def _describe(entry: dict[str, Any]) -> str:
    if entry["damaged"]:
        return str(entry["damaged"])
    facts = [time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["created"])), _versions(entry["versions"])]
    if entry["tag"]:
        whose = f" by {entry['tagged_by']!r}" if entry["tagged_by"] and len(entry["versions"]) > 1 else ""
        facts.append(f"tagged {entry['tag']!r}{whose}")
    if entry["overflowed"]:
        facts.append(f"{', '.join(map(repr, entry['overflowed']))} has overflowed")
    if entry["copy_of"]:
        facts.append(f"a rollback to {entry['copy_of']}")
    return "  ".join(facts)


def _versions(versions: dict[str, int]) -> str:
    return ", ".join(f"{name!r} at version {version}" for name, version in versions.items()) or "no models"


def _rollback(args: argparse.Namespace) -> int:
    from hogwild._saved.reading import folders
    from hogwild.server.history import listing, roll_back

    roll_back(folders(args.dir), args.which, args.name)
    for folder, (*_, before, now) in zip(folders(args.dir), listing(folders(args.dir)), strict=True):
        print(f"{folder} will resume from checkpoint {now['copy_of']}: {_versions(now['versions'])}")
        if not before["damaged"] and before["number"] != now["copy_of"]:
            if gone := sorted(before["versions"].keys() - now["versions"].keys()):
                print(f"that checkpoint is from before {', '.join(map(repr, gone))}, which the run will no longer have")
            print(f"to undo that, roll back to {before['number']}, while it is kept: {_versions(before['versions'])}")
    return 0


def _untag(args: argparse.Namespace) -> int:
    from hogwild._saved.reading import folders
    from hogwild.server.history import untag

    numbers = ", ".join(map(str, untag(folders(args.dir), args.tag, args.name)))
    print(f"dropped the tag {args.tag!r}; checkpoint {numbers} will be pruned like any other")
    return 0


def _forget(args: argparse.Namespace) -> int:
    from hogwild._cli.id_file import read_ids
    from hogwild._saved.reading import folders
    from hogwild.server.forgetting import forget

    outcome = forget(folders(args.dir), args.table, ids := read_ids(args.file), args.name)
    print(f"erased {outcome.found:,} of {len(ids):,} id(s), and rewrote {outcome.rewritten:,} checkpoint(s)")
    if outcome.found < len(ids):
        print(f"the other {len(ids) - outcome.found:,} had no row in any checkpoint")
    return 0


def _export(args: argparse.Namespace) -> int:
    from hogwild._saved.export import export

    models = export(args.dir, args.file, args.name, args.checkpoint, args.trained_only)
    print(f"wrote {args.file}: {_versions({model.entry.name: model.version for model in models})}")
    return 0


def _delete(args: argparse.Namespace) -> int:
    from hogwild.protocol.errors import AbsentError
    from hogwild.worker.client.queries import delete, status

    if args.name not in (models := status(args.address, args.timeout)["models"]):
        raise AbsentError(f"{args.address} has no model {args.name!r}; it has {sorted(models) or 'none'}")
    delete(args.address, args.name, args.timeout)
    print(f"deleted {_versions({args.name: models[args.name]['version']})}")
    return 0


def _reshard(args: argparse.Namespace) -> int:
    from hogwild._saved.reshard import reshard

    reshard(args.dir, args.targets, args.checkpoint)
    print("start a server on each new folder, and list their addresses in this order:", *args.targets)
    return 0


def _clean(args: argparse.Namespace) -> int:
    from hogwild.server.clean import clean

    return 0 if clean(print, only_list=args.list) else 1
