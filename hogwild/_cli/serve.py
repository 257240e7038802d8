"""`hogwild serve` and `hogwild keygen`."""

import argparse
import dataclasses
import gc
import logging
import os
from pathlib import Path

from hogwild._cli import values
from hogwild.server.settings import Settings


def add_commands(commands: argparse._SubParsersAction) -> None:
    serve = values.add_command(
        commands, "serve", "run a server in the foreground", "hogwild serve --bind 0.0.0.0:5555 --dir run"
    )
    serve.set_defaults(run=_serve, **dataclasses.asdict(Settings()))
    add = serve.add_argument
    add("--bind", metavar="ADDRESS", help="tcp://host:port or ipc://path (default: %(default)s)")
    add("--dir", type=Path, help="the run's folder: checkpoints go there, and the same folder again resumes")
    add("--insecure", action="store_true", help="allow a bind beyond loopback with no secret")
    add(
        "--checkpoint-every",
        type=values.seconds,
        metavar="SECONDS",
        help="how often to save; 0 for never (default: %(default)g)",
    )
    add(
        "--keep",
        type=values.whole(1),
        metavar="N",
        help="checkpoints to keep, beside the tagged ones (default: %(default)s)",
    )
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
        help="the longest that 'bound:N' waits for a worker (default: %(default)g)",
    )
    add("--metrics", metavar="[HOST:]PORT", help="serve Prometheus /metrics and /health there")
    add("--until-stopped", action="store_true", help="exit once a run has been stopped and its workers have left")
    add("--parent", type=int, help=argparse.SUPPRESS)
    add("--job", help=argparse.SUPPRESS)
    add("--handover", type=float, help=argparse.SUPPRESS)
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    keygen = values.add_command(commands, "keygen", "print a new secret, for HOGWILD_SECRET", "hogwild keygen > secret")
    keygen.set_defaults(run=_keygen)


def _serve(args: argparse.Namespace) -> int:
    # These shorten start-up, and so recovery from a crash. The server multiplies no matrices, and importing
    # makes no garbage worth collecting.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from hogwild.server.main import serve
    from hogwild.worker.client import secret

    if args.parent and not args.metrics:  # the process that started it reports to the user
        logging.getLogger("hogwild").setLevel(logging.WARNING)
    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
    serve(settings, secret.from_environment())
    return 0


def _keygen(args: argparse.Namespace) -> int:
    from hogwild.worker.client import secret

    print(secret.generate())
    return 0
