"""What the launcher that started this process says about it, in the environment."""

import dataclasses
import itertools
import os
import re
import zlib
from collections.abc import Iterator

from hogwild.protocol import limits
from hogwild.protocol.errors import HogwildError

_FIRST_PORT, _PORTS = 20_000, 10_000  # below those that outgoing connections draw from
NAME_VARIABLE = "HOGWILD_NAME"
_LONGEST_NAME = limits.NAME_LENGTH - 16  # with room for the numbers of later optimizers


@dataclasses.dataclass(frozen=True)
class Job:
    launcher: str = ""
    rank: int = 0
    workers: int = 1
    local_rank: int = 0
    local_workers: int = 0  # on this machine, if the launcher says
    id: str = ""  # the same in all of its workers, and in no other job. Not every launcher gives one
    on_one_machine: bool = False
    first_host: str = ""  # where rank 0 runs, if the launcher says
    port: int = 0  # for a server there

    @property
    def restarted(self) -> bool:
        return attempt() + requeues() > 0


def current() -> Job:
    """Where launchers are nested, the inner one counts: mpirun runs inside SLURM, and torchrun inside either."""
    if _has("HOGWILD_RANK") or _has("HOGWILD_WORKERS"):
        return _hogwild()
    if not (_has("RANK") or _has("WORLD_SIZE")):
        return _mpi_or_slurm()
    inner = _torchrun()
    # Job scripts and accelerate copy SLURM's or MPI's ranks to these, and only the original has the job's id.
    if inner.launcher != "torchrun" and (outer := _mpi_or_slurm()).id and outer.workers == inner.workers > 1:
        return dataclasses.replace(outer, rank=inner.rank) if _has("RANK") else outer
    return inner


def _mpi_or_slurm() -> Job:
    if _has("OMPI_COMM_WORLD_RANK"):
        return _open_mpi()
    if _has("PMI_RANK") and _has("MPI_LOCALNRANKS"):  # srun sets only the first
        return _mpich()
    # A batch script has its allocation's number of tasks, but is itself a single process.
    in_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and not _has("SLURM_STEP_ID")
    if _has("SLURM_PROCID") and not in_batch_script:
        return _slurm()
    return Job()


def allocation() -> str:
    """SLURM's id for the whole of its job, if there is one."""
    return _text("SLURM_JOB_ID")


def is_interactive() -> bool:
    """Whether this is under `srun --pty` or `salloc`'s shell, where a script is run as it would be anywhere."""
    return _has("SLURM_PTY_PORT")


def requeues() -> int:
    return _number("SLURM_RESTART_COUNT")


def attempt() -> int:
    """How often `hogwild run` or torchrun has restarted this worker."""
    return _number("HOGWILD_RESTARTS") + _number("TORCHELASTIC_RESTART_COUNT")


def rank() -> int:
    """This worker's number, from 0, under any launcher. Alone, 0."""
    return current().rank


def workers() -> int:
    """How many workers the launcher started. Alone, 1."""
    return current().workers


def default_name() -> str:
    """Of this job's model, where the script or the command names none."""
    return checked_name(os.environ.get(NAME_VARIABLE) or "default", NAME_VARIABLE)


def default_names() -> Iterator[str]:
    """For a script's unnamed optimizers, in turn."""
    first = default_name()
    return itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))


def checked_name(name: str, source: str) -> str:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"{source} must be 1 to {_LONGEST_NAME} printable characters, got {name!r:.80}")
    return name


def _has(name: str) -> bool:
    return bool(os.environ.get(name))


def _number(*names: str, default: int = 0) -> int:
    """From the first of these variables that is set."""
    for name in filter(_has, names):
        if not (text := os.environ[name].strip()).isdecimal():
            raise HogwildError(f"{name} must be a whole number, but is {text!r}")
        return int(text)
    return default


def _text(*names: str) -> str:
    return ".".join(os.environ[name] for name in filter(_has, names))


def _port(seed: int | None) -> int:
    if _has("MASTER_PORT"):
        return _number("HOGWILD_PORT", default=_number("MASTER_PORT") + 1)
    return _number("HOGWILD_PORT", default=0 if seed is None else _FIRST_PORT + seed % _PORTS)


def _hogwild() -> Job:
    rank = _number("HOGWILD_RANK", "RANK")
    return Job(
        "hogwild run",
        rank,
        _number("HOGWILD_WORKERS", "WORLD_SIZE", default=1),
        _number("HOGWILD_LOCAL_RANK", default=rank),
        id=_text("HOGWILD_JOB"),
    )


def _torchrun() -> Job:
    """Or anything else that sets torch.distributed's variables."""
    workers = _number("WORLD_SIZE", default=1)
    return Job(
        "torchrun" if _has("TORCHELASTIC_RUN_ID") else "RANK and WORLD_SIZE",
        _number("RANK"),
        workers,
        _number("LOCAL_RANK"),
        _number("LOCAL_WORLD_SIZE"),
        on_one_machine=_number("LOCAL_WORLD_SIZE") == workers,
        first_host=_text("MASTER_ADDR"),
        port=_port(None),
    )


def _open_mpi() -> Job:
    workers = _number("OMPI_COMM_WORLD_SIZE", default=1)
    name = _text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
    return Job(
        "mpirun",
        _number("OMPI_COMM_WORLD_RANK"),
        workers,
        _number("OMPI_COMM_WORLD_LOCAL_RANK"),
        _number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        id=name,
        on_one_machine=_number("OMPI_COMM_WORLD_LOCAL_SIZE") == workers,
        first_host=_text("MASTER_ADDR"),
        port=_port(zlib.crc32(name.encode()) if name else None),
    )


def _mpich() -> Job:
    return Job(
        "mpiexec",
        _number("PMI_RANK"),
        _number("PMI_SIZE", default=1),
        _number("MPI_LOCALRANKID"),
        _number("MPI_LOCALNRANKS"),
        first_host=_text("MASTER_ADDR"),
        port=_port(None),
    )


def _slurm() -> Job:
    known = _has("SLURM_JOB_ID")
    nodes = _text("SLURM_STEP_NODELIST") or _text("SLURM_JOB_NODELIST") or _text("SLURM_NODELIST")
    return Job(
        "srun",
        _number("SLURM_PROCID"),
        _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1),
        _number("SLURM_LOCALID"),
        _tasks_on(_number("SLURM_NODEID"), _text("SLURM_STEP_TASKS_PER_NODE") or _text("SLURM_TASKS_PER_NODE")),
        id=_text("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID") if known else "",
        on_one_machine=_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") == 1,
        first_host=_text("MASTER_ADDR") or _first_host(nodes),
        # Jobs that share a node have nearby ids, so this keeps them apart better than a hash would.
        port=_port(_number("SLURM_JOB_ID") + 997 * _number("SLURM_STEP_ID") if known else None),
    )


def _tasks_on(node: int, counts: str) -> int:
    """Of a list such as `8(x3),4`. Zero if that does not say."""
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 0


def _first_host(nodes: str) -> str:
    """Of a list such as `rack[2-3]n[07,09-11],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def may_resume() -> bool:
    """Whether another process may go on with this one's training. A launcher restarts even a lone worker."""
    return bool(current().launcher) or workers() > 1
