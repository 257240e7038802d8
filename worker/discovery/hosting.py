"""Under a launcher that knows nothing of hogwild, rank 0 starts the server and the other ranks find it."""

import atexit
import contextlib
import datetime
import functools
import hashlib
import logging
import multiprocessing
import multiprocessing.util
import os
import secrets
import socket
import stat
import sys
import time
from pathlib import Path
from typing import Any

from hogwild.protocol import address as addresses
from hogwild.protocol import limits, run_record
from hogwild.protocol.errors import AuthenticationError, HogwildError, UnreachableError
from hogwild.protocol.messages import Status
from hogwild.worker import exit_status
from hogwild.worker.client import secret
from hogwild.worker.client.connection import ask
from hogwild.worker.discovery import node_shards, run_folders, shard_folders
from hogwild.worker.discovery.server_process import HANDOVER_SECONDS, Server
from hogwild.worker.job import Job, allocation

log = logging.getLogger("hogwild")

_LATE_JOINER_SECONDS = 60
_SILENT_SECONDS = 30
_PORT_KEY, _ID_KEY = "hogwild/port", "hogwild/id"
_met: dict[Job, tuple[list[str], str]] = {}  # the addresses of a job's servers, and the first one's id for the job


def job_id(here: Job) -> str:
    """The same in every worker of this job, and in no other. Empty if they have no way to agree on one."""
    if here.launcher == "torchrun" and _store(os.getpid()):
        return str(_store(os.getpid()).compare_set(_ID_KEY, "", secrets.token_hex(8)).decode())
    return _met[here][1] if here in _met else here.id


def id_on_server(here: Job) -> str:
    """As `job_id`, but it need only differ from those of jobs that are running. Empty if started by hand."""
    master = f"{here.first_host}:{here.port}" if here.first_host and here.port else ""
    return (job_id(here) or master or allocation())[-limits.NAME_LENGTH :]  # a batch script may use no launcher


def count(here: Job, event: str) -> int:
    """How often this job's processes have counted `event`, with this time. 0 if they have no way to."""
    store = _store(os.getpid()) if here.launcher == "torchrun" else None
    return int(store.add(f"hogwild/{event}", 1)) if store else 0


