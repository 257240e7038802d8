"""How a server is set up. The command line gives these their flags."""

import dataclasses
import os
from pathlib import Path

from hogwild.protocol.address import DEFAULT_BIND


def shared_memory_folder() -> Path:
    return Path(os.environ.get("HOGWILD_SHM_DIR") or "/dev/shm").absolute()


@dataclasses.dataclass(frozen=True)
class Settings:
    dir: Path
    bind: str = DEFAULT_BIND
    insecure: bool = False
    checkpoint_every: float | None = None  # with None, as often as saves are cheap
    keep: int | None = 3
    max_memory: int | None = None
    threads: int = dataclasses.field(default_factory=lambda: len(os.sched_getaffinity(0)))
    lease: float = 60.0
    patience: float = 10.0
    metrics: str | None = None
    until_stopped: bool = False
    # For a server that another process started.
    parent: int | None = None
    job: str | None = None  # shown in status, so that workers can tell their own job's server from another's
    handover: float = 0.0  # seconds to wait for the folder and the address, while an earlier server saves
    scratch: Path | None = None  # removed at a clean stop. If it is also `dir`, it only locates the arena after a crash
