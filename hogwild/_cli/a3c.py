"""`hogwild a3c` and `hogwild eval`."""

import argparse
import dataclasses
import json
import tomllib
from typing import Any

import msgspec

from hogwild._cli import values
from hogwild.worker.a3c.notices import one_line_warnings
from hogwild.worker.a3c.settings import Settings

_FIELDS = msgspec.structs.fields(Settings)
_TRUST = "import the environment and the network that the stored run names, which runs their code"


def add_commands(commands: argparse._SubParsersAction) -> None:
    train = values.add_command(
        commands,
        "a3c",
        "train an A3C agent on a Gymnasium environment",
        "hogwild a3c --env CartPole-v1 --workers 2 --dir run",
        more="Flags override --config, which overrides the environment's preset "
        "or the settings of the run being resumed, which override the defaults shown here.",
    )
    train.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    train.add_argument("--dir", help="the run's folder; the same one again resumes (default: new, under runs/)")
    train.add_argument("--address", help="join this server and start none (default: HOGWILD_ADDRESS)")
    train.add_argument("--json", action="store_true", help="end with the result as one line of JSON")
    train.add_argument("--trust", action="store_true", help=_TRUST)
    settings = train.add_argument_group("settings")
    for field in _FIELDS:
        _add_setting(settings, field)
    train.set_defaults(run=_train)

    play = values.add_command(commands, "eval", "play a trained A3C agent", "hogwild eval run --episodes 20")
    play.add_argument("dir", nargs="?", metavar="DIR", help="a run's or a server's folder")
    play.add_argument("--address", help="play the agent now on this server (default: HOGWILD_ADDRESS)")
    play.add_argument("--name", help="the model's name")
    play.add_argument("--episodes", type=int, default=10, metavar="N", help="how many (default: 10)")
    play.add_argument("--seed", type=int, default=0, metavar="N", help="for environment and actions (default: 0)")
    play.add_argument(
        "--max-steps",
        type=int,
        metavar="N",
        help="cut an episode short after this many (default: 30000, or the environment's time limit if longer)",
    )
    play.add_argument("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    play.add_argument("--video", metavar="FILE", help="record the first episode to an .mp4 or .gif file")
    play.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    play.add_argument("--trust", action="store_true", help=_TRUST)
    play.set_defaults(run=_evaluate)


def _add_setting(group: Any, field: msgspec.structs.FieldInfo) -> None:
    """Values stay text here, so that flags and files are checked by the same code."""
    annotated = field.type if field.default is not None else field.type.__args__[0]
    kind, text = annotated.__origin__, annotated.__metadata__[0].description
    flag = "--" + field.name.replace("_", "-")
    if field.default not in (None, msgspec.NODEFAULT):
        text += f" (default: {field.default})"
    if kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    elif field.name.endswith("_args"):
        each = {"action": "append", "type": _key_and_value, "metavar": "KEY=VALUE"}
        group.add_argument(flag.removesuffix("s"), dest=field.name, help=f"{text}; may be repeated", **each)
    else:
        group.add_argument(flag, metavar={int: "N", float: "X"}.get(kind), help=text)


def _key_and_value(text: str) -> tuple[str, Any]:
    """The value is read as TOML, and is text if it is not that."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    if value in ("True", "False"):  # as text, "False" would count as true
        value = value.lower()
    if value.startswith("(") and value.endswith(")"):
        value = f"[{value[1:-1]}]"
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _train(args: argparse.Namespace) -> int:
    from hogwild import a3c

    given = {field.name: value for field in _FIELDS if (value := getattr(args, field.name)) is not None}
    given |= {key: dict(value) for key, value in given.items() if key.endswith("_args")}
    try:
        with one_line_warnings("hogwild: "):
            result = a3c.train(config=args.config, dir=args.dir, address=args.address, trust=args.trust, **given)
    except KeyboardInterrupt:
        return 130
    if args.json:
        print(json.dumps(dataclasses.asdict(result), default=str))
    return 0


def _evaluate(args: argparse.Namespace) -> int:
    from hogwild import a3c

    keys = ("address", "name", "episodes", "seed", "greedy", "video", "max_steps", "trust")
    with one_line_warnings("hogwild: "):
        result = a3c.evaluate(args.dir, **{key: getattr(args, key) for key in keys})
    if args.json:
        print(json.dumps({"episodes": args.episodes} | dataclasses.asdict(result)))
    else:
        print(
            f"Mean return {result.mean_return:,.1f} ± {result.std_return:,.1f} over {args.episodes} episodes "
            f"(from {min(result.returns):,.1f} to {max(result.returns):,.1f})"
        )
    return 0
