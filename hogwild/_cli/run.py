"""`hogwild run`."""

import argparse
import contextlib
import functools
import importlib.machinery
import importlib.util
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from hogwild._cli import values
from hogwild.protocol import limits


def add_commands(commands: argparse._SubParsersAction) -> None:
    run = values.add_command(
        commands,
        "run",
        "run a server and N copies of a script, module or command",
        "hogwild run -n 4 --dir run train.py --epochs 3",
        "hogwild run -n 4 -m project.train",
        "hogwild run -n 4 -- uv run train.py",
        allow_abbrev=False,
    )
    add = run.add_argument
    add("-n", "--workers", type=values.whole(1), default=2, metavar="N", help="how many copies (default: 2)")
    add(
        "--dir",
        type=Path,
        help="the run's folder, for checkpoints and logs; the same again resumes (default: a new one in runs/)",
    )
    add("--address", help="join this server instead of starting one; --dir then holds no checkpoints")
    add(
        "--shards",
        type=values.whole(1, limits.SHARDS),
        metavar="N",
        help="how many servers share the model (default: 1)",
    )
    add("--name", help="the name of this job's model, where the script gives none (default: HOGWILD_NAME, or default)")
    add(
        "--restarts",
        type=values.whole(0),
        metavar="N",
        help="how often a worker may be restarted. If given, one that raises is too, and not only one that is killed"
        " (default: 3)",
    )
    add(
        "--threads",
        type=values.whole(1),
        metavar="N",
        help="compute threads a worker (default: its share of the cores)",
    )
    add("--metrics", metavar="[HOST:]PORT", help="serve Prometheus /metrics and /health there")
    add(
        "--bind",
        metavar="ADDRESS",
        help="where the server listens, so that others can join or read (default: privately)",
    )
    add("--insecure", action="store_true", help="with no secret, let in other users, and allow any bind")
    values.add_checkpoint_flags(run)
    add("-m", "--module", action="store_true", help="SCRIPT is a module, to run as `python -m` does")
    add("script", metavar="SCRIPT", help="a Python file; or after --, any command")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARG", help="passed on, even those that look like our flags")
    run.set_defaults(run=_run)


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        package = args.script.partition(".")[0]
        if not package or not (
            importlib.machinery.PathFinder.find_spec(package, ["."]) or importlib.util.find_spec(package)
        ):
            raise ValueError(f"there is no module {args.script!r}, here or installed")
        return [sys.executable, "-m", args.script, *args.arguments]
    after_dashes = "--" in args.typed[: -len(args.arguments) - 1]
    script, program = Path(args.script), shutil.which(args.script)
    if after_dashes and program and script.suffix != ".py":
        return [args.script, *args.arguments]
    if not script.exists():
        hint = "; to run a command, put -- before it" if program else ""
        raise ValueError(f"there is no {'command or script' if after_dashes else 'script'} {script}{hint}")
    if script.suffix == ".sh":
        raise ValueError(f"{script} is not Python; run it as: hogwild run -- sh {shlex.quote(str(script))}")
    return [sys.executable, str(script.absolute()), *args.arguments]


def _run(args: argparse.Namespace) -> int:
    from hogwild._launch.failures import RESTARTS, USAGE_ERROR
    from hogwild._launch.processes import launch, part_of_job
    from hogwild._launch.terminal import say
    from hogwild.protocol.address import parse_list
    from hogwild.protocol.folders import saved_shards
    from hogwild.worker import job
    from hogwild.worker.discovery import run_folders

    command, outer = _command(args), job.current()
    name = job.default_name() if args.name is None else job.checked_name(args.name, "--name")
    given = {
        "--metrics": args.metrics,
        "--bind": args.bind,
        "--shards": args.shards,
        "--keep": args.keep,
        "--checkpoint-every": args.checkpoint_every,
    }
    flags = {flag: value for flag, value in given.items() if value is not None}
    if args.address:
        parse_list(args.address)
        for flag in flags:
            remedy = "list the shards there" if flag == "--shards" else "give it to `hogwild serve`"
            say(f"{flag} has no effect with --address; {remedy}")
    elif outer.workers > 1 and not args.dir:
        raise ValueError(
            f"{outer.launcher} has started {outer.workers} copies of `hogwild run`, and each would train alone. Have it"
            " start the script itself, or give every copy the --address of one server. For separate runs, give"
            " each a --dir"
        )
    label = args.script if args.module else Path(args.script).stem
    directory = args.dir or (None if args.address else run_folders.of_job(label, args.typed))
    part, announced = part_of_job(args.address), list[str]()

    def watch(address: str, is_sharing: bool) -> None:
        if not announced:
            announced.append(address)
            say(f"to watch, run: hogwild status --watch --address {shlex.quote(address)}")
        if is_sharing and not part.rank:  # the other launchers' would be the same
            progress()(address)

    @functools.cache
    def progress() -> Callable[[str], None]:
        from hogwild._cli.progress import JobProgress  # only now, since it is slow to load

        return cleanup.enter_context(contextlib.closing(JobProgress(part.id)))

    with contextlib.ExitStack() as cleanup:
        code = launch(
            command,
            args.workers,
            address=args.address,
            directory=directory,
            name=name,
            part=part,
            restarts=RESTARTS if args.restarts is None else args.restarts,
            retries_errors=args.restarts is not None,
            threads=args.threads,
            watch=watch,
            bind=args.bind,
            shards=args.shards or 1,
            server_flags=[f"{flag}={value}" for flag, value in flags.items() if flag not in ("--bind", "--shards")]
            + ["--insecure"] * args.insecure,
        )
    if code == USAGE_ERROR:
        say("a worker exited with code 2, for bad usage, so it was not restarted")
    if not directory or args.address or not ((directory / "checkpoints").exists() or saved_shards(directory)):
        return code
    if code:
        say(f"the run did not finish; its last state is saved in {shlex.quote(str(directory))}")
    else:
        which = "" if args.name is None else f" {shlex.quote(f'--name={name}')}"
        say(f"saved; to get the weights, run: hogwild export {shlex.quote(str(directory))} model.pt{which}")
    return code
