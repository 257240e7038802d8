"""Steps a script's schedulers past the batches that other workers take, so that each batch has one process's rate.

Nothing says whether a scheduler is for batches or for epochs. So the first worker in an epoch watches what the script
does, and the others wait for that, its *cadence*.
"""

import contextlib
import copy
import gc
import inspect
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from hogwild.protocol.errors import HogwildError
from hogwild.worker.torch_internals import inner_schedulers, mark_stepped

_SCHEDULED = {"lr", "momentum", "betas"}
_MOST_WATCHED = 256  # batches, in a loop that does not step
_SAVED_EVERY = 1024  # batches
_MOST_STILL = 8  # steps in a row in which a scheduler for batches may stand still, as under a GradScaler
_PLATEAU = "best", "num_bad_epochs", "cooldown_counter", "last_epoch"
_CHANGING = {*_PLATEAU, "T_cur", "T_i"}


def position_of(scheduler: Any) -> int:
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else position_of(inner_schedulers(scheduler)[0])


def _end_of(scheduler: LRScheduler) -> int:
    """OneCycleLR raises if it is stepped any further."""
    return int(scheduler.total_steps) if isinstance(scheduler, OneCycleLR) else sys.maxsize


class Saved:
    """Some schedulers and their optimizers' groups, as they were."""

    def __init__(self, schedulers: Collection[LRScheduler]) -> None:
        groups = [group for each in schedulers for group in each.optimizer.param_groups]
        values = [{key: group[key] for key in _SCHEDULED & group.keys()} for group in groups]
        self._schedulers, self._saved = schedulers, copy.deepcopy(([each.state_dict() for each in schedulers], values))

    def restore(self) -> None:
        states, values = copy.deepcopy(self._saved)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        groups = (group for each in self._schedulers for group in each.optimizer.param_groups)
        for group, own in zip(groups, values, strict=False):
            group.update(own)


def _every_scheduler() -> list[Any]:
    kinds: list[type] = [LRScheduler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), LRScheduler)]


def _description(scheduler: LRScheduler) -> str:
    """The same in every worker, wherever the scheduler has got to."""
    own = vars(scheduler).items()
    constants = [value for key, value in own if type(value) in (int, float) and key[0] != "_" and key not in _CHANGING]
    lines = [each.__code__.co_firstlineno for each in vars(scheduler).get("lr_lambdas", ()) if inspect.isfunction(each)]
    return f"{type(scheduler).__name__} {lines} {constants}"


