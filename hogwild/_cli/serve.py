"""`hogwild serve` and `hogwild keygen`."""

import argparse
import contextlib
import dataclasses
import gc
import io
import logging
import os
import shutil
import stat
import sys
from pathlib import Path

from hogwild._cli import values
from hogwild.protocol import address
from hogwild.protocol.errors import AuthenticationError
from hogwild.server.settings import Settings

log = logging.getLogger("hogwild")


def add_commands(commands: argparse._SubParsersAction) -> None:
    serve = values.add_command(
        commands, "serve", "run a server in the foreground", "hogwild serve --bind 0.0.0.0:5555 --dir run"
    )
    serve.set_defaults(run=_serve, **dataclasses.asdict(Settings(Path())) | {"dir": None})
    add = serve.add_argument
    add("--bind", metavar="ADDRESS", help="tcp://host:port or ipc://path (default: %(default)s)")
    add(
        "--dir",
        type=Path,
        help="the run's folder: checkpoints go there, and the same folder again resumes (default: a new one in runs/)",
    )
    add("--insecure", action="store_true", help="with no secret, let in other users, and allow any bind")
    values.add_checkpoint_flags(serve)
    add("--max-memory", type=values.size, metavar="SIZE", help="the most shared memory to use, such as 8G")
    add("--threads", type=values.whole(1), metavar="N", help="threads for large pushes (default: one a core)")
    add(
        "--lease",
        type=values.seconds,
        metavar="SECONDS",
        help="silence that frees a worker's buffers (default: %(default)g)",
    )
    add(
        "--patience",
        type=values.seconds,
        metavar="SECONDS",
        help="how long to wait for a worker that holds others back and makes no progress (default: %(default)g)",
    )
    add("--metrics", metavar="[HOST:]PORT", help="serve Prometheus /metrics and /health there")
    add("--until-stopped", action="store_true", help="exit once a run has been stopped and its workers have left")
    add("--parent", type=int, help=argparse.SUPPRESS)
    add("--job", help=argparse.SUPPRESS)
    add("--handover", type=float, help=argparse.SUPPRESS)
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    keygen = values.add_command(commands, "keygen", "print a new secret, for HOGWILD_SECRET", "hogwild keygen > secret")
    keygen.set_defaults(run=_keygen)
    keygen.add_argument("--read-only", action="store_true", help="make one from the current secret, that can only read")


def _serve(args: argparse.Namespace) -> int:
    # These shorten start-up, and so recovery from a crash. The server multiplies no matrices, and importing
    # makes no garbage worth collecting.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from hogwild.server.main import serve
    from hogwild.server.storage.arena import arena_of
    from hogwild.worker.client import secret

    os.umask(0o077)
    if args.parent and not args.metrics:  # the process that started it reports to the user
        log.setLevel(logging.WARNING)
    keys = secret.from_environment()
    if keys and not keys.server_secret:
        raise AuthenticationError("a server cannot use a read-only secret. Give it the secret which that was made from")
    if secret.is_exposed():
        log.warning("any user can read the file that HOGWILD_SECRET_FILE names: make a new secret, and `chmod 600` it")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    given["dir"] = folder = args.dir or _own_folder(args.bind, args.typed)
    try:
        serve(Settings(**given), keys)
    finally:
        if not (args.dir or (folder / "checkpoints").exists() or arena_of(folder.resolve())):
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
    return 0


def _own_folder(bind: str, command: list[str]) -> Path:
    """A new one, unless workers of the last server at this address may be waiting for it."""
    from hogwild.server.lifecycle import is_interrupted
    from hogwild.worker.discovery import run_folders

    endpoint = address.parse(bind, binding=True)
    label = f"serve-{endpoint.partition('://')[2]}"
    for folder in () if endpoint.endswith(":0") else run_folders.earlier(label)[-1:]:
        if folder.stat().st_uid == os.geteuid() and is_interrupted(folder):
            return folder
    return run_folders.of_job(label, command)


def _keygen(args: argparse.Namespace) -> int:
    from hogwild.worker.client import secret

    if not args.read_only:
        made = secret.generate()
    elif keys := secret.from_environment():
        made = keys.read_only_secret()
    else:
        raise AuthenticationError("a read-only secret is made from the server's: set HOGWILD_SECRET_FILE to that first")
    with contextlib.suppress(io.UnsupportedOperation):
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)
    print(made)
    return 0
