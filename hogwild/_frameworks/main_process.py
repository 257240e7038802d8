"""Tells accelerate and transformers which worker is the main one, from the top of the script.

They see one process, so that they gather nothing and start no DDP. Without this, each worker would be the main one.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from accelerate.state import PartialState, do_nothing

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.local import scripts_own_optimizers
from hogwild.worker import job


def unless_distributed(owner: type, name: str, ours: Callable[..., Any], processes: Callable[[Any], int]) -> None:
    """Replaces a method or a property, for as long as this is one of several workers that the library does not know."""
    theirs = vars(owner)[name]
    call: Any = theirs.fget if isinstance(theirs, property) else theirs

    def either(self: Any, *args: Any, **keywords: Any) -> Any:
        return (ours if job.workers() > 1 and processes(self) == 1 else call)(self, *args, **keywords)

    setattr(owner, name, property(either) if isinstance(theirs, property) else either)


def _wait_for_everyone(_: object) -> None:
    """The libraries' own calls are for what they do together under DDP, such as saving, and here do alone."""
    outside = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name not in ("_wait_for_everyone", "either", "wait_for_everyone")
    )
    if next(outside).partition(".")[0] not in ("accelerate", "transformers"):
        barriers.wait_for_everyone([each._session.feed for each in scripts_own_optimizers()])  # noqa: SLF001 (hidden)


def _tell_accelerate() -> None:
    answers: dict[str, Callable[..., Any]] = {
        "is_main_process": lambda _: job.rank() == 0,
        "is_local_main_process": lambda _: job.current().local_rank == 0,
        "main_process_first": lambda _: barriers.main_process_first(local=False),
        "local_main_process_first": lambda _: barriers.main_process_first(local=True),
        "on_main_process": lambda state, function=None: function if state.is_main_process else do_nothing,
        "on_local_main_process": lambda state, function=None: function if state.is_local_main_process else do_nothing,
        "wait_for_everyone": _wait_for_everyone,
    }
    for name, ours in answers.items():
        unless_distributed(PartialState, name, ours, lambda state: state.num_processes)


_tell_accelerate()