def own_folder() -> Path:
    """Where the workers of a job that are on one machine can meet."""
    folder = Path(f"/tmp/hogwild-jobs-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise HogwildError(f"{folder} must be a folder that only this user can enter")
    return folder


def meet(here: Job, timeout: float, start: bool) -> list[str]:
    """The addresses of this job's servers, once those are up."""
    if here not in _met:
        name = hashlib.sha256(repr((here.launcher, job_id(here), here.first_host, here.port)).encode()).hexdigest()[:16]
        store = _store(os.getpid()) if here.launcher == "torchrun" else None
        hosts = start and here.rank == 0 and _is_the_rank_itself()
        patience = max(timeout, HANDOVER_SECONDS) if store and here.rank else timeout  # torchrun ends us if 0 dies
        bind, address = _addresses(here, name, store, hosts, patience)
        has_shards = node_shards.are_wanted(here)
        if hosts:
            folder = Path(os.environ.get("HOGWILD_DIR") or _new_folder(here, name))
            _host(here, name, bind, address, shard_folders.of_shard(folder, 0, None) if has_shards else folder, timeout)
        server = _wait_for(here, name, address, patience)
        _met[here] = _with_shards(here, bind, address, server, patience) if has_shards else [address], server["job"]
    return list(_met[here][0])


def _new_folder(here: Job, name: str) -> Path:
    return run_folders.of_job(Path(sys.argv[0]).stem.lstrip("-") or "job", sys.argv, job_id(here) or name)


def _with_shards(here: Job, first_bind: str, first: str, server: dict[str, Any], patience: float) -> list[str]:
    """`server` is the first shard's status."""

    def start(number: int, count: int, ip: str | None) -> int:
        folder = shard_folders.of_shard(
            Path(os.environ.get("HOGWILD_DIR") or Path(server["dir"]).parent), number, count
        )
        if not number:
            return addresses.host_and_port(first)[1]
        port = here.port + number if os.environ.get("HOGWILD_PORT") else 0
        bind = node_shards.with_port(ip or addresses.host_and_port(first_bind)[0], port)
        return _host(here, server["job"], bind, bind if ip else first, folder, patience)

    is_first_on_node = here.local_rank == 0 and _is_the_rank_itself()
    return node_shards.find(here, first, server["job"], patience, start if is_first_on_node else None)


@functools.cache
def _store(pid: int) -> Any:
    """torchrun's own store of keys, which lasts through its restarts."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore

    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), wait_for_workers=False)


def _is_the_rank_itself() -> bool:
    """And not a child of it. Under `torchrun --run-path` or `mp.spawn`, a rank is a child that sets RANK for itself."""
    if multiprocessing.parent_process() is None:
        return True
    inherited = b"\0RANK=" in b"\0" + Path("/proc/self/environ").read_bytes()
    return "RANK" in os.environ and not inherited and ":" not in multiprocessing.current_process().name


def _addresses(here: Job, name: str, store: Any, hosts: bool, patience: float) -> tuple[str, str]:
    """Where rank 0 binds, and where all connect."""
    if here.on_one_machine:
        return (f"ipc://{own_folder()}/{name}",) * 2
    if not (here.first_host and here.port):
        wanted = "MASTER_ADDR to rank 0's host" + ("" if here.port else " and MASTER_PORT to a free port")
        raise HogwildError(
            f"this is worker {here.rank} of {here.workers}, under {here.launcher}, and has no way to find the others,"
            f" so each would train alone. In every worker, set {wanted}, or HOGWILD_ADDRESS to a `hogwild serve`"
        )
    host, anywhere = (f"[{here.first_host}]", "[::]") if ":" in here.first_host else (here.first_host, "*")
    # A machine often resolves its own name to loopback, so for a name we bind every interface.
    literal = host.startswith("[") or host.replace(".", "").isdigit()
    interface = host if literal else "127.0.0.1" if host == "localhost" else anywhere
    if not addresses.is_local(f"tcp://{interface}:1") and secret.read() is None:
        raise AuthenticationError(
            f"this job spans machines, so its server at {host} needs a secret. Run `hogwild keygen > secret`, and set"
            " HOGWILD_SECRET_FILE to that file in every worker"
        )
    port = _agreed_port(here, store, hosts, patience) if store and not os.environ.get("HOGWILD_PORT") else here.port
    return f"tcp://{interface}:{port}", addresses.parse(f"{host}:{port}")


def _agreed_port(here: Job, store: Any, hosts: bool, patience: float) -> int:
    """The usual one may be another job's. A restarted job keeps its first choice, which others may have read."""
    if hosts and not store.check([_PORT_KEY]):
        family = socket.AF_INET6 if ":" in here.first_host else socket.AF_INET
        try:
            probe = socket.create_server(("", here.port), family=family)
        except (OSError, OverflowError):
            probe = socket.create_server(("", 0), family=family)
        with probe:
            store.set(_PORT_KEY, str(probe.getsockname()[1]))
    try:
        store.wait([_PORT_KEY], datetime.timedelta(seconds=patience))
    except RuntimeError:
        raise UnreachableError(f"rank 0 has started no server after {patience:g} s; {_HOW_IT_STARTS}") from None
    return int(store.get(_PORT_KEY))


_HOW_IT_STARTS = "it does so when it makes its first hogwild optimizer"


def _wait_for(here: Job, name: str, address: str, patience: float) -> dict[str, Any]:
    """Returns the server's status."""
    deadline, found = time.monotonic() + patience, "nothing answers there"
    tell_at = time.monotonic() + _SILENT_SECONDS
    while True:
        if time.monotonic() > tell_at:
            tell_at = deadline + _SILENT_SECONDS
            log.warning("hogwild: worker %d is waiting for rank 0 to start a server; %s", here.rank, _HOW_IT_STARTS)
        with contextlib.suppress(UnreachableError):
            server: dict[str, Any] = ask(address, Status(), min(patience, 5)).info["server"]
            if (server.get("job") or "").startswith(name):
                return server
            found = "the server there is another job's. Set HOGWILD_PORT to a free port"
        if time.monotonic() > deadline:
            raise UnreachableError(
                f"worker {here.rank} of {here.workers}, under {here.launcher}, waited {patience:g} s (timeout=) for"
                f" rank 0 to start a server at {address}; {_HOW_IT_STARTS}. But {found}"
            )
        time.sleep(0.2)


def _host(here: Job, name: str, bind: str, reached_at: str, directory: Path, timeout: float) -> int:
    """Returns the server's port, or 0 for a Unix socket. `reached_at` has the host that others reach it by."""
    handover = HANDOVER_SECONDS if here.restarted else timeout
    # No lease: a rank that is slow to make its next step must not be taken for finished.
    flags = ["--lease=1e9", f"--job={name}.{secrets.token_hex(8)}", f"--handover={min(handover, HANDOVER_SECONDS)}"]
    start = run_record.start_of_this_process(launcher=here.launcher, workers=here.workers)
    try:
        server = Server(directory, bind=bind, _flags=flags, _start=start)
    except HogwildError as error:
        if "address is already in use" in str(error):
            raise HogwildError(f"{error}. Set HOGWILD_PORT to a free port in every worker") from None
        raise
    port = addresses.host_and_port(server.address)[1] if bind.startswith("tcp://") else 0
    address = node_shards.with_port(addresses.host_and_port(reached_at)[0], port) if port else reached_at
    finish = functools.partial(_finish, server, here, address, _joins(_models(address)), os.getpid())
    if multiprocessing.parent_process():  # such a process may skip atexit
        multiprocessing.util.Finalize(None, finish, exitpriority=5)
    else:
        atexit.register(finish)
    log.warning("hogwild: rank %d serves at %s, and saves in %s", here.rank, address, directory)
    return port


def _models(address: str) -> dict[str, Any]:
    return dict(ask(address, Status(), _LATE_JOINER_SECONDS).info["models"])


def _joins(models: dict[str, Any]) -> dict[tuple[str, str], int]:
    return {(name, model["started_by"]): model["joins"] for name, model in models.items()}


def _finish(server: Server, here: Job, address: str, earlier: dict[tuple[str, str], int], owner: int) -> None:
    failing = hasattr(sys, "last_value") or sys.exc_info()[0] not in (None, SystemExit)
    if os.getpid() == owner and not failing:  # the launcher must hear of a failure now
        with contextlib.suppress(HogwildError):
            _outlast_other_ranks(here, address, earlier)
    with exit_status.failing_on_error():
        server.close()


def _outlast_other_ranks(here: Job, address: str, earlier: dict[tuple[str, str], int]) -> None:
    """A script may train several models in turn, so each of those needs every rank."""
    late_until = time.monotonic() + _LATE_JOINER_SECONDS
    while True:
        models = _models(address)
        present = (worker for model in models.values() for worker in model["workers"])
        if any(worker["heard"] or worker["last_contact"] < _LATE_JOINER_SECONDS for worker in present):
            late_until = time.monotonic() + _LATE_JOINER_SECONDS
        else:
            counts = [joins - earlier.get(key, 0) for key, joins in _joins(models).items()]
            fewest, most = min(filter(None, counts), default=0), max(counts, default=0)
            if fewest >= here.workers:
                return
            if time.monotonic() > late_until:
                if most < here.workers:
                    log.warning("hogwild: only %d of this job's %d workers joined its server", most, here.workers)
                return
        time.sleep(0.2)
