"""`hogwild status`."""

import argparse
import json
import time

from hogwild._cli import values
from hogwild.protocol.errors import UnreachableError


def add_commands(commands: argparse._SubParsersAction) -> None:
    status = values.add_command(
        commands, "status", "show a server's models and workers", "hogwild status --watch --address host:5555"
    )
    values.add_address(status)
    status.add_argument("--json", action="store_true", help="print JSON; with --watch, a line a second")
    status.add_argument("--watch", action="store_true", help="keep the view live until Ctrl-C")
    status.set_defaults(run=_status)


def _status(args: argparse.Namespace) -> int:
    from hogwild.worker.client.queries import status

    current = status(args.address, args.timeout)
    if args.json:
        print(json.dumps(current), flush=True)
        while args.watch:
            time.sleep(1)
            print(json.dumps(status(args.address, args.timeout)), flush=True)
        return 0

    from rich.console import Console
    from rich.live import Live

    from hogwild._cli.view import render

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    if not args.watch:
        console.print(render(current))
        return 0
    with Live(console=console, auto_refresh=False) as live:
        heard_at, silence = time.monotonic(), 0.0
        while True:
            if console.is_terminal:
                live.update(render(current, silence), refresh=True)
            else:
                console.print(render(current, silence), "")
            time.sleep(1)
            try:
                current, heard_at, silence = status(args.address, 1), time.monotonic(), 0.0
            except UnreachableError:  # it may be restarting
                silence = time.monotonic() - heard_at
