"""A run's shards as Ray actors. Each is pinned to the node that has its shared memory, for as long as that lives."""

import contextlib
import logging
import os
import secrets
import shutil
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hogwild.engine.memory import replace_file
from hogwild.protocol import run_record
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.client import moves, secret
from hogwild.worker.discovery.server_process import HANDOVER_SECONDS, Server

log = logging.getLogger("hogwild")

_CHECK_SECONDS = 1.0


def _address_file(folder: str, environment: Mapping[str, str]) -> Path:
    """Named after the job, so that a node that sees it shares that very folder."""
    return Path(folder, f"address-{environment['HOGWILD_JOB']}")


class _Actor:
    def __init__(
        self, environment: Mapping[str, str], folder: str, address: str, moved: bool, start: dict[str, Any]
    ) -> None:
        os.environ.pop("HOGWILD_SECRET_FILE", None)
        os.environ.update(environment)
        with warnings.catch_warnings(action="ignore"):  # it calls a deprecated part of Ray itself
            restarted = moved or ray.get_runtime_context().was_current_actor_reconstructed
        flags = [f"--handover={HANDOVER_SECONDS if restarted else 0}"]
        self._server = Server(folder, bind=address, _flags=flags, _start=start)
        self._address_file = _address_file(folder, environment)
        replace_file(self._address_file, address.encode())

    def ready(self) -> None:
        pass

    def close(self, discard: str | None) -> None:
        self._address_file.unlink(missing_ok=True)
        self._server.close()
        if discard:
            shutil.rmtree(discard, ignore_errors=True)


def _survey(directory: str | None) -> list[str]:
    """The shards whose folders are on this node."""
    return [path.name for path in Path(directory).glob("shard-*")] if directory else []


def _exists(path: Path) -> bool:
    return path.exists()


def _reserve(folder: str | None) -> tuple[str, str]:
    """A folder and an address on this node, which a shard keeps through its restarts there."""
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    return folder or tempfile.mkdtemp(prefix="hogwild-"), f"tcp://{f'[{host}]' if ':' in host else host}:{port}"


def _on(node: str, target: Any, **options: Any) -> Any:
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)  # a soft one leaves a living node too
    return ray.remote(target).options(num_cpus=0, scheduling_strategy=pinned, **options)


def _living_nodes() -> list[str]:
    return sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])


class _Shard(NamedTuple):
    actor: Any
    node: str
    folder: str
    address: str


class Shards:
    def __init__(self, root: str | None, restarts: int) -> None:
        self._root, self._restarts, self._check_at = root, restarts, 0.0
        self._shards: list[_Shard] = []
        # In which a worker finds them.
        self.environment = {"HOGWILD_SECRET": secret.read() or secret.generate(), "HOGWILD_JOB": secrets.token_hex(8)}
        self.environment[job.NAME_VARIABLE] = job.default_name()
        self._record = run_record.start_of_this_process(launcher="ray", job=self.environment["HOGWILD_JOB"])

    def _start(self, node: str, folder: str | None, moved: bool) -> _Shard:
        folder, address = ray.get(_on(node, _reserve).remote(folder))
        kind = _on(node, _Actor, max_restarts=self._restarts, max_task_retries=self._restarts)
        return _Shard(kind.remote(self.environment, folder, address, moved, self._record), node, str(folder), address)

    def start(self, count: int) -> None:
        root, nodes = self._root, _living_nodes()
        holds = dict(zip(nodes, ray.get([_on(node, _survey).remote(root) for node in nodes]), strict=True))
        names = [f"shard-{number}" for number in range(count)]
        if (found := {name for held in holds.values() for name in held}) and found != set(names):
            raise HogwildError(
                f"{root} holds {len(found)} shard(s) on this cluster, not {count}; see `hogwild reshard`"
            )
        for number, name in enumerate(names):
            candidates = [node for node in nodes if name in holds[node]] or nodes
            node = candidates[number % len(candidates)]
            self._shards.append(self._start(node, root and os.path.join(root, name), moved=False))
        ray.get([shard.actor.ready.remote() for shard in self._shards])
        files = {shard.address: str(_address_file(shard.folder, self.environment)) for shard in self._shards}
        self.environment |= {"HOGWILD_ADDRESS": ",".join(files)} | moves.environment(files)

    def replace_lost(self) -> None:
        if time.monotonic() < self._check_at:
            return
        nodes, self._check_at = _living_nodes(), time.monotonic() + _CHECK_SECONDS
        for number, lost in enumerate(self._shards):
            if lost.node in nodes:
                continue
            file = _address_file(lost.folder, self.environment)
            if not (self._root and all(ray.get([_on(node, _exists).remote(file) for node in nodes]))):
                raise HogwildError(f"shard {number}'s node was lost. To outlive that, give a dir= that all nodes share")
            log.warning("hogwild: shard %d's node was lost; starting it on another", number)
            emptiest = min(nodes, key=[shard.node for shard in self._shards].count)
            self._shards[number] = self._start(emptiest, lost.folder, moved=True)
            ray.get(self._shards[number].actor.ready.remote())

    def close(self) -> list[Any]:
        """Returns the outcomes, for `ray.get`."""
        closing = [shard.actor.close.remote(None if self._root else shard.folder) for shard in self._shards]
        ray.wait(closing, num_returns=len(closing))
        for shard in self._shards:
            ray.kill(shard.actor)
        return closing


@contextlib.contextmanager
def running(count: int, directory: str | Path | None, restarts: int) -> Iterator[Shards]:
    if count < 1:
        raise ValueError(f"shards must be at least 1, got {count}")
    if not ray.is_initialized():
        ray.init()
    shards = Shards(None if directory is None else os.path.abspath(directory), restarts)
    try:
        shards.start(count)
        yield shards
    finally:
        outcomes = shards.close()
    ray.get(outcomes)  # raises if a shard could not save
