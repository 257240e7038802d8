"""Runs shards and workers on a Ray cluster. Ray places and restarts them; tensors do not pass through it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hogwild.protocol.errors import HogwildError
from hogwild.worker.a3c import settings as _settings
from hogwild.worker.a3c.progress import Result, Watcher
from hogwild.worker.a3c.references import reference_to

try:
    import ray

    from hogwild._launch import ray_shards
except ImportError as error:
    raise HogwildError('hogwild.ray needs Ray: from the checkout, run pip install ".[ray]"') from error

__all__ = ["a3c", "run"]

_CANCEL_SECONDS = 5


def run(
    function: Callable[..., Any],
    *args: Any,
    workers: int = 2,
    shards: int = 1,
    dir: str | Path | None = None,
    restarts: int = 3,
    options: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Calls `function(*args)` in each of `workers` Ray tasks, and returns their results by rank.

    A hogwild optimizer made there finds the shards by itself. Shard N saves to, and resumes from,
    `dir/shard-N` on its node. `options` are Ray's for each worker, such as `{"num_gpus": 1}`.
    """
    with ray_shards.running(shards, dir, restarts) as servers:
        return _run_workers(function, args, workers, servers, restarts, options, lambda: None)


def a3c(
    env: str | Callable[..., Any],
    *,
    shards: int = 1,
    dir: str | Path | None = None,
    restarts: int = 3,
    options: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """`hogwild.a3c.train` on the cluster. Your own environment or network must be importable on every node."""
    given = settings | {"env": env}
    resolved = _settings.resolve(
        given | {key: reference_to(given[key]) for key in ("env", "network") if given.get(key)}
    )
    with (
        ray_shards.running(shards, dir, restarts) as servers,
        _using(servers.environment),
        Watcher(resolved, None, quiet=quiet) as watcher,
    ):
        address = servers.environment["HOGWILD_ADDRESS"]
        _run_workers(_a3c_worker, (resolved,), resolved.workers, servers, restarts, options, lambda: watcher(address))
    return watcher.result


def _a3c_worker(settings: _settings.Settings) -> None:
    from hogwild.worker.a3c.training import work

    work(settings)


@contextlib.contextmanager
def _using(environment: Mapping[str, str]) -> Iterator[None]:
    """The secret comes as an argument, because a Ray runtime_env would put it in logs and command lines."""
    before = {name: os.environ.pop(name, None) for name in (*environment, "HOGWILD_SECRET_FILE")}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _work(environment: Mapping[str, str], function: Callable[..., Any], *args: Any) -> Any:
    from hogwild.worker.optim import lifetime

    with _using(environment):
        try:
            result = function(*args)
        except BaseException:
            lifetime.close_all(failed=True)
            raise
        lifetime.close_all()
        return result


def _run_workers(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    workers: int,
    servers: ray_shards.Shards,
    restarts: int,
    options: Mapping[str, Any] | None,
    watch: Callable[[], None],
) -> list[Any]:
    if workers < 1:
        raise ValueError(f"workers must be at least 1, got {workers}")
    environment = servers.environment
    chosen = {"name": "hogwild-worker", "max_retries": restarts, "scheduling_strategy": "SPREAD", **(options or {})}
    task = ray.remote(max_calls=1)(_work).options(**chosen)
    tasks = [
        task.remote(environment | {"HOGWILD_RANK": str(rank), "HOGWILD_WORKERS": str(workers)}, function, *args)
        for rank in range(workers)
    ]
    running = tasks
    try:
        while running:
            finished, running = ray.wait(running, timeout=0.25)
            ray.get(finished)  # a failure ends the run now, not once the others are done
            servers.replace_lost()
            watch()
        return list(ray.get(tasks))
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
        ended, _ = ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_SECONDS)
        for each in ended if running else ():  # Ray prints the traceback of each failure that nobody has fetched
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(each)
