"""Lightning's epochs, on shared steps. See `rounds`.

Lightning counts a worker's batches as under DDP, and each round has a step's worth of those *slots*. Its own loop
trains on each batch. With several workers, what it does after a batch is put off until the end of the round.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.trainer import call

from hogwild._frameworks.bookmarks import Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.groups import GROUPS, Groups
from hogwild._frameworks.lightning_data import TrainingData
from hogwild._frameworks.lightning_metrics import EpochMetrics
from hogwild._frameworks.lightning_saves import savers
from hogwild._frameworks.lightning_torchmetrics import GATHERINGS, TORCHMETRICS
from hogwild._frameworks.patching import nothing, replaced
from hogwild._frameworks.rounds import Plan, Rounds
from hogwild._frameworks.totals import TOTALS
from hogwild.worker.torch_internals import mark_stepped

METRICS = "the metrics"
_AVERAGING: Any = getattr(callbacks, "WeightAveraging", ())  # from Lightning 2.6
_HOOK_CALLS = "_call_callback_hooks", "_call_lightning_module_hook"


class _Fetcher:
    """Has the one batch that Lightning is to train on."""

    def __init__(self, batch: Any = None, done: bool = False) -> None:
        self._batch, self.done = batch, done

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class SharedSteps:
    def __init__(
        self, trainer: Trainer, fit: Fit, data: TrainingData, groups: Groups, metrics: EpochMetrics,
        holders: Callable[[], Holders], before_batches: Callable[[], None],
    ) -> None:  # fmt: skip
        self._trainer, self._fit, self._data, self._loop = trainer, fit, data, trainer.fit_loop.epoch_loop
        self._groups, self._holders, self._before_batches = groups, holders, before_batches
        self._rounds, self._metrics = Rounds(fit, self, groups), metrics
        self._slots = self._ended = self._steps_before = 0  # `_ended` counts slots
        self._has_trained = self.leaves_epoch = False  # in this epoch

    def in_place_of_loops(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            fit_loop = self._trainer.fit_loop
            stack.enter_context(replaced(self._loop, run=self._run_epoch))
            end_epoch = functools.partial(self._end_epoch, fit_loop.on_advance_end)
            stack.enter_context(replaced(fit_loop, on_advance_end=end_epoch))
            return stack.pop_all()

    def _run_epoch(self, _: object) -> None:
        trainer, loop = self._trainer, self._loop
        loop.reset()
        self._finish_loaded_batch()
        self._before_batches()
        self._slots, self._per_step = int(trainer.num_training_batches), trainer.accumulate_grad_batches
        rounds, self._has_trained, self.leaves_epoch = -(-self._slots // self._per_step), False, False
        first = (
            rounds
            if loop.batch_progress.current.ready >= self._slots
            else loop.batch_progress.current.ready // self._per_step
        )
        self._ended, self._steps_before = min(first * self._per_step, self._slots), trainer.global_step - first
        self._earlier_batches = loop.batch_progress.total.ready - loop.batch_progress.current.ready
        last = rounds if trainer.max_steps < 0 else min(rounds, trainer.max_steps - self._steps_before)
        loader, batches = self._data.start_epoch()
        if trainer.fit_loop._skip_backward and self._fit.workers > 1:
            return self._read_all(loader)
        plan = Plan(trainer.current_epoch, batches, self._per_step, rounds, first, self._steps_before, last)
        return self._rounds.run_epoch(loader, plan)

    def _read_all(self, loader: Any) -> None:
        """StochasticWeightAveraging ends with an epoch that only measures BatchNorm's statistics."""
        self._has_trained = True
        with replaced(self._loop, _should_accumulate=lambda: True, update_lr_schedulers=nothing):
            for batch in loader:
                self._loop.advance(_Fetcher(batch))

    def _finish_loaded_batch(self) -> None:
        """A checkpoint may be from just before a validation, or from the middle of one."""
        loop, fetcher = self._loop, _Fetcher()
        if loop.restarting and not loop.done and loop._should_check_val_fx(fetcher):
            if loop.val_loop.restarted_mid_evaluation or loop.restarted_on_last:
                loop.advance(fetcher)  # which trains on nothing
                loop.on_advance_end(fetcher)
            else:
                loop.val_loop.increment_progress_to_evaluation_end()
        loop.val_loop.restarting = False
        loop.on_iteration_done()

    def _end_epoch(self, end_in_lightning: Callable[[], None]) -> None:
        with contextlib.ExitStack() as stack:
            self._metrics.add_other_workers()
            if self._rounds.is_passed:
                self._metrics.drop_logged()
                self._fit.notes.bookmarks[0].restore({METRICS: (dict, self.load_metrics)})
            if not (self._has_trained or self._fit.rank) and self._metrics.lacks_an_object:
                self._repeat_a_batch()
            stack.enter_context(self._metrics.at_end_of_epoch(self._fit.notes))
            if self._fit.rank and (self._rounds.is_late or not self._has_trained):
                stack.enter_context(self._without_metrics())
            if not self._has_trained:
                calls = {name: functools.partial(self._call_with_no_batch, getattr(call, name)) for name in _HOOK_CALLS}
                stack.enter_context(replaced(call, **calls))
            end_in_lightning()
        self._ended = 0
        self._rounds.end_epoch()

    def _call_with_no_batch(self, call_hook: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """A hook for the end of an epoch may expect the outputs of its batches.

        Worker 0 has had none only after a restart. Its hooks must run, so it then repeats one, and drops the gradient.
        """
        if not self._has_trained:
            with contextlib.suppress(Exception):
                return call_hook(*args, **keywords)
            if self._fit.rank:  # worker 0 shows any bug
                return None
            self._repeat_a_batch()
        return call_hook(*args, **keywords)

    def _repeat_a_batch(self) -> None:
        self._has_trained, batch = True, next(iter(self._data.start_epoch()[0]))
        with self._fit.feed.repeating(), self._metrics.repeating():
            self._train_in_round([batch], is_last=True)
        self._trainer._logger_connector.epoch_end_reached()

    @contextlib.contextmanager
    def _without_metrics(self) -> Iterator[None]:
        """Leaves out what goes by a metric that this worker lacks. It takes those states from worker 0."""
        update = functools.partial(_unless_by_metric, self._loop.update_lr_schedulers)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self._loop, update_lr_schedulers=update))
            if self._rounds.is_late:  # worker 0 has gone on from there, with the true metrics
                stack.callback(setattr, self._trainer, "should_stop", self._trainer.should_stop)
            for each in self._trainer.callbacks:
                if isinstance(each, EarlyStopping | ModelCheckpoint):
                    hooks = dict.fromkeys(("on_train_epoch_end", "on_validation_end", "on_train_batch_end"), nothing)
                    stack.enter_context(replaced(each, **hooks))
            yield

    def _go_to(self, slot: int, steps: int) -> None:
        """To just before that slot, and that `global_step`."""
        loop = self._loop
        for tracker, count in (
            (loop.batch_progress.current, slot),
            (loop.batch_progress.total, self._earlier_batches + slot),
        ):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count
        self.set_global_step(steps)

    def set_global_step(self, steps: int) -> None:
        counted = self._loop.automatic_optimization.optim_progress.optimizer.step.total
        counted.ready = counted.completed = steps

    def _once_a_round(self) -> list[Any]:
        """The callbacks that go by `global_step`, and need no batch."""
        return [each for each in self._trainer.callbacks if isinstance(each, _AVERAGING)] + savers(self._trainer)

    def before_optimizer_step(self) -> None:
        if self._fit.notes.totals.are_kept:
            self._metrics.add_to_totals()
            self._fit.notes.before_step()

    def _after_step(self) -> None:
        self._metrics.add_to_totals()
        self._fit.notes.after_step()

    def finish(self) -> tuple[int, dict[str, int], Holders]:
        return self._rounds.bookmark()

    # For `Rounds`.

    @property
    def wants_to_stop(self) -> bool:
        return wants_to_stop(self._trainer)

    def stop(self) -> None:
        self._trainer.should_stop = True

    def train(self, batches: list[Any], is_last: bool) -> None:
        trainer, loop, self._has_trained = self._trainer, self._loop, True
        try:
            if self._fit.workers > 1:
                return self._train_in_round(batches, is_last)
            for number, batch in enumerate(batches, 1):
                loop.advance(fetcher := _Fetcher(batch, is_last and number == len(batches)))
                if number == len(batches):
                    self._after_step()
                loop.on_advance_end(fetcher)
                self._ended += 1
                if trainer.should_stop and loop.done:
                    break
        except StopIteration:  # a hook has returned -1
            self.leaves_epoch = True
        return None

    def _train_in_round(self, batches: list[Any], is_last: bool) -> None:
        loop, steps = self._loop, self._trainer.global_step
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(loop, update_lr_schedulers=nothing))
            stack.enter_context(replaced(self._trainer._logger_connector, update_train_step_metrics=nothing))
            for each in self._once_a_round():
                stack.enter_context(replaced(each, on_train_batch_end=nothing))
            for number, batch in enumerate(batches):
                self._go_to(min(self._ended + number, self._slots - 1), steps)
                with (
                    replaced(loop, _should_accumulate=functools.partial(bool, number + 1 < len(batches))),
                    # The last round may have fewer slots than a step has batches, which then repeat a `batch_idx`.
                    replaced(loop.automatic_optimization, **{"_make_zero_grad_fn": nothing} if number else {}),
                ):
                    loop.advance(_Fetcher(batch, is_last and number + 1 == len(batches)))
        self._go_to(self._ended, steps)
        self._after_step()

    def is_boundary(self, rounds: int) -> bool:
        trainer, step = self._trainer, self._steps_before + rounds
        if any(each._every_n_train_steps and step % each._every_n_train_steps == 0 for each in savers(trainer)):
            return True
        if not (self._loop._should_check_val_epoch() and (every := trainer.val_check_batch)):
            return False
        slots = rounds * self._per_step + (self._earlier_batches if trainer.check_val_every_n_epoch is None else 0)
        return bool(slots % every < self._per_step)

    def end_round(self, is_late: bool) -> None:
        if self._fit.workers == 1 and self._has_trained:  # Lightning has ended it
            return
        with contextlib.ExitStack() as stack:
            if is_late or (self._fit.rank and not self._has_trained):
                stack.enter_context(self._without_metrics())
            if is_late:
                stack.enter_context(replaced(self._loop, _should_check_val_fx=nothing))
            for optimizer in self._trainer.optimizers:  # this worker may have made no step yet
                mark_stepped(optimizer)
            steps, end = self._trainer.global_step, min(self._ended + self._per_step, self._slots)
            self._is_validation_due = False
            for self._ended in range(self._ended + 1, end + 1):  # noqa: B020
                self._go_to(self._ended, steps + (self._ended == end))
                self._end_slot(is_in_a_step=self._ended < end)

    def _end_slot(self, is_in_a_step: bool) -> None:
        """As Lightning ends a batch."""
        trainer, loop, logs = self._trainer, self._loop, self._trainer._logger_connector
        loop.batch_progress.is_last_batch = is_last = self._ended == self._slots
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if is_last:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        for each in () if is_in_a_step else self._once_a_round():
            each.on_train_batch_end(trainer, trainer.lightning_module, None, None, self._ended - 1)
        if self._has_trained:
            logs.update_train_step_metrics()
        # The weights have the whole round by now, so a validation in its middle waits for `global_step` to say so.
        self._is_validation_due |= bool(loop._should_check_val_fx(_Fetcher()))
        with replaced(loop, _should_check_val_fx=lambda _: self._is_validation_due and not is_in_a_step):
            loop.on_advance_end(_Fetcher())

    def save_logs(self) -> None:
        for each in self._trainer.loggers:
            each.save()

    def bookmark(self) -> tuple[int, dict[str, int], Holders]:
        batches = self._loop.batch_progress.total.ready - self._ended
        position = {"earlier_batches": batches, "logged_step": self._loop._batches_that_stepped}
        holders = {**self._holders(), METRICS: (self._metrics_as_numbers, self.load_metrics)}
        return self._trainer.global_step, position, holders

    def _metrics_as_numbers(self) -> dict[str, float]:
        found = self._trainer._logger_connector._callback_metrics
        return {name: float(value) for name, value in found.items() if torch.as_tensor(value).numel() == 1}

    def load_metrics(self, saved: dict[str, float]) -> None:
        """A worker that had no batch in the last epoch lacks its training metrics."""
        self._trainer._logger_connector._callback_metrics.update(
            {name: torch.tensor(value) for name, value in saved.items()}
        )

    def followed(self) -> Holders:
        trainer = self._trainer
        names = {
            TOTALS,
            TORCHMETRICS,
            GATHERINGS,
            *(each.state_key for each in trainer.callbacks if isinstance(each, EarlyStopping)),
        }
        names.update(f"scheduler {number + 1}" for number in range(len(trainer.lr_scheduler_configs)))
        holders = {name: each for name, each in self.bookmark()[2].items() if name in names}
        return holders | {GROUPS: (dict, self._groups.load_common_state)}


def wants_to_stop(trainer: Trainer) -> bool:
    return bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def _unless_by_metric(update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
    if not update_plateau_schedulers:
        update(interval, update_plateau_schedulers=False)
