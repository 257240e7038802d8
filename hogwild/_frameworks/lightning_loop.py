"""Follows Lightning's fit loop for a worker's part in it, and puts a restarted worker back in its place."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from hogwild._frameworks.bookmarks import Holders
from hogwild._frameworks.fit import Fit, Options
from hogwild._frameworks.groups import Groups
from hogwild._frameworks.lightning_saves import Saves

_GROUPS = "the optimizers' groups"  # an epoch's hooks may add one, and fail if it is there already


class Follower(Callback):
    """First among the callbacks, so that the others see the true weights."""

    def __init__(self, trainer: Trainer, options: Options, saves: Saves) -> None:
        self._trainer, self._saves, self._loop = trainer, saves, trainer.fit_loop.epoch_loop
        self._fit = Fit(options, len(trainer.optimizers), str(trainer.ckpt_path or ""), trainer.global_step)
        self._groups = Groups(trainer.lightning_module, trainer.optimizers)
        self._training = self._resuming = False

    def begin(self) -> None:
        trainer = self._trainer
        trainer.callbacks.insert(0, self)
        if bookmark := self._fit.bookmark:
            bookmark.restore({name: each for name, each in self._holders().items() if name != _GROUPS})
            self._go_to(bookmark.position, bookmark.steps)
        self._fit.join(trainer.lightning_module, trainer.optimizers)
        trainer.should_stop |= self._fit.stopped
        self._training = True

    def take_latest_weights(self) -> None:
        if self._training:
            trainer = self._trainer
            last_batch = self._loop._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs
            self._fit.take_latest_weights(last=not trainer.should_stop and (last_batch or self._is_at_max_steps()))

    def _is_at_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    def finish(self) -> None:
        if self._training:
            self._training, trainer = False, self._trainer
            self._fit.check_optimizers(trainer.optimizers)
            if self._resuming:  # it has had no epoch to run
                self._restore()
            self._fit.finish(trainer.global_step, self._position(-1), self._holders(), trainer.should_stop)
            self._saves.make_sure_of_a_best(trainer, trainer.world_size > 1 and self._fit.stopped)

    def leave(self) -> None:
        self._training = False
        vars(self._loop).pop("on_run_start", None)
        self._trainer.callbacks[:] = [each for each in self._trainer.callbacks if each is not self]
        self._fit.abandon()
        self._fit.tell_of_last_changes()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._fit.check_optimizers(trainer.optimizers)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._fit.note(trainer.global_step, lambda: self._position(batch_idx), self._holders)
            trainer.should_stop |= self._fit.stopped

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.take_latest_weights()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.take_latest_weights()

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
        holders: dict[str, Any] = {_GROUPS: self._groups}
        for number, config in enumerate(trainer.lr_scheduler_configs, 1):
            holders[f"scheduler {number}"] = config.scheduler
        holders["the precision plugin"] = trainer.precision_plugin
        holders |= {callback.state_key: callback for callback in trainer.callbacks}
        if trainer.datamodule is not None:
            holders["the data module"] = trainer.datamodule
        return {
            name: (
                each.state_dict,
                self._saves.loader(each) if isinstance(each, ModelCheckpoint) else each.load_state_dict,
            )
            for name, each in holders.items()
        }

    def _restore(self) -> None:
        self._resuming, module = False, self._trainer.lightning_module
        savers = [(each, Callback) for each in self._trainer.callbacks] + [(module, LightningModule)]
        unkept = [type(each) for each, base in savers if type(each).on_load_checkpoint is not base.on_load_checkpoint]
        self._fit.restore(self._holders(), [f"{kind.__name__}.on_save_checkpoint()" for kind in unkept])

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

        def skip_and_restore(data_fetcher: Any) -> None:
            del loop.on_run_start
            loop.on_run_start(data_fetcher)
            for _ in range(position["batch"]):
                next(data_fetcher, None)
            loop.batch_progress.increment_by(position["batch"])
            self._restore()  # again, since the epoch's hooks have just repeated their changes

        self._resuming, vars(loop)["on_run_start"] = True, skip_and_restore
