"""Train an A3C agent on a Gymnasium environment, and play it. See docs/a3c.md."""

import contextlib
import math
import os
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hogwild._launch.processes import launch
from hogwild.protocol.errors import AbsentError, HogwildError
from hogwild.protocol.folders import make_folder
from hogwild.worker import job
from hogwild.worker.a3c import settings as _settings
from hogwild.worker.a3c.environments import make_envs
from hogwild.worker.a3c.progress import Result, Watcher
from hogwild.worker.a3c.references import check_trusted, named_here, reference_to, refuse_while_importing
from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.a3c.spaces import check_action_space, observation_parts
from hogwild.worker.a3c.tally import SETTINGS_NOTE
from hogwild.worker.client.queries import status
from hogwild.worker.discovery import run_folders

__all__ = ["Evaluation", "Result", "evaluate", "train"]

_SETTINGS_FILE = "settings.toml"
_INTERRUPTED, _TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


class RunFailedError(HogwildError):
    """The workers or the server ended with an error, which they have printed."""


@dataclass
class Evaluation:
    mean_return: float
    std_return: float
    returns: list[float]
    cut_short: int = 0  # episodes that were stopped at the step limit


def train(
    env: str | Callable[..., Any] | None = None,
    *,
    network: str | Callable[..., Any] | None = None,
    config: str | Path | None = None,
    dir: str | Path | None = None,
    address: str | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Result:
    """Train until the step budget or the target return is reached.

    `env` is a Gymnasium id, or a class or function that makes an environment. `network` is a class or
    function that takes the observations' shape and gives a module. `settings` override those in the
    TOML file `config`. The run has its own server, which saves to `dir` and resumes from it, unless
    `address` or HOGWILD_ADDRESS names one. Code that only `dir` names is imported only with `trust`.
    """
    refuse_while_importing()
    address = address or os.environ.get("HOGWILD_ADDRESS") or None
    directory = None if dir is None else Path(dir)
    resolved = _resolve(settings | {"env": env, "network": network}, config, directory, trust)
    _check_environment(resolved)
    if directory is None and address is None:
        directory = run_folders.of_job(resolved.env.rpartition(":")[2], [_settings.to_json(resolved)])
    say: Callable[..., None] = (lambda *_, **__: None) if quiet else print
    say(_announcement(resolved, directory, address), flush=True)

    command = [sys.executable, "-m", "hogwild.worker.a3c", _settings.to_json(resolved), *filter(None, sys.path)]
    with _settings_saved(resolved, directory) as keep_settings, Watcher(resolved, directory, quiet=quiet) as watcher:
        code = launch(
            command, resolved.workers, address=address, directory=directory, threads=1, watch=lambda at, _: watcher(at)
        )
        if watcher.saw_training:
            keep_settings()
    result = watcher.result
    if code not in (0, _INTERRUPTED, _TERMINATED):
        raise RunFailedError(f"training failed with exit code {code}; the cause is above")
    outcome = "Interrupted" if code else "Solved" if result.solved else "Finished"
    say(f"{outcome} after {result.seconds:.1f} s: {result.describe()}", flush=True)
    if not code and not watcher.saw_training:
        remedy = "use another --name or restart the server" if address else "raise --steps or --target-return"
        say(f"That run had already ended. To train further, {remedy}.", flush=True)
    elif not code and not result.episodes:
        say(
            "No episode ended, so there is no mean return to report or to reach a target with. Raise --steps, or "
            "wrap an environment that never ends in gymnasium.wrappers.TimeLimit.",
            flush=True,
        )
    if code:
        raise KeyboardInterrupt if code == _INTERRUPTED else SystemExit(code)
    return result


def evaluate(
    dir: str | Path | None = None,
    *,
    address: str | None = None,
    name: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    greedy: bool = False,
    video: str | Path | None = None,
    max_steps: int | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play the agent saved in `dir`, or the one now on the server at `address`.

    Actions are sampled, as in training, unless `greedy`. `video` records the first episode. An episode is cut
    short after `max_steps`: by default 30,000, or the environment's own time limit if that is longer.
    An environment or a network that is not Gymnasium's or hogwild's own is imported only with `trust`.
    """
    if episodes < 1 or seed < 0:
        raise UsageError("episodes must be at least 1, and the seed at least 0")
    if max_steps is not None and not 1 <= max_steps < math.inf:
        raise UsageError(f"max_steps must be a number of at least 1, not {max_steps}")
    if dir is not None and address is not None:
        raise UsageError("name a run's folder or a server's address, not both")
    if dir is not None:
        notes, load = _saved_agent(Path(dir), name)
    elif address := address or os.environ.get("HOGWILD_ADDRESS"):
        notes, load = _live_agent(address, name or job.default_name())
    else:
        raise UsageError("name a run's folder, or a server with --address")
    if SETTINGS_NOTE not in notes:
        raise UsageError("that model was not trained by hogwild a3c, so there is no environment to play it in")

    from hogwild.worker.a3c.evaluation import play_episodes  # the first that needs torch

    settings = _settings.from_json(notes[SETTINGS_NOTE])
    if not trust:
        check_trusted([settings.env, settings.network])
    film, limit = Path(video) if video else None, int(max_steps) if max_steps else None
    returns, cut_short = play_episodes(settings, load, episodes, seed=seed, greedy=greedy, video=film, max_steps=limit)
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns, cut_short)


def _resolve(keywords: dict[str, Any], config: str | Path | None, directory: Path | None, trust: bool) -> Settings:
    given = _settings.overlay(
        _settings.read_file(Path(config)) if config else {},
        {key: value for key, value in keywords.items() if value is not None or key not in ("env", "network")},
    )
    given |= {key: reference_to(given[key]) for key in ("env", "network") if key in given}
    resolved = _settings.resolve(given, _saved_settings(directory))
    named_here.update(given[key] for key in ("env", "network") if key in given)
    if not trust:
        check_trusted([resolved.env, resolved.network])
    return resolved


def _saved_settings(directory: Path | None) -> dict[str, Any]:
    if directory is None or not (directory / _SETTINGS_FILE).is_file():
        return {}
    return _settings.read_file(directory / _SETTINGS_FILE)


def _check_environment(settings: Settings) -> None:
    """Fail here, once and at once, rather than in every worker."""
    with contextlib.closing(make_envs(settings, 1)) as envs:
        check_action_space(envs.single_action_space)
        list(observation_parts(envs.single_observation_space))


@contextlib.contextmanager
def _settings_saved(settings: Settings, directory: Path | None) -> Iterator[Callable[[], object]]:
    """Save the settings. Unless told to keep them, put back the old ones: refused ones must not stick."""
    if directory is None:
        yield lambda: None
        return
    path = directory / _SETTINGS_FILE
    with contextlib.ExitStack() as undo:
        try:
            make_folder(directory)
            if path.exists():
                undo.callback(path.write_bytes, path.read_bytes())
            else:
                undo.callback(path.unlink, missing_ok=True)
            path.touch(mode=0o600)
            path.write_text(_settings.to_toml(settings), "utf-8")
        except OSError as error:
            undo.pop_all()
            raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
        yield undo.pop_all


def _announcement(settings: Settings, directory: Path | None, address: str | None) -> str:
    target = "" if settings.target_return is None else f" or a mean return of {settings.target_return:g}"
    return (
        f"Training on {settings.env} with {settings.workers} × {settings.envs} environments, "
        f"until {settings.steps:,} steps{target}, " + (f"at {address}" if address else f"in {directory}")
    )


def _saved_agent(directory: Path, name: str | None) -> tuple[dict[str, str], Callable[[Any], Any]]:
    from hogwild._saved.export import state_dict
    from hogwild._saved.reading import read_model

    saved = read_model(directory, name or _saved_settings(directory).get("name"))

    def load(agent: Any) -> None:
        try:
            agent.load_state_dict(state_dict(saved))
        except RuntimeError as error:
            difference = " ".join(str(error).split())
            raise UsageError(f"the network or environment has changed since training: {difference}") from None

    return saved.notes, load


def _live_agent(address: str, name: str) -> tuple[dict[str, str], Callable[[Any], Any]]:
    models = status(address)["models"]
    if name not in models:
        raise AbsentError(f"{address} has no model named {name!r}; it has {', '.join(models) or 'none'}")
    from hogwild.worker.serving.pull import pull  # loads torch

    return models[name]["notes"], lambda agent: pull(agent, address=address, name=name)
