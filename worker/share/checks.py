"""Refuses what a script may do in one process, but would do wrongly in a worker that has only some of the batches."""

import dis
import gc
import inspect
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hogwild.protocol.errors import HogwildError
from hogwild.worker.share.feed import Feed
from hogwild.worker.share.gradients import is_same
from hogwild.worker.share.schedulers import Schedulers

_OWN_COUNTER = (
    "the script sets the learning rate from batch to batch, but its own counters have only this worker's batches. Work"
    " the rate out from `loader.position`, the batch's place in the epoch"
)
_RATE_AT_SOME_STEPS = (
    "the script sets the learning rate at only some steps, and each of those runs in only one worker. Set it at every"
    " step, as in `lr = base * min(1, (step + 1) / warm_up)`, or use a torch scheduler"
)
_BETWEEN_LOOPS = (
    "Do that between loops, as in `for start in range(0, 5000, 500): for step in opt.share(range(start, start + 500))`"
)
_PLATEAU = (
    f"the script steps ReduceLROnPlateau inside a shared loop, so each worker's has other scores. {_BETWEEN_LOOPS}"
)
_UNFROZEN = f"the script unfreezes weights at a batch, and other workers do not have that batch. {_BETWEEN_LOOPS}"
_KEPT_GRADIENT = (
    "the script clears its gradients at batches that another worker may have, so this one would push a gradient twice."
    " Call zero_grad() straight after step()"
)
_MOST_WRAPPERS = 6  # such as `enumerate`, or `zip` and its tuple of iterators


class BatchChecks:
    """Watches what the script does with each batch of one loop."""

    def __init__(self, feed: Feed, schedulers: Schedulers, counts_for_itself: bool) -> None:
        """If it `counts_for_itself`, the batches do not tell the script how far the job is."""
        self._feed, self._schedulers, self._counts_for_itself = feed, schedulers, counts_for_itself
        self._problem = ""  # which is none while this worker has every batch
        self._batches = self._rate_changes = 0
        self._watches_assignments = self._has_assigned = False  # the second is since the last step
        self._stepped_on: tuple[object, ...] = ()  # the gradient, if the script has not cleared it after its step
        self._accumulates = self._has_cleared = self._has_kept = False

    def before_batch(self) -> None:
        self._groups = groups = self._feed.own_groups()
        for group in groups if self._watches_assignments else ():
            if type(group["lr"]) is float:
                group["lr"] += 0.0  # a new object, so that even an assignment of the same value shows
        self._given = [(group["lr"], float(group["lr"])) for group in groups]
        self._plateau_steps = self._schedulers.plateau_steps()

    def after_batch(self, has_stepped: bool, has_skipped: bool) -> None:
        self._batches += 1
        self._check_rates(has_stepped)
        self._check_gradient(has_stepped)
        if self._schedulers.plateau_steps() != self._plateau_steps:
            self._problem = _PLATEAU
        if self._batches == 1:  # every worker has a first batch
            self._frozen = self._feed.frozen()
        elif any(each.requires_grad for each in self._frozen):
            self._problem = _UNFROZEN
        if self._problem and has_skipped:
            raise HogwildError(self._problem)

    def _check_rates(self, has_stepped: bool) -> None:
        pairs = [(group["lr"], *given) for group, given in zip(self._groups, self._given, strict=True)]
        if any(float(now) != value for now, _, value in pairs) and not self._schedulers.have_moved:
            self._rate_changes += 1
            self._watches_assignments |= self._batches > 1
            if self._rate_changes > 2 and self._counts_for_itself and not self._feed.knows_the_step:
                self._problem = _OWN_COUNTER
        if self._watches_assignments:
            self._has_assigned |= any(now is not given or type(now) is not float for now, given, _ in pairs)
            if has_stepped and not self._has_assigned:
                self._problem = self._problem or _RATE_AT_SOME_STEPS
            self._has_assigned &= not has_stepped

    def _check_gradient(self, has_stepped: bool) -> None:
        self._accumulates |= not has_stepped
        if not self._accumulates:
            return
        gradient = self._feed.gradient()
        if self._stepped_on and not is_same(gradient, self._stepped_on):
            is_kept = bool(gradient) and gradient[0] is self._stepped_on[0]
            self._has_kept, self._has_cleared = self._has_kept or is_kept, self._has_cleared or not is_kept
        self._stepped_on = gradient if has_stepped else ()
        if self._has_kept and self._has_cleared:
            self._problem = _KEPT_GRADIENT


def may_be_cycled(frame: FrameType | None) -> bool:
    """`frame` is that of `__iter__`. The batches of a `for` in an ordinary function reach no other iterator."""
    if not (caller := frame and frame.f_back):
        return True
    is_a_for = caller.f_code.co_code[caller.f_lasti] == dis.opmap["GET_ITER"]
    feeds_an_expression = any(inspect.iscode(each) and each.co_name == "<genexpr>" for each in caller.f_code.co_consts)
    return not is_a_for or feeds_an_expression or bool(caller.f_code.co_flags & inspect.CO_GENERATOR)


def check_not_cycled(frame: FrameType | None) -> None:
    """`frame` is that of the generator of the batches. This looks at every object."""
    running = [each for each, _ in traceback.walk_stack(frame)]  # a running generator does not list what it refers to
    readers: list[Any] = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    for _ in range(_MOST_WRAPPERS):
        readers = [each for each in gc.get_referents(*readers) if issubclass(type(each), Iterator | tuple)]
        if any(inspect.isgenerator(each) and each.gi_frame in running for each in readers):
            raise HogwildError(
                "itertools.cycle would repeat only this worker's batches of the first epoch. In place of it, use"
                " `itertools.chain.from_iterable(itertools.repeat(loader))`"
            )
