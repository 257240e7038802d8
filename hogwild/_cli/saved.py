"""The commands for saved state: `checkpoint`, `export`, `reshard` and `clean`."""

import argparse
from pathlib import Path

from hogwild._cli import values

_FOLDERS = "the run's folder, or its shards' folders with commas between"


def add_commands(commands: argparse._SubParsersAction) -> None:
    checkpoint = commands.add_parser("checkpoint", help="have a running server save now")
    values.add_address(checkpoint)
    checkpoint.set_defaults(run=_checkpoint)

    export = commands.add_parser("export", help="write a run's weights as a file that plain PyTorch loads")
    export.add_argument("dir", metavar="DIR", help=_FOLDERS)
    export.add_argument("file", metavar="FILE", type=Path, help="a .pt or .safetensors file")
    export.add_argument("--name", action="append", default=[], help="which model; several are merged")
    export.set_defaults(run=_export)

    reshard = commands.add_parser("reshard", help="copy a checkpoint onto another number of shards")
    reshard.add_argument("dir", metavar="DIR", help=_FOLDERS)
    reshard.add_argument("targets", metavar="NEW_DIR", nargs="+", type=Path, help="an empty folder for each new shard")
    reshard.set_defaults(run=_reshard)

    clean = commands.add_parser("clean", help="checkpoint, then free, the shared memory that dead servers left")
    clean.add_argument("--list", action="store_true", help="only list it")
    clean.set_defaults(run=_clean)


def _checkpoint(args: argparse.Namespace) -> int:
    from hogwild.worker.client.queries import checkpoint

    for path in checkpoint(args.address, args.timeout):
        print(f"saved {path}")
    return 0


def _export(args: argparse.Namespace) -> int:
    from hogwild._export import export

    models = export(args.dir, args.file, args.name)
    print(f"wrote {args.file}: " + ", ".join(f"{model.entry.name!r} at version {model.version}" for model in models))
    return 0


def _reshard(args: argparse.Namespace) -> int:
    from hogwild._export import reshard

    reshard(args.dir, args.targets)
    print("start a server on each new folder, and list their addresses in this order:", *args.targets)
    return 0


def _clean(args: argparse.Namespace) -> int:
    from hogwild.server.clean import clean

    return 0 if clean(print, only_list=args.list) else 1
