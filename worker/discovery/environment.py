"""Where a worker finds its server when it is not told."""

import logging
import multiprocessing
import os

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.discovery import hosting
from hogwild.worker.discovery.server_process import Server

log = logging.getLogger("hogwild")

_private: dict[int, Server] = {}  # by process id


def is_private(endpoints: list[str]) -> bool:
    return os.getpid() in _private and endpoints == [_private[os.getpid()].address]


def endpoints(address: str | None, timeout: float, *, start: bool) -> list[str]:
    """With `start`, this process starts the server if it is alone, or is rank 0 of a job that has none."""
    if address is not None or os.environ.get("HOGWILD_ADDRESS"):
        return addresses.parse_list(os.environ["HOGWILD_ADDRESS"] if address is None else address)
    here = job.current()
    saves = here.launcher in ("srun", "mpirun") and (os.environ.get("HOGWILD_DIR") or not job.is_interactive())
    if here.workers > 1 or here.launcher == "torchrun" or saves:
        return hosting.meet(here, timeout, start)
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