def _first_rate(group: Mapping[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"])) or 1.0


class Finder:
    """An optimizer does not know its schedulers."""

    def __init__(self) -> None:
        self._found: dict[str, weakref.ref[Any]] = {}
        self._references: dict[str, int] = {}
        self.first_rates: dict[str, list[float]] = {}

    def find(self, optimizers: Mapping[str, Optimizer], followed: Collection[LRScheduler]) -> dict[str, Any]:
        """The search takes a while, so it is made again only if something new refers to an optimizer."""
        references = {name: sys.getrefcount(each) for name, each in optimizers.items()}
        if references != self._references or not all(each() for each in self._found.values()):
            self._references, self._found, every = references, {}, _every_scheduler()
            has_had_one = any("initial_lr" in each.param_groups[0] for each in optimizers.values())
            if has_had_one and not every and gc.get_freeze_count():  # which hides objects from the search
                gc.unfreeze()
                every = _every_scheduler()
                gc.freeze()
            inner = {id(part) for each in every if hasattr(each, "_schedulers") for part in inner_schedulers(each)}
            for name, optimizer in optimizers.items():
                own = (each for each in every if vars(each).get("optimizer") is optimizer and id(each) not in inner)
                for number, each in enumerate(sorted(own, key=_description)):
                    self._found[key := f"{name} {number} {type(each).__name__}"] = weakref.ref(each)
                    self.first_rates.setdefault(key, [_first_rate(group) for group in optimizer.param_groups])
        found = {key: reference() for key, reference in self._found.items()}
        return {key: each for key, each in found.items() if each and not any(each is other for other in followed)}


class Start(msgspec.Struct):
    """The schedulers of the worker that began an epoch."""

    positions: dict[str, int]
    plateaus: dict[str, tuple[dict[str, Any], list[float]]]  # each one's state, and its rates over its first ones


class Cadence(msgspec.Struct):
    """After an epoch's `first` batches, the script steps its optimizer once in `every`."""

    first: int
    every: int
    steps: dict[str, tuple[int, int]]  # of each scheduler: in the first batches, and in each later span

    def before(self, key: str, batch: int) -> int:
        """How often one process would have stepped a scheduler before that batch of the epoch."""
        at_first, later = self.steps.get(key, (0, 0))
        if batch < self.first:
            return batch * at_first // self.first
        return at_first + (batch - self.first) * later // self.every


class Schedulers:
    """Those of one loop."""

    def __init__(self, found: Mapping[str, Any], first_rates: Mapping[str, list[float]]) -> None:
        self._plateaus = {key: each for key, each in found.items() if isinstance(each, ReduceLROnPlateau)}
        self.all = {key: each for key, each in found.items() if key not in self._plateaus}
        self._first_rates = first_rates
        self.cadence: Cadence | None = None
        self._at_start = self._last = self._positions()
        self._saved: list[tuple[int, Saved]] = []  # as they were before some batches, to go back to
        self._batch = -1  # the last that this worker had
        self._has_skipped = False  # any batch
        self._count = 0  # of its own batches
        self._marks = [(0, self._at_start)]  # that count and the positions, at the start and after its first steps
        self._still = dict.fromkeys(self.all, 0)
        self._irregular: LRScheduler | None = None

    def _positions(self) -> dict[str, int]:
        return {key: position_of(each) for key, each in self.all.items()}

    def plateau_steps(self) -> list[int]:
        return [each.last_epoch for each in self._plateaus.values()]

    def start(self) -> Start:
        plateaus = {}
        for key, each in self._plateaus.items():
            pairs = zip(each.optimizer.param_groups, self._first_rates[key], strict=False)
            rates = [float(group["lr"]) / first for group, first in pairs]
            plateaus[key] = {name: float(getattr(each, name)) for name in _PLATEAU}, rates
        return Start(self._positions(), plateaus)

    def begin_at(self, start: Start) -> None:
        """A worker that has come late has shown `ReduceLROnPlateau` the same model in epoch after epoch."""
        ours = self.start()
        for key, (state, rates) in start.plateaus.items():
            if (each := self._plateaus.get(key)) and ours.plateaus[key] != (state, rates):
                vars(each).update({name: value if name == "best" else int(value) for name, value in state.items()})
                for group, first, rate in zip(each.optimizer.param_groups, self._first_rates[key], rates, strict=False):
                    group["lr"] = first * rate
        self._advance(start.positions)
        self._last = self._positions()  # further on, if the script has loaded its own from the middle of the epoch
        self._at_start = {key: start.positions.get(key, own) for key, own in self._last.items()}
        self._marks = [(0, self._last)]
        self._saved = [(0, Saved(list(self.all.values())))]

    def _advance(self, positions: Mapping[str, int]) -> None:
        # Most schedulers compute each rate from the one before, so setting last_epoch would not do.
        left = {key: min(positions.get(key, 0), _end_of(each)) - position_of(each) for key, each in self.all.items()}
        for step in range(max(left.values(), default=0)):
            for key, each in self.all.items():
                if step < left[key]:
                    mark_stepped(each.optimizer)
                    each.step()

    def move_to(self, batch: int, is_last: bool = False, is_end: bool = False) -> None:
        """Before that batch of the epoch, or at its end. A worker that has every batch is left alone."""
        self._has_skipped |= batch != self._batch + 1
        if self._has_skipped and self.cadence and self.all:
            if self._irregular:
                raise HogwildError(
                    f"the script steps its {type(self._irregular).__name__} neither after each batch nor after each"
                    " epoch, so workers that share the batches cannot agree on the rate. Join schedulers with"
                    " SequentialLR, set the rate from the step's number, or give the scheduler to follow()"
                )
            if (batch <= self._batch or ((is_last or is_end) and self._is_past(batch, is_end))) and self._saved:
                self._saved = [each for each in self._saved if each[0] <= batch]
                self._saved[-1][1].restore()
            self._advance({key: self._at_start[key] + self.cadence.before(key, batch) for key in self.all})
            if not is_end:
                self._leave_room_for_a_step()
            self._last = self._positions()
            if self._saved and batch >= self._saved[-1][0] + _SAVED_EVERY:
                self._saved = [self._saved[0], *self._saved[1:][-3:], (batch, Saved(list(self.all.values())))]
        self._batch = batch

    def _is_past(self, batch: int, is_end: bool) -> bool:
        """A step on the epoch's last batches may be this worker's second in what is one step for one process."""
        assert self.cadence
        batch += -batch % self.cadence.every if is_end else 0
        return any(
            now > self._at_start[key] + self.cadence.before(key, batch) for key, now in self._positions().items()
        )

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        saved = Saved(list(self.all.values()))
        try:
            self._leave_room_for_a_step()
            yield
        finally:
            saved.restore()

    def _leave_room_for_a_step(self) -> None:
        """Several workers may make a few more steps than one process, as on an epoch's leftover batches."""
        for each in self.all.values():
            if position_of(each) >= _end_of(each):
                each.last_epoch = _end_of(each) - 1

    @property
    def have_moved(self) -> bool:
        """Since the last batch was given."""
        return self._positions() != self._last

    def note_batch(self, has_stepped: bool) -> None:
        """After the script is done with one."""
        last, self._last, self._count = self._last, self._positions(), self._count + 1
        if self.cadence is None:
            if has_stepped:
                self._marks.append((self._count, self._last))
            stands_still = self._marks[1:] and self._last == self._marks[0][1]
            repeats = len(self._marks) > 2 and self._span(-1) == self._span(-2)
            if stands_still or repeats or self._count >= _MOST_WATCHED:
                self.settle_cadence()
            return
        for key, each in self.all.items():
            has_moved, is_for_batches = self._last[key] != last[key], self.cadence.steps.get(key, (0, 0))[1] > 0
            self._still[key] = 0 if has_moved else self._still[key] + has_stepped
            if self._still[key] > _MOST_STILL if is_for_batches else has_moved:
                self._irregular = each

    def _span(self, mark: int) -> tuple[int, dict[str, int]]:
        """The batches before a mark since the one before, and each scheduler's steps in those."""
        (before, then), (count, now) = self._marks[mark - 1], self._marks[mark]
        return count - before, {key: now[key] - then[key] for key in now}

    @property
    def is_watching(self) -> bool:
        return self.cadence is None and self._count > 0

    def settle_cadence(self) -> None:
        """From as much as it has seen."""
        if self.is_watching:
            self._marks += [] if self._marks[1:] else [(self._count, self._last)]
            (first, then), (every, later) = self._marks[-1], self._span(-1)
            steps = {key: (then[key] - self._at_start[key], later[key]) for key in self.all}
            self.cadence = Cadence(first, every, steps)
