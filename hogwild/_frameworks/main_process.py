"""Tells accelerate and transformers which worker is the main one, from the top of the script.

They see one process, so that they gather nothing and start no DDP. Without this, each worker would be the main one.
"""

import collections
import contextlib
import hashlib
import inspect
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.state import PartialState, do_nothing

from hogwild.protocol.errors import HogwildError
from hogwild.worker import job, worker_status
from hogwild.worker.discovery import hosting
from hogwild.worker.warn import warn

_WAIT_SECONDS = 1800  # as torch.distributed's barrier does
_POLL_SECONDS = 0.05

_calls: collections.Counter[str] = collections.Counter()


@contextlib.contextmanager
def main_process_first(local: bool, seconds: float = _WAIT_SECONDS) -> Iterator[None]:
    """The machine's other workers wait until its first has left the block at the same line.

    The first never waits, so a worker that is restarted or late finds the work done.
    """
    here = job.current()
    if not local and here.rank != here.local_rank and here.local_rank == 0:
        warn("main_process_first() orders only the workers of one machine, so each machine's first worker runs this")
    lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(inspect.currentframe()))
    _calls[place := " ".join(each for each in lines if not each.startswith(__file__))] += 1
    name = hashlib.sha256(ascii((hosting.job_id(here) or os.getppid(), place, _calls[place])).encode()).hexdigest()
    mark = Path(worker_status.scratch_folder() or hosting.own_folder(), f"first-{name[:16]}")
    deadline = time.monotonic() + seconds
    while here.local_rank and not mark.exists():
        if worker_status.end_of_rank_0() and not mark.exists():
            break  # it has taken another way through the script
        if time.monotonic() > deadline:
            raise HogwildError(
                f"worker {here.rank} has waited {seconds:g} s in main_process_first() for its machine's first worker."
                " Have every worker enter that block, or prepare the data before the job"
            )
        time.sleep(_POLL_SECONDS)
    yield
    if here.local_rank == 0:
        mark.touch()


def unless_distributed(owner: type, name: str, ours: Callable[..., Any], processes: Callable[[Any], int]) -> None:
    """Replaces a method or a property, for as long as this is one of several workers that the library does not know."""
    theirs = vars(owner)[name]
    call: Any = theirs.fget if isinstance(theirs, property) else theirs

    def either(self: Any, *args: Any, **keywords: Any) -> Any:
        return (ours if job.workers() > 1 and processes(self) == 1 else call)(self, *args, **keywords)

    setattr(owner, name, property(either) if isinstance(theirs, property) else either)


def _tell_accelerate() -> None:
    answers: dict[str, Callable[..., Any]] = {
        "is_main_process": lambda _: job.rank() == 0,
        "is_local_main_process": lambda _: job.current().local_rank == 0,
        "main_process_first": lambda _: main_process_first(local=False),
        "local_main_process_first": lambda _: main_process_first(local=True),
        "on_main_process": lambda state, function=None: function if state.is_main_process else do_nothing,
        "on_local_main_process": lambda state, function=None: function if state.is_local_main_process else do_nothing,
    }
    for name, ours in answers.items():
        unless_distributed(PartialState, name, ours, lambda state: state.num_processes)


_tell_accelerate()
