"""transformers' `Trainer`, with asynchronous workers. See docs/frameworks.md."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hogwild.worker.warn import warn

try:
    import accelerate
    import transformers
    from transformers.optimization import GreedyLR
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState, TrainerState
except ModuleNotFoundError as error:
    error.add_note('hogwild.transformers needs an extra: pip install "hogwild[transformers]"')
    raise

from hogwild._frameworks import transformers_ranks
from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.bookmarks import Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.groups import Groups
from hogwild._frameworks.hook_attributes import ATTRIBUTES, HookAttributes
from hogwild._frameworks.options import OPTION_NAMES, Options
from hogwild._frameworks.own_parts import OwnParts
from hogwild._frameworks.patching import replaced
from hogwild._frameworks.rounds import resumed_steps
from hogwild._frameworks.totals import TOTALS
from hogwild._frameworks.transformers_counts import Counts
from hogwild._frameworks.transformers_data import Split
from hogwild._frameworks.transformers_steps import SharedSteps
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job

__all__ = ["Trainer"]

_STEP_HOOKS = (
    "on_step_begin", "training_step", "compute_loss", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step",
)  # fmt: skip
_ROUND_HOOKS = "on_epoch_begin", "on_step_end", "on_epoch_end"  # which run in every worker
_KEPT = ("epoch", "best_metric", "best_global_step", "best_model_checkpoint", "num_input_tokens_seen", "total_flos")


class Trainer(transformers.Trainer):
    """The workers share the batches, and the torch optimizer steps through the server.

    Beside transformers' arguments it takes the options of hogwild's optimizers, and `wait`.
    With `local_steps=N` the optimizer, of any kind, steps in the worker under `LocalSteps`.
    """

    get_train_dataloader: Callable[[], Any]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        ours = keywords.keys() & OPTION_NAMES
        self._options, self._here = Options({name: keywords.pop(name) for name in ours}), job.current()
        self._fit: Fit | None = None
        self._shared: SharedSteps | None = None
        self._own: OwnParts | None = None
        super().__init__(*args, **keywords)
        self._split = Split(self.get_train_dataloader, self.accelerator, self._here, self.args.data_seed)
        self.get_train_dataloader = self._split.make_loader  # on the instance, so before a subclass's method too

    def create_accelerator_and_postprocess(self) -> None:
        with transformers_ranks.as_one_of(self._here, self.args):
            super().create_accelerator_and_postprocess()

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * self._here.workers

    # The start.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._split.whole is not None and not self._split.is_split:
            dataloader = range(-(-len(dataloader) // self._here.workers))  # only its length is needed
        return super().set_initial_training_values(args, dataloader)

    def _inner_training_loop(self, *args: Any, **keywords: Any) -> Any:
        on_epoch_begin = self.callback_handler.on_epoch_begin

        def begin_epoch(*args: Any, **keywords: Any) -> Any:
            barriers.move_to((self._epoch, 0, 0))
            control = on_epoch_begin(*args, **keywords)
            self._undo_repeated_hooks()
            return control

        try:
            with replaced(self.callback_handler, on_epoch_begin=begin_epoch):
                return super()._inner_training_loop(*args, **keywords)
        finally:
            self._leave()

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        self._epoch, self._batch = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        self._last_save, self._ran_dry, self._has_uncounted_step = str(checkpoint or ""), False, False
        can_share = self._split.whole is not None
        owners = self, *self.callback_handler.callbacks
        self._attributes = HookAttributes(self.model, owners, self._split.loaders, _STEP_HOOKS, _ROUND_HOOKS)
        condition = self._attributes.step_condition
        self._fit = fit = Fit(self._options, 1, self._last_save, self.state.global_step, can_share, condition)
        self._check_generation(fit)
        if fit.bookmark and fit.is_shared:
            self.state.global_step, rounds = resumed_steps(fit.bookmark, fit.workers, steps_per_epoch)
            self._epoch, self._batch = fit.bookmark.position["epoch"], rounds * self.args.gradient_accumulation_steps
        elif fit.bookmark:
            self.state.global_step = fit.bookmark.steps
            self._epoch, self._batch = fit.bookmark.position["epoch"], fit.bookmark.position["batch"]
            self._batch *= not self.args.ignore_data_skip
        elif checkpoint and self._split.has_length and abs(self._epochs_beyond(steps_per_epoch)) > 0.01:
            warn(
                f"{checkpoint} was saved in epoch {self.state.epoch:.2f}, but with {self._here.workers} worker(s) its"
                f" step is in epoch {self.state.global_step / steps_per_epoch:.2f}, and training goes on from there."
                " Keep the number of workers and the batch size, or load the model alone, with from_pretrained()"
            )
        is_over = fit.stopped or (fit.bookmark and self.state.global_step >= max_steps)
        return epochs if is_over else self._epoch, self._batch

    def _undo_repeated_hooks(self) -> None:
        """A bookmark from inside an epoch has what the hooks for its start did."""
        assert self._fit
        if (bookmark := self._fit.bookmark) and bookmark.position["epoch"] == self._epoch:
            holders = self._holders()
            is_inside = bookmark.position["step"] if self._shared else bookmark.position["batch"] or not bookmark.done
            names = [ATTRIBUTES, *["the optimizer's groups"] * (bookmark.workers == self._fit.workers)]
            bookmark.restore({name: holders[name] for name in names if is_inside})

    def _epochs_beyond(self, steps_per_epoch: int) -> float:
        return float((self.state.epoch or 0) - self.state.global_step / steps_per_epoch)

    def _check_generation(self, fit: Fit) -> None:
        """TRL's online trainers repeat a batch of prompts for as long as they train on its completions."""
        batches = (getattr(self.args, "steps_per_generation", 0) or 0) * getattr(self.args, "num_iterations", 1)
        if batches and fit.workers > 1 and (self.args.gradient_accumulation_steps % batches or not fit.is_shared):
            raise ValueError(
                "several workers would generate for the same prompts. Use a Dataset, not a stream, and train on each"
                " set of completions in one step: num_iterations=1, and steps_per_generation left unset"
            )

    def _prepare_for_training(self, *args: Any, **keywords: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **keywords)
        assert self._fit
        self._groups, self._counts = Groups(self.model, [self._torch_optimizer]), Counts(self, self._fit.notes.totals)
        if self._fit.is_shared:
            self._shared = SharedSteps(self, self._fit, super()._run_epoch, self._holders)
            self._shared.resume()
        else:
            self._own = OwnParts(self._fit, self._holders, self._options.wait)
            if self._fit.bookmark:
                self._fit.restore(self._holders())
        self._fit.join(self.model, [self._torch_optimizer], self._split.part() if self._own else None)
        if self._own:
            self._own.begin()
        self._refresh_wrapper()
        return prepared

    @property
    def _torch_optimizer(self) -> torch.optim.Optimizer:
        optimizer: Any = self.optimizer
        while isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _refresh_wrapper(self) -> None:
        """With `fp16` it keeps the optimizer's `step`, and this has it look again."""
        if isinstance(wrapper := self.optimizer, accelerate.optimizer.AcceleratedOptimizer):
            wrapper.__setstate__({})

    # Bookmarks.

    def _run_epoch(self, **keywords: Any) -> None:
        self._epoch = keywords["epoch"]
        if self._shared:
            self._split.start_shared_epoch(self._epoch)
            self._shared.run_epoch(self._split.whole, keywords)
            self._epoch += 1
        else:
            self._run_own_epoch(keywords)

    def _run_own_epoch(self, keywords: dict[str, Any]) -> None:
        assert self._fit and self._own
        is_first = self._epoch == keywords["epochs_trained"]
        self._batch = keywords["steps_trained_in_current_epoch"] if is_first else 0
        if self._fit.bookmark:
            keywords["resume_from_checkpoint"] = ""  # only with None does it skip no batches
        self._is_at_end_of_data = False
        self._split.start_own_epoch(self._epoch, self._fit.seed)
        self._own.order.start_epoch(self._epoch, self._split.loaders, resumes=bool(is_first and self._fit.bookmark))
        super()._run_epoch(**keywords)
        if not self.control.should_training_stop or self._batch >= keywords["steps_in_epoch"]:
            self._own.meet(self.state.global_step, ends_epoch=self._epoch)
            self._epoch, self._batch = self._epoch + 1, 0

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint or None)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self._fit:
            self._fit.check_optimizers([self._torch_optimizer])
            self._attributes.check_restored()
        if not (self._fit and self._own) or self._is_at_end_of_data:  # it goes on asking a stream that has ended
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self._own.before_batch(self.state.global_step, self._position())
        self.control.should_training_stop |= self._fit.stopped
        batches, items = super().get_batch_samples(self._own.order.batches(epoch_iterator), num_batches, device)
        self._counts.before_step()
        self._batch, self._has_uncounted_step = self._batch + len(batches), bool(batches)
        self._is_at_end_of_data, self._ran_dry = not batches, not self._batch
        return batches, items

    def _position(self) -> dict[str, int]:
        return {"epoch": self._epoch, "batch": self._batch}

    def _holders(self) -> Holders:
        assert self._fit
        self.store_flos()
        kept: dict[str, Any] = {TOTALS: self._fit.notes.totals, "the optimizer's groups": self._groups}
        kept |= {"the scheduler": self.lr_scheduler, ATTRIBUTES: self._attributes}
        if self.accelerator.scaler:
            kept["the gradient scaler"] = self.accelerator.scaler
        holders = {name: (each.state_dict, each.load_state_dict) for name, each in kept.items()}
        holders["the trainer"] = self._own_state, self._load_own_state
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                holders[type(callback).__name__] = callback.state, functools.partial(_load_callback, callback)
        return holders

    def _take_best(self, saved: dict[str, Any]) -> None:
        """From worker 0's last bookmark."""
        for name in (name for name in _KEPT if name.startswith(("best", "epoch"))):
            setattr(self.state, name, saved[name])

    def _own_state(self) -> dict[str, Any]:
        return {name: getattr(self.state, name) for name in _KEPT} | {"last_save": self._last_save}

    def _load_own_state(self, saved: dict[str, Any]) -> None:
        self._last_save = saved.pop("last_save")
        for name, value in saved.items():
            setattr(self.state, name, value)
        if not os.path.isdir(self.state.best_model_checkpoint or "."):
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None
        if self._last_save and os.path.isfile(file := os.path.join(self._last_save, TRAINER_STATE_NAME)):
            self.state.log_history = TrainerState.load_from_json(file).log_history

    # Evaluating and saving.

    def _take_latest_weights(self) -> None:
        if self._own:
            steps = self.state.global_step
            self._own.meet(steps, is_last=steps >= self.state.max_steps, stops=self._stops_early)
        elif self._fit:
            self._fit.take_latest_weights(again=False)

    @property
    def _stops_early(self) -> bool:
        """Rather than at its last step, or since its stream has nothing."""
        is_early = self.control.should_training_stop and self.state.global_step < self.state.max_steps
        return bool(is_early and not self._ran_dry)

    def _maybe_log_save_evaluate(self, *args: Any, **keywords: Any) -> None:
        if self._own and self._has_uncounted_step:
            self._has_uncounted_step = False
            self._counts.add_step()
        if self.control.should_evaluate or self.control.should_save:
            self._take_latest_weights()
        if self._own:
            self._counts.take_totals()
        if self.control.should_log:
            self._counts.show_loss()
        if not self.args.should_save:
            needs_metric = isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
            self.control.should_evaluate &= needs_metric and not self._shared
            self.control.should_save = False
        super()._maybe_log_save_evaluate(*args, **keywords)

    def get_eval_dataloader(self, *args: Any, **keywords: Any) -> Any:
        self._take_latest_weights()  # a callback may evaluate when it likes
        return super().get_eval_dataloader(*args, **keywords)

    def get_test_dataloader(self, *args: Any, **keywords: Any) -> Any:
        self._take_latest_weights()
        return super().get_test_dataloader(*args, **keywords)

    def save_model(self, *args: Any, **keywords: Any) -> None:
        self._take_latest_weights()
        super().save_model(*args, **keywords)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        if self.args.should_save:
            super()._save_checkpoint(model, trial)
            self._last_save = os.path.join(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

    def _load_best_model(self) -> None:
        if not os.path.isdir(best := self.state.best_model_checkpoint):
            raise HogwildError(
                f"load_best_model_at_end needs {best} in every worker, and worker {self._here.rank} cannot see it. Put"
                " output_dir on a disk that all of the machines share"
            )
        super()._load_best_model()

    # The end.

    def _finalize_training(self, *args: Any, **keywords: Any) -> Any:
        assert self._fit
        stopped, best = self._fit.stopped or self._stops_early, {"the trainer": (dict, self._take_best)}
        if self._own:
            self._own.finish(self.state.global_step, stopped)
        self._counts.take_totals()
        if self._shared:
            self._fit.finish(*self._shared.last_bookmark(), stopped, best)
            self.state.global_step = self._fit.notes.job_steps  # a worker that was stopped may lack the last rounds
        else:
            self._fit.finish(self.state.global_step, self._position(), self._holders(), stopped, best)
        self._counts.take_totals()
        self._counts.show_loss()
        fit = self._fit
        self._leave()
        output = super()._finalize_training(*args, **keywords)
        fit.tell_of_last_changes()
        return output

    def _leave(self) -> None:
        if fit := self._fit:
            self._fit = self._shared = self._own = None
            fit.abandon()
            self._refresh_wrapper()


def _load_callback(callback: ExportableState, saved: dict[str, Any]) -> None:
    for name, value in saved.get("attributes", {}).items():
        setattr(callback, name, value)
