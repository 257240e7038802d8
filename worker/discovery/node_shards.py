"""With `HOGWILD_SHARDS=nodes`, each node's first worker starts a shard. They meet at the first shard, rank 0's."""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Callable

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import HogwildError, UnreachableError
from hogwild.protocol.messages import Arrive
from hogwild.worker.client.connection import Connection
from hogwild.worker.job import Job

VARIABLE = "HOGWILD_SHARDS"

Places = dict[int, tuple[int, ...]]  # by the rank of a node's first worker: the node's workers, and then its address


def are_wanted(here: Job) -> bool:
    if (text := os.environ.get(VARIABLE, "").strip()) not in ("", "nodes"):
        raise HogwildError(f"{VARIABLE} can only be `nodes`, but is {text!r}. For a number, use `hogwild run --shards`")
    if text and not (here.on_one_machine or here.local_workers):
        raise HogwildError(f"{VARIABLE}=nodes needs each node's number of workers: set LOCAL_WORLD_SIZE")
    return bool(text) and not here.on_one_machine and here.local_workers < here.workers


def find(
    here: Job, first: str, job: str, patience: float, start: Callable[[int, int, str | None], int] | None
) -> list[str]:
    """The address of every shard. A node's first worker gives `start`, which returns the port of its shard.

    That is given the shard's number, the number of shards, and this node's IP address unless it is rank 0's machine.
    """
    deadline, (first_host, _) = time.monotonic() + patience, addresses.host_and_port(first)

    def wait(place: tuple[int, ...], length: int) -> Places:
        while True:
            places: Places = connection.call(Arrive(job=job, barrier="shards", rank=here.rank, place=place)).places
            if (workers := sum(each[0] for each in places.values() if len(each) >= length)) >= here.workers:
                return dict(sorted(places.items()))
            if time.monotonic() > deadline:
                raise UnreachableError(
                    f"after {patience:g} s (timeout=), the nodes of only {workers} of this job's {here.workers} workers"
                    f" have a shard. Each node's first worker starts one with its first optimizer, if it has {VARIABLE}"
                )
            time.sleep(0.05)

    with contextlib.closing(Connection(first, patience)) as connection:
        own: tuple[int, ...] = ()
        if start:
            ranks, ip = list(wait((here.local_workers,), 1)), _own_ip(first) if here.rank else None
            own = here.local_workers, start(ranks.index(here.rank), len(ranks), ip), *(_words(ip) if ip else ())
        places = wait(own, 2)
    return [with_port(_ip(words) if words else first_host, port) for _, port, *words in places.values()]


def with_port(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _own_ip(first: str) -> str | None:
    """The one that it reaches the first shard from, since a node's name often resolves to loopback. None for that."""
    with socket.socket(socket.AF_INET6 if "[" in first else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(addresses.host_and_port(first))  # which sends nothing
        ip = str(probe.getsockname()[0])
    return None if ipaddress.ip_address(ip).is_loopback else ip


def _words(ip: str) -> tuple[int, ...]:
    packed = ipaddress.ip_address(ip).packed
    return tuple(int.from_bytes(packed[at : at + 4]) for at in range(0, len(packed), 4))


def _ip(words: list[int]) -> str:
    return str(ipaddress.ip_address(b"".join(word.to_bytes(4) for word in words)))
