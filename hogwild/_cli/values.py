"""What the commands share: the form of their help, and the types of their values."""

import argparse
import math
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any

from hogwild.server.settings import Settings


def add_command(
    commands: argparse._SubParsersAction, name: str, summary: str, *examples: str, more: str = "", **options: Any
) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {more}", 78),
        epilog="\n  ".join(["examples:" if len(examples) > 1 else "example:", *examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )
    return command


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text!r}")
    return value


def size(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 8G, got {text!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    text = "how often to save; 0 for never (default: as often as takes 5%% of the time, from 2 to 60 s)"
    parser.add_argument("--checkpoint-every", type=seconds, metavar="SECONDS", help=text)
    text = f"checkpoints to keep, beside tagged and hourly ones (default: {Settings.keep})"
    parser.add_argument("--keep", type=whole(1), metavar="N", help=text)


def add_address(parser: argparse.ArgumentParser) -> None:
    from hogwild.protocol.address import DEFAULT_BIND

    default = os.environ.get("HOGWILD_ADDRESS") or DEFAULT_BIND
    text = f"the server, or its shards with commas between (default: HOGWILD_ADDRESS, else {DEFAULT_BIND})"
    parser.add_argument("--address", default=default, help=text)
    parser.add_argument("--timeout", type=seconds, default=5.0, help="seconds to wait for it (default: 5)")
