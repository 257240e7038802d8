"""Runs shards and workers on a Ray cluster. Ray places and restarts them; tensors do not pass through it."""

import contextlib
import os
import secrets
import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hogwild.protocol.errors import HogwildError
from hogwild.worker.a3c import settings as _settings
from hogwild.worker.a3c.progress import Result, Watcher
from hogwild.worker.a3c.references import reference_to
from hogwild.worker.client import moves, secret
from hogwild.worker.discovery.server_process import HANDOVER_SECONDS, Server

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise HogwildError('hogwild.ray needs Ray: from the checkout, run pip install ".[ray]"') from error

__all__ = ["a3c", "run"]

_ADDRESS_FILE = "address"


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
    with _cluster(shards, dir, restarts) as environment:
        return _run_workers(function, args, workers, environment, restarts, options, lambda: None)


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
        _cluster(shards, dir, restarts) as environment,
        _using(environment),
        Watcher(resolved, None, quiet=quiet) as watcher,
    ):
        address = environment["HOGWILD_ADDRESS"]
        _run_workers(
            _a3c_worker, (resolved,), resolved.workers, environment, restarts, options, lambda: watcher(address)
        )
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
            return function(*args)
        finally:
            lifetime.close_all()


def _run_workers(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    workers: int,
    environment: dict[str, str],
    restarts: int,
    options: Mapping[str, Any] | None,
    watch: Callable[[], None],
) -> list[Any]:
    if workers < 1:
        raise ValueError(f"workers must be at least 1, got {workers}")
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
            watch()
        return list(ray.get(tasks))
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


class _Shard:
    def __init__(self, environment: Mapping[str, str], folder: str, address: str, home: str, may_move: bool) -> None:
        os.environ.pop("HOGWILD_SECRET_FILE", None)
        os.environ.update(environment)
        with warnings.catch_warnings(action="ignore"):  # it calls a deprecated part of Ray itself
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        if ray.get_runtime_context().get_node_id() != home:
            if not Path(folder, _ADDRESS_FILE).exists():
                raise HogwildError(f"a shard's node was lost, and the one that Ray chose instead cannot see {folder}")
            _, address = _reserve(folder)
        self._server = Server(folder, bind=address, _flags=[f"--handover={HANDOVER_SECONDS if restarted else 0}"])
        if may_move:
            Path(draft := f"{folder}/{_ADDRESS_FILE}.new").write_text(self._server.address)
            os.replace(draft, Path(folder, _ADDRESS_FILE))

    def ready(self) -> None:
        pass

    def close(self, discard: str | None) -> None:
        self._server.close()
        if discard:
            shutil.rmtree(discard, ignore_errors=True)


def _survey(directory: str | None) -> list[str]:
    """The shards whose folders are on this node."""
    return [path.name for path in Path(directory).glob("shard-*")] if directory else []


def _leave_mark(directory: str) -> str:
    Path(directory).mkdir(parents=True, exist_ok=True)
    (mark := Path(directory, f".hogwild-{secrets.token_hex(8)}")).touch()
    return str(mark)


def _exists(path: str) -> bool:
    return os.path.exists(path)


def _remove(path: str) -> None:
    os.unlink(path)


def _is_shared(directory: str, nodes: list[str]) -> bool:
    mark = ray.get(_on(nodes[0], _leave_mark).remote(directory))
    try:
        return all(ray.get([_on(node, _exists).remote(mark) for node in nodes]))
    finally:
        ray.get(_on(nodes[0], _remove).remote(mark))


def _reserve(folder: str | None) -> tuple[str, str]:
    """A folder and an address on this node, which a shard keeps through its restarts there."""
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    return folder or tempfile.mkdtemp(prefix="hogwild-"), f"tcp://{f'[{host}]' if ':' in host else host}:{port}"


def _on(node: str, target: Any, may_move: bool = False, **options: Any) -> Any:
    """With `may_move`, it goes elsewhere if that node is dead, and only then."""
    pinned = NodeAffinitySchedulingStrategy(node, soft=may_move)
    return ray.remote(target).options(num_cpus=0, scheduling_strategy=pinned, **options)


@contextlib.contextmanager
def _cluster(shards: int, directory: str | Path | None, restarts: int) -> Iterator[dict[str, str]]:
    """Yields the environment in which a worker finds the shards."""
    if shards < 1:
        raise ValueError(f"shards must be at least 1, got {shards}")
    if not ray.is_initialized():
        ray.init()
    root = None if directory is None else os.path.abspath(directory)
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    holds = dict(zip(nodes, ray.get([_on(node, _survey).remote(root) for node in nodes]), strict=True))
    names = [f"shard-{number}" for number in range(shards)]
    if (found := {name for held in holds.values() for name in held}) and found != set(names):
        raise HogwildError(f"{root} holds {len(found)} shard(s) on this cluster, not {shards}; see `hogwild reshard`")
    environment = {"HOGWILD_SECRET": secret.read() or secret.generate(), "HOGWILD_JOB": secrets.token_hex(8)}
    actors, addresses, address_files = [], [], dict[str, str]()
    shared = root is not None and _is_shared(root, nodes)
    try:
        for number, name in enumerate(names):
            candidates = [node for node in nodes if name in holds[node]] or nodes
            node = candidates[number % len(candidates)]
            folder, address = ray.get(_on(node, _reserve).remote(root and os.path.join(root, name)))
            # Pinned, since its shared memory is on that node.
            actor = _on(node, _Shard, shared, max_restarts=restarts, max_task_retries=restarts).remote(
                environment, folder, address, node, shared
            )
            address_files |= {address: os.path.join(folder, _ADDRESS_FILE)} if shared else {}
            actors.append((actor, None if root else folder))
            addresses.append(address)
        ray.get([actor.ready.remote() for actor, _ in actors])
        yield environment | {"HOGWILD_ADDRESS": ",".join(addresses)} | moves.environment(address_files)
    finally:
        closing = [actor.close.remote(discard) for actor, discard in actors]
        ray.wait(closing, num_returns=len(closing))
        for actor, _ in actors:
            ray.kill(actor)
    ray.get(closing)  # raises if a shard could not save
