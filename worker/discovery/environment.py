"""Where a worker finds its rank and its server when it is not told."""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import os
import stat
import sys
import time
from pathlib import Path

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.messages import Status
from hogwild.worker.client.connection import ask
from hogwild.worker.discovery.server_process import Server

log = logging.getLogger("hogwild")

_LATE_JOINER_SECONDS = 60
_private: dict[int, Server] = {}  # by process id


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank() -> int:
    """This worker's number, from 0, under `hogwild run`, Ray or torchrun. Alone, 0."""
    return int(os.environ.get("HOGWILD_RANK") or os.environ.get("RANK") or 0)


def workers() -> int:
    """How many workers the launcher started. Alone, 1."""
    return int(os.environ.get("HOGWILD_WORKERS") or os.environ.get("WORLD_SIZE") or 1)


def is_private(endpoints: list[str]) -> bool:
    return os.getpid() in _private and endpoints == [_private[os.getpid()].address]


def endpoints(address: str | None, *, start: bool) -> list[str]:
    """With `start`, this process starts the server if it is alone, or is torchrun's rank 0."""
    if address is not None or os.environ.get("HOGWILD_ADDRESS"):
        return addresses.parse_list(os.environ["HOGWILD_ADDRESS"] if address is None else address)
    if _under_torchrun():
        bind, address = _torchrun_addresses()
        if start and rank() == 0 and multiprocessing.parent_process() is None:
            _host_for_torchrun(bind, address)
        return addresses.parse_list(address)
    if os.getpid() not in _private:
        if not start:
            raise HogwildError("no server to ask: pass address=, or set HOGWILD_ADDRESS")
        if multiprocessing.parent_process() is not None or _private:
            raise HogwildError(
                "no server address in a child process, where a private server would leave each child training alone."
                " Start hogwild.Server() in the parent and pass address=server.address"
            )
        _private[os.getpid()] = Server()
        log.warning("hogwild: no address given, so this process trains alone on a private server; see `hogwild run`")
    return [_private[os.getpid()].address]


def _torchrun_addresses() -> tuple[str, str]:
    """Where rank 0 binds, and where all connect."""
    host, master_port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        port = int(os.environ.get("HOGWILD_PORT") or master_port + 1)
        host, anywhere = (f"[{host}]", "[::]") if ":" in host else (host, "*")
        # A machine often resolves its own name to loopback, so for a name we bind every interface.
        literal = host.startswith("[") or host.replace(".", "").isdigit()
        return f"tcp://{host if literal else anywhere}:{port}", f"tcp://{host}:{port}"
    folder = Path(f"/tmp/hogwild-torchrun-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise HogwildError(f"{folder} must be a folder that only this user can enter")
    return (f"ipc://{folder}/{master_port}",) * 2


@functools.cache
def _host_for_torchrun(bind: str, address: str) -> None:
    directory = os.environ.get("HOGWILD_DIR") or None
    Server(directory, bind=bind, _flags=["--lease=1e9"])  # no lease, since torchrun deals with dead ranks
    atexit.register(_outlast_other_ranks, address, _joins(address))  # runs before the server's own exit hook
    log.warning("hogwild: rank 0 serves at %s%s", address, "" if directory else "; set HOGWILD_DIR to keep checkpoints")


def _joins(address: str) -> int:
    return max((model["joins"] for model in ask(address, Status(), 10).info["models"].values()), default=0)


def _outlast_other_ranks(address: str, earlier_joins: int) -> None:
    if hasattr(sys, "last_value"):  # rank 0 is failing, and torchrun must hear of it now
        return
    late_until = time.monotonic() + _LATE_JOINER_SECONDS
    with contextlib.suppress(HogwildError):
        while True:
            models = ask(address, Status(), 10).info["models"].values()
            working = any(model["workers"] for model in models)
            if not working and (_joins(address) - earlier_joins >= workers() or time.monotonic() > late_until):
                return
            time.sleep(0.2)
