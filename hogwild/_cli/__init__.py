"""The `hogwild` command. Each part imports what it needs only when it runs, so that a server starts quickly."""

import argparse
import logging
import os
import sys

from hogwild import __version__
from hogwild._cli import a3c, run, saved, serve, status
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.shortage import memory_limit, shortage


def _explained(error: Exception) -> object:
    """Raises one that nothing explains, so that its traceback is shown."""
    if lack := shortage(error, "this command"):
        return lack
    # A library that cannot be mapped, or a thread that cannot be started, does not say why.
    is_vague = isinstance(error, ImportError | RuntimeError) or (type(error) is OSError and not error.errno)
    if is_vague and (limit := memory_limit()):
        return f"{' '.join(str(error).split())[-300:]}. The likely cause is the {limit}: raise it"
    if isinstance(error, HogwildError | ValueError | OSError):
        return error
    raise error


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hogwild",
        description="An asynchronous parameter server for PyTorch.",
        epilog="Each command has its own --help. For example: hogwild run -n 2 train.py",
    )
    parser.add_argument("--version", action="version", version=f"hogwild {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for part in (serve, run, a3c, status, saved):
        part.add_commands(commands)
    typed = sys.argv[1:] if arguments is None else arguments
    args = parser.parse_args(typed)
    args.typed = typed  # argparse does not say where a -- stood
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("hogwild: %(message)s"))
    log = logging.getLogger("hogwild")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        return int(args.run(args))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"hogwild: error: {_explained(error)}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
