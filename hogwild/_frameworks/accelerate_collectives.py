"""accelerate sees one process, so its collectives give back what they are given. Here is where that would be wrong."""

import collections
import dataclasses
import inspect
import json
import traceback
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast, broadcast_object_list, gather, gather_object, operations, reduce
from torch import Tensor

from hogwild._frameworks import batch_flow
from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.local import scripts_own_optimizers
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.optim.session import Session

_TRIGGERS, _MOST_TRIGGERS = "triggers/", 256
_MOST_EVALUATIONS = 16
_Place = tuple[int, int]  # how many shared loops have been made, and the checks since the last. Zero inside the next
_backward, _check_trigger = Accelerator.backward, Accelerator.check_trigger
_gather_for_metrics = Accelerator.gather_for_metrics


@dataclasses.dataclass
class _LastLoader:
    is_divided: bool = False  # this worker has only its own part of the batches
    is_running: bool = False
    loss: Tensor | None = None  # of its current batch
    training: batch_flow.Stack = dataclasses.field(default_factory=dict)  # as its current batch was taken
    evaluations: list[batch_flow.Stack] = dataclasses.field(default_factory=list)  # the last loops since then


last_loader = _LastLoader()


def divided(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """Marks these as one worker's part of the training data."""
    state = last_loader  # at exit, this module's names may go before a loop does
    try:
        for batch in batches:
            state.training, state.evaluations = batch_flow.current_stack(), []
            state.is_divided, state.is_running, state.loss = job.workers() > 1, True, None
            yield batch
    finally:
        state.is_running, state.loss = False, None
        getattr(batches, "close", tuple)()


def undivided(batches: Iterator[Any]) -> Iterator[Any]:
    """What is computed from these is whole."""
    try:
        for batch in batches:
            if (stack := batch_flow.current_stack()) not in last_loader.evaluations:
                last_loader.evaluations = [stack, *last_loader.evaluations][:_MOST_EVALUATIONS]
            yield batch
    finally:
        getattr(batches, "close", tuple)()


def _note_loss(accelerator: Any, loss: Tensor, **keywords: Any) -> None:
    last_loader.loss = loss.detach() if last_loader.is_running else None
    _backward(accelerator, loss, **keywords)


def _is_the_steps_loss(value: object) -> bool:
    """Or copies of it. A step has one worker's batch, so that is the whole of its loss."""
    if not (last_loader.is_running and isinstance(value, Tensor) and value.numel()):
        return False
    loss = value.flatten()[0] if value.requires_grad else last_loader.loss
    return loss is not None and loss.numel() == 1 and bool(value.to(loss).isclose(loss, 0, 0, equal_nan=True).all())


def _refuse_own_part(name: str, value: object) -> None:
    if not last_loader.is_divided or (name != "gather_for_metrics" and _is_the_steps_loss(value)):
        return
    if not any(batch_flow.is_from_evaluation(each, last_loader.training) for each in last_loader.evaluations):
        raise HogwildError(
            f"{name}() may give only this worker's part, since its value does not come from a prepared evaluation"
            " loader alone, and the workers do not make the same steps. Leave it out: every worker evaluates on all of"
            " the data. For a training total, divide by this worker's own count of samples"
        )


def _gather_whole_for_metrics(accelerator: Any, input_data: Any, *args: Any, **keywords: Any) -> Any:
    _refuse_own_part("gather_for_metrics", input_data)
    return _gather_for_metrics(accelerator, input_data, *args, **keywords)


def _refuse_broadcast(name: str, _: object) -> None:
    """The libraries' own calls are for what they do together under DDP, and here do alone."""
    stack = (
        frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_globals is not vars(operations)
    )
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in stack)
    is_the_scripts = next(each for each in packages if each != "hogwild") not in ("accelerate", "transformers", "trl")
    if job.workers() > 1 and PartialState().num_processes == 1 and is_the_scripts:
        raise HogwildError(
            f"{name}() would leave each worker its own value, since accelerate sees one process. Work the value out in"
            " every worker, or have the main process write it to a file before wait_for_everyone(). To end the"
            " training, use set_trigger()"
        )


def _check_every_call(function: Any, check: Callable[[str, object], None]) -> None:
    """Replaces its code, since a script may have imported it by name before hogwild."""
    function = inspect.unwrap(function)
    theirs = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    argument = next(iter(inspect.signature(function).parameters))

    def checked(*args: Any, **keywords: Any) -> Any:
        check(function.__name__, args[0] if args else keywords.get(argument))
        return theirs(*args, **keywords)

    def forward(*args: Any, _checked: Any, **keywords: Any) -> Any:
        return _checked(*args, **keywords)

    function.__code__, function.__defaults__, function.__kwdefaults__ = forward.__code__, None, {"_checked": checked}


_checks: collections.Counter[tuple[str, int]] = collections.Counter()  # outside loops, by model and loops made
_triggered: set[tuple[str, _Place]] = set()


def _triggers(session: Session) -> dict[str, list[_Place]]:
    """Only this job's, or one that has stopped at a time limit could never be resumed."""
    notes = session.report_progress({}, {}, {}).notes
    jobs = {name: json.loads(text) for name, text in notes.items() if name.startswith(_TRIGGERS)}
    return {name: list(map(tuple, each.get(barriers.job_name, ()))) for name, each in jobs.items()}


def _check_every_workers_trigger(accelerator: Any) -> bool:
    """True once for each place at which any worker has set it. They are notes, so a restarted worker finds them too."""
    sessions = [each._session for each in scripts_own_optimizers()]  # noqa: SLF001 (ours, but hidden)
    if job.workers() == 1 or not sessions:
        return bool(_check_trigger(accelerator))
    session = next((each for each in reversed(sessions) if each.feed.is_used), sessions[-1])
    feed, model, own = session.feed, session.client.name, f"{_TRIGGERS}{job.rank()}"
    _checks[model, feed.loops] += not feed.is_inside
    place = (feed.loops + 1, 0) if feed.is_inside else (feed.loops, _checks[model, feed.loops])
    if accelerator.flag_tensor is not None and accelerator.flag_tensor.item():
        places = [*_triggers(session).get(own, ()), place][-_MOST_TRIGGERS:]
        session.report_progress({}, {}, {own: json.dumps({barriers.job_name: places})})
    accelerator.flag_tensor = None
    if not feed.is_inside:
        barriers.wait_for_everyone([])
    new = {(model, each) for of_rank in _triggers(session).values() for each in of_rank if each <= place} - _triggered
    _triggered.update(new)
    return bool(new)


Accelerator.backward, Accelerator.check_trigger = _note_loss, _check_every_workers_trigger
Accelerator.gather_for_metrics = _gather_whole_for_metrics
for _each in (gather, gather_object, reduce):
    _check_every_call(_each, _refuse_own_part)
for _each in (broadcast, broadcast_object_list):
    _check_every_call(_each, _refuse_broadcast)
