"""A transformers trainer's epochs, on shared steps. See `rounds`.

The trainer's own loop makes each step, as an epoch of that one step. What it does after a step is put off until the
end of the round.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers.optimization import GreedyLR

from hogwild._frameworks.bookmarks import Holders
from hogwild._frameworks.fit import Fit
from hogwild._frameworks.patching import nothing, replaced
from hogwild._frameworks.rounds import Plan, Rounds
from hogwild._frameworks.transformers_counts import Counts
from hogwild.worker.share.schedulers import Saved
from hogwild.worker.torch_internals import mark_stepped


class SharedSteps:
    def __init__(self, trainer: Any, fit: Fit, run_epoch: Callable[..., None], holders: Callable[[], Holders]) -> None:
        """`run_epoch` is the trainer's own."""
        self._trainer, self._fit, self._run_epoch, self._holders = trainer, fit, run_epoch, holders
        self._rounds = Rounds(fit, self, trainer._groups)
        self._follows_metric = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
        self._counts: Counts = trainer._counts
        self._grad_norm: Any = None
        self._rate: float | None = None
        self._was_skipped, self._random_state = False, ""

    def resume(self) -> None:
        trainer, bookmark = self._trainer, self._fit.bookmark
        if bookmark and bookmark.workers != self._fit.workers and not self._follows_metric:
            for _ in range(trainer.state.global_step):  # the stored schedule counts rounds of another size
                self._step_scheduler()
            schedule = Saved([trainer.lr_scheduler])
            self._fit.restore(self.bookmark()[2])
            schedule.restore()
        elif bookmark:
            self._fit.restore(self.bookmark()[2])

    def run_epoch(self, loader: Any, keywords: dict[str, Any]) -> None:
        trainer, self._keywords, epoch = self._trainer, keywords, keywords["epoch"]
        is_first, per_step = epoch == keywords["epochs_trained"], trainer.args.gradient_accumulation_steps
        self._ended = keywords["steps_trained_in_current_epoch"] // per_step if is_first else 0
        self._random_state = keywords["resume_from_checkpoint"] if is_first and not self._fit.bookmark else ""
        if not self._ended or self._fit.workers > 1:
            self._load_random_state()
        rounds, self._before = keywords["num_update_steps_per_epoch"], trainer.state.global_step - self._ended
        last = min(rounds, trainer.state.max_steps - self._before)
        self._rounds.run_epoch(loader, Plan(epoch, len(loader), per_step, rounds, self._ended, self._before, last))
        is_over = self._rounds.has_ended_epoch or not trainer.control.should_training_stop
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        self._log_save_evaluate()
        if is_over:
            self._rounds.end_epoch()

    def _load_random_state(self) -> None:
        """As in the trainer, an epoch that resumes in its middle does so once it has drawn its order."""
        if self._random_state:
            self._trainer._load_rng_state(self._random_state)
        self._random_state = ""

    def last_bookmark(self) -> tuple[int, dict[str, int], Holders]:
        return self._rounds.bookmark()

    # For `Rounds`.

    @property
    def wants_to_stop(self) -> bool:
        state = self._trainer.state
        return bool(self._trainer.control.should_training_stop and state.global_step < state.max_steps)

    @property
    def leaves_epoch(self) -> bool:
        return bool(self._trainer.control.should_epoch_stop)

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def train(self, batches: list[Any], is_last: bool) -> None:
        trainer, state, handler = self._trainer, self._trainer.state, self._trainer.callback_handler
        self._load_random_state()
        counted, on_pre_optimizer_step = (state.global_step, state.epoch), handler.on_pre_optimizer_step
        self._counts.before_step()

        def before_step(*args: Any, **keywords: Any) -> Any:
            self._counts.add_step()
            self._fit.notes.before_step()
            return on_pre_optimizer_step(*args, **keywords)

        def after_step(_: object, grad_norm: Any, *__: object, **___: object) -> None:
            self._grad_norm = grad_norm

        def unchanged(*_: object, **__: object) -> Any:
            return trainer.control

        one_step = {
            "train_dataloader": send_to_device(batches, trainer.args.device), "steps_in_epoch": len(batches),
            "num_update_steps_per_epoch": 1, "resume_from_checkpoint": None,
        }  # fmt: skip
        with (
            replaced(handler, on_pre_optimizer_step=before_step, on_step_end=unchanged, on_epoch_end=unchanged),
            replaced(trainer, _maybe_log_save_evaluate=after_step),
            replaced(trainer.lr_scheduler, step=nothing),
        ):
            self._run_epoch(**self._keywords | one_step)
        state.global_step, state.epoch = counted
        self._was_skipped = self._fit.workers == 1 and trainer.accelerator.optimizer_step_was_skipped

    def is_boundary(self, rounds: int) -> bool:
        args, state, step = self._trainer.args, self._trainer.state, self._before + rounds
        if args.eval_strategy == "steps" and step % state.eval_steps == 0:
            return True
        return bool(args.save_strategy == "steps" and state.save_steps > 0 and step % state.save_steps == 0)

    def end_round(self, is_late: bool) -> None:
        trainer, state, batches = self._trainer, self._trainer.state, self._keywords["steps_in_epoch"]
        self._rate = trainer._get_learning_rate()
        if not (self._was_skipped or self._follows_metric):
            self._step_scheduler()
        self._ended, self._was_skipped = self._ended + 1, False
        state.global_step += 1
        state.epoch = self._keywords["epoch"] + min(self._ended * trainer.args.gradient_accumulation_steps / batches, 1)
        self._counts.take_totals()
        trainer.control = trainer.callback_handler.on_step_end(trainer.args, state, trainer.control)
        self._log_save_evaluate()

    def save_logs(self) -> None:
        """Its callbacks write at once."""

    def bookmark(self) -> tuple[int, dict[str, int], Holders]:
        return self._trainer.state.global_step, {}, self._holders()

    def followed(self) -> Holders:
        """A metric or a callback may have changed them."""
        groups = dict, self._trainer._groups.load_common_state
        return {"the optimizer's groups": groups, "the scheduler": self._holders()["the scheduler"]}

    def _step_scheduler(self) -> None:
        mark_stepped(self._trainer.lr_scheduler.optimizer)  # this worker may have made no step yet
        self._trainer.lr_scheduler.step()

    def _log_save_evaluate(self) -> None:
        trainer, given = self._trainer, self._keywords
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, self._grad_norm, given["model"], given["trial"], given["epoch"],
            given["ignore_keys_for_eval"], given["start_time"], learning_rate=self._rate,
        )  # fmt: skip
