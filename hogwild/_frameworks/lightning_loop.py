"""Follows Lightning's fit loop for a worker's part in it, and puts a restarted worker back in its place."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.bookmarks import Bookmark, Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.groups import GROUPS, Groups
from hogwild._frameworks.hook_attributes import ATTRIBUTES, HookAttributes
from hogwild._frameworks.lightning_data import TrainingData
from hogwild._frameworks.lightning_metrics import BATCH_HOOKS, EpochMetrics
from hogwild._frameworks.lightning_saves import Saves, savers
from hogwild._frameworks.lightning_steps import METRICS, SharedSteps, wants_to_stop
from hogwild._frameworks.lightning_torchmetrics import GATHERINGS, HISTORY
from hogwild._frameworks.options import Options
from hogwild._frameworks.own_parts import OwnParts
from hogwild._frameworks.patching import replaced
from hogwild._frameworks.rounds import resumed_steps
from hogwild._frameworks.totals import TOTALS
from hogwild.protocol.errors import HogwildError, MismatchError
from hogwild.worker.share.schedulers import Saved
from hogwild.worker.torch_internals import mark_stepped

_BATCH_HOOKS = *BATCH_HOOKS, "forward"
_EPOCH_HOOKS = "on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end", "on_validation_end"


class Follower(Callback):
    """First among the callbacks, so that the others see the true weights."""

    _shared: SharedSteps | None
    _own: OwnParts | None

    def __init__(self, trainer: Trainer, options: Options, saves: Saves, data: TrainingData) -> None:
        self._trainer, self._saves, self._loop = trainer, saves, trainer.fit_loop.epoch_loop
        trainer.fit_loop.setup_data()
        origin, can_share = str(trainer.ckpt_path or ""), data.whole is not None
        owners = [*trainer.callbacks, *filter(None, [trainer.datamodule])]
        self._attributes = HookAttributes(trainer.lightning_module, owners, data.given, _BATCH_HOOKS, _EPOCH_HOOKS)
        condition = self._attributes.step_condition
        self._fit = fit = Fit(options, len(trainer.optimizers), origin, trainer.global_step, can_share, condition)
        self._groups = Groups(trainer.lightning_module, trainer.optimizers)
        self._data, self._training = data, False
        self._skipped: int | None = None  # the batches before its place, until it has resumed in an epoch's middle
        self._schedules: Saved | None = None  # in place of the bookmark's
        self._metrics = EpochMetrics(trainer, fit.notes.totals)
        self._shared = self._own = None
        if fit.is_shared:
            self._shared = SharedSteps(
                trainer, fit, data, self._groups, self._metrics, self._holders, self._resume_in_epoch
            )
            self._undo = self._shared.in_place_of_loops()
        else:
            self._own, self._undo = OwnParts(fit, self._holders, options.wait), contextlib.ExitStack()
            self._undo.enter_context(replaced(self._loop, on_run_start=self._start_own_epoch))
            if self._own.waits:
                end_epoch = functools.partial(self._end_own_epoch, trainer.fit_loop.on_advance_end)
                self._undo.enter_context(replaced(trainer.fit_loop, on_advance_end=end_epoch))
        self._has_failed = False

    def begin(self) -> None:
        trainer = self._trainer
        trainer.callbacks.insert(0, self)
        if bookmark := self._fit.bookmark:
            position, steps = self._shared_place(bookmark) if self._shared else (bookmark.position, bookmark.steps)
            # An epoch's hooks may add a group, and fail if it is there already. They may also reset a metric.
            later = GROUPS, GATHERINGS, HISTORY
            bookmark.restore({name: each for name, each in self._holders().items() if name not in later})
            self._go_to(position, steps)
        self._fit.join(trainer.lightning_module, trainer.optimizers, self._data.part() if self._own else None)
        if self._own:
            self._own.begin()
        trainer.should_stop |= self._fit.stopped
        self._training = True

    def _shared_place(self, bookmark: Bookmark) -> tuple[dict[str, int], int]:
        """Returns this worker's position and `global_step`, at the job's."""
        slots, per_step = int(self._trainer.num_training_batches), self._trainer.accumulate_grad_batches
        rounds, position = -(-slots // per_step), bookmark.position
        steps, ended = resumed_steps(bookmark, self._fit.workers, rounds)
        if bookmark.workers != self._fit.workers:
            position = position | {"earlier_batches": position["epoch"] * slots, "logged_step": steps}
            self._step_schedulers_again(position["epoch"], rounds, steps)
        return position | {"batch": ended * per_step if position["step"] else -1}, steps

    def _step_schedulers_again(self, epochs: int, rounds: int, steps: int) -> None:
        """Those in the bookmark have counted rounds of another size."""
        configs = self._trainer.lr_scheduler_configs
        if not any(each.interval == "step" and not each.reduce_on_plateau for each in configs):
            return
        if any(each.reduce_on_plateau for each in configs):
            raise MismatchError(
                "a schedule that follows both steps and a metric cannot move to another number of workers. Resume with"
                " the number that the run had, or start again with fresh=True"
            )
        for step in range(1, steps + 1):
            for each in configs:
                count = (step - 1) % rounds + 1 if each.interval == "step" else step / rounds
                if count % each.frequency == 0 and (each.interval == "step" or count <= epochs):
                    mark_stepped(each.scheduler.optimizer)
                    self._trainer.lightning_module.lr_scheduler_step(each.scheduler, None)
        self._schedules = Saved([each.scheduler for each in configs])

    def take_latest_weights(self, ends_epoch: int | None = None) -> None:
        trainer = self._trainer
        if self._training and self._own and not self._has_failed:
            is_in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
            is_last = (is_in_last_epoch and ends_epoch is not None) or self._is_at_max_steps()
            self._metrics.add_to_totals()
            self._own.meet(trainer.global_step, ends_epoch, is_last, wants_to_stop(trainer))
            trainer.should_stop |= self._fit.stopped
        elif self._training:
            self._fit.take_latest_weights(again=False)

    def _is_at_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    def finish(self) -> None:
        if self._training:
            self._training, trainer = False, self._trainer
            self._fit.check_optimizers(trainer.optimizers)
            if self._skipped is not None:  # it has had no epoch to run
                self._restore()
            if self._own:
                self._own.finish(trainer.global_step, wants_to_stop(trainer))
            own = trainer.global_step, self._position(-1), self._holders()
            steps, position, holders = self._shared.finish() if self._shared else own
            last: dict[str, Any] = {each.state_key: (dict, self._saves.taker(each)) for each in savers(trainer)}
            last |= {METRICS: (dict, self._shared.load_metrics)} if self._shared else {}
            self._fit.finish(steps, position, holders, trainer.should_stop, last)
            if self._shared and self._fit.rank:  # a worker that was stopped may lack the last rounds
                self._shared.set_global_step(self._fit.notes.job_steps)
            self._saves.make_sure_of_a_best(trainer, trainer.world_size > 1 and self._fit.stopped)

    def leave(self) -> None:
        self._training = False
        self._undo.close()
        self._trainer.callbacks[:] = [each for each in self._trainer.callbacks if each is not self]
        self._fit.abandon()
        self._fit.tell_of_last_changes()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._fit.check_optimizers(trainer.optimizers)
        self._attributes.check_restored()
        if self._own:
            position = self._position(self._loop.batch_progress.current.ready - 1)
            if self._data.takes_iterator:  # a step may take any number of batches
                position["fetched"] = trainer.fit_loop._data_fetcher.fetched
            self._metrics.add_to_totals()
            self._own.before_batch(trainer.global_step, position)
            trainer.should_stop |= self._fit.stopped
        self._metrics.before_batch()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        barriers.move_to((trainer.current_epoch, 0, 0))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._own and self._training and isinstance(exception, SIGTERMException):  # which comes between batches
            self._metrics.add_to_totals()
            with contextlib.suppress(HogwildError):
                self._own.post(self._fit.stopped)
        self._has_failed = True

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._shared:
            self._shared.before_optimizer_step()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.take_latest_weights(trainer.current_epoch if self._loop._num_ready_batches_reached() else None)
            if self._has_every_batch:
                self._metrics.objects.add_other_workers()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.take_latest_weights(trainer.current_epoch)
        if self._own and self._has_every_batch:
            self._metrics.add_other_workers()

    @property
    def _has_every_batch(self) -> bool:
        """Wherever it evaluates, or ends an epoch."""
        return not self._own or self._own.waits or self._fit.workers == 1

    def _end_own_epoch(self, end_in_lightning: Callable[[], None]) -> None:
        with self._metrics.at_end_of_epoch(self._fit.notes):
            end_in_lightning()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish()

    def _position(self, batch: int) -> dict[str, int]:
        """`batch` is the next one, or -1 if its epoch has not started."""
        return {
            "epoch": self._trainer.current_epoch,
            "batch": batch,
            "earlier_batches": self._loop.batch_progress.total.ready - (batch + 1),
            "logged_step": self._loop._batches_that_stepped,
        }

    def _holders(self) -> Holders:
        trainer = self._trainer
        holders: dict[str, Any] = {GROUPS: self._groups, TOTALS: self._fit.notes.totals}
        for number, config in enumerate(trainer.lr_scheduler_configs, 1):
            holders[f"scheduler {number}"] = config.scheduler
        holders |= {"the precision plugin": trainer.precision_plugin, ATTRIBUTES: self._attributes}
        holders |= {callback.state_key: callback for callback in trainer.callbacks}
        if trainer.datamodule is not None:
            holders["the data module"] = trainer.datamodule
        found = dict(self._metrics.objects.holders())
        for name, each in holders.items():
            load = self._saves.loader(each) if isinstance(each, ModelCheckpoint) else each.load_state_dict
            found[name] = each.state_dict, load
        return found

    def _restore(self) -> None:
        self._skipped, module = None, self._trainer.lightning_module
        owners = [(each, Callback) for each in self._trainer.callbacks] + [(module, LightningModule)]
        unkept = [type(each) for each, base in owners if type(each).on_load_checkpoint is not base.on_load_checkpoint]
        holders = self._shared.bookmark()[2] if self._shared else self._holders()
        self._fit.restore(holders, [f"{kind.__name__}.on_save_checkpoint()" for kind in unkept])
        if self._schedules:
            self._schedules.restore()

    def _go_to(self, position: dict[str, int], steps: int) -> None:
        """To the start of the epoch, whose hooks then run as usual. Lightning's own way repeats the epoch's data."""
        fit_loop, loop = self._trainer.fit_loop, self._loop
        for each in (fit_loop, loop, loop.val_loop):  # forgets any checkpoint that was loaded
            each.on_iteration_done()
        counts = [
            (fit_loop.epoch_progress, position["epoch"]),
            (loop.batch_progress, position["earlier_batches"]),
            (loop.automatic_optimization.optim_progress.optimizer.step, steps),
            (loop.manual_optimization.optim_step_progress, steps),
        ]
        for progress, count in counts:
            progress.reset()
            progress.increment_by(count)
        loop._batches_that_stepped = position["logged_step"]
        if position["batch"] < 0:
            return self._restore()
        self._skipped = position["batch"]
        self._fetched = position.get("fetched", self._skipped)
        return None

    def _start_own_epoch(self, fetcher: Any) -> None:
        assert self._own
        self._data.iterate(fetcher, self._own.order, self._fit.seed, None if self._skipped is None else self._fetched)
        self._resume_in_epoch()

    def _resume_in_epoch(self) -> None:
        if self._skipped is not None:
            self._loop.batch_progress.increment_by(self._skipped)
            self._restore()  # again, since the epoch's hooks have just repeated their changes
