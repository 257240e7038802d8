"""Tells Lightning which worker this is, and takes the place of its barrier around `prepare_data()`."""

import collections
import fcntl
import hashlib
from collections.abc import Callable
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden

from hogwild._frameworks.barriers import barriers
from hogwild.worker import job
from hogwild.worker.discovery import hosting

_preparations: collections.Counter[str] = collections.Counter()

if job.workers() > 1:  # for what the script does before it makes a trainer
    rank_zero_only.rank = job.rank()


class Ranks(LightningEnvironment):
    """Lightning's own for SLURM and torchrun insist that `devices` times `num_nodes` is the number of workers."""

    def __init__(self) -> None:
        super().__init__()
        self.job = job.current()
        self._take(self.job)

    def _take(self, shown: job.Job) -> None:
        self._shown, rank_zero_only.rank = shown, shown.rank

    def world_size(self) -> int:
        return self.job.workers

    def global_rank(self) -> int:
        return self._shown.rank

    def local_rank(self) -> int:
        return self._shown.local_rank

    def node_rank(self) -> int:
        """Only whether it is the first can be known."""
        return int(self._shown.rank != self._shown.local_rank)

    def teardown(self) -> None:
        """The inherited one unsets WORLD_SIZE."""

    def prepare_once(self, trainer: Trainer, prepare: Callable[[], None]) -> None:
        owners = (trainer.datamodule, trainer.lightning_module)
        preparing: list[Any] = [each for each in owners if is_overridden("prepare_data", each)]
        per_machine = [each.prepare_data_per_node for each in preparing]
        if not all(per_machine):
            with barriers.main_process_first(local=False):
                if self.job.rank == 0 or (any(per_machine) and self.job.local_rank == 0):
                    prepare()
        elif preparing:
            self._prepare_on_machine(trainer, [type(each).__qualname__ for each in preparing], prepare)

    def _prepare_on_machine(self, trainer: Trainer, names: list[str], prepare: Callable[[], None]) -> None:
        """The first worker on a machine to get here prepares the data, as rank 0. The others wait until it has."""
        _preparations[call := f"{trainer.state.fn} {names}"] += 1
        job_id = hosting.job_id(self.job)
        name = hashlib.sha256(f"{job_id} {call} {_preparations[call]}".encode()).hexdigest()[:16]
        with open(hosting.own_folder() / f"prepared-{name}", "a") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            if not (job_id and record.seek(0, 2)):
                self._take(job.Job())
                try:
                    prepare()
                finally:
                    self._take(self.job)
                record.write("done" if job_id else "")
