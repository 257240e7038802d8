"""Has SLURM requeue a job that is nearly out of time, as Lightning does under its own strategies."""

import logging
import os
import signal
import subprocess
import threading

from hogwild.worker import job

log = logging.getLogger("hogwild")


def requeue_on_signal() -> None:
    """For `#SBATCH --signal=SIGUSR1@90`. The server saves as SLURM ends it, and the job resumes from its folder."""
    is_free = signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    if job.allocation() and is_free and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, _requeue if job.rank() == 0 else lambda *_: None)


def _requeue(*_: object) -> None:
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    name = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else job.allocation()
    if code := subprocess.call(["scontrol", "requeue", name]):
        log.warning("hogwild: scontrol could not requeue job %s, and exited with %d", name, code)
