"""A hogwild optimizer that takes the steps of a torch one, which a framework and its user go on holding."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hogwild.protocol.errors import HogwildError
from hogwild.protocol.rules import TORCH_RULES
from hogwild.worker import torch_internals
from hogwild.worker.hooks import Hook
from hogwild.worker.optim.base import SharedOptimizer
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.progress import Progress
from hogwild.worker.share.feed import Feed
from hogwild.worker.tables.source import SMALL_BYTES

_OR_LOCAL_STEPS = "Or give the strategy or the trainer local_steps=25, and hogwild.LocalSteps will wrap any optimizer"


def rule_of(optimizer: Optimizer) -> str:
    """A subclass will do, as long as it steps as torch's own class does."""
    kind = type(optimizer)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(optimizer, SharedOptimizer):
        raise ValueError(
            f"use torch.optim.{optimizer._rule} here, in place of hogwild's,"  # noqa: SLF001 (ours, but hidden)
            " and give hogwild's options to the strategy or the trainer"
        )
    known = [getattr(torch.optim, each) for each in TORCH_RULES]
    rule = next((base.__name__ for base in kind.__mro__ if base in known), "")
    if not rule:
        rules = ", ".join(sorted(TORCH_RULES))
        raise ValueError(f"hogwild has no update rule for {name}. Use one of torch.optim's {rules}. {_OR_LOCAL_STEPS}")
    if inspect.unwrap(optimizer.step) is not inspect.unwrap(getattr(torch.optim, rule).step):
        raise ValueError(
            f"this {name} has its own step(), which hogwild would leave out. Use a plain torch.optim.{rule},"
            " with register_step_pre_hook() or register_step_post_hook() for anything more. " + _OR_LOCAL_STEPS
        )
    return rule


class OptimizerAdapter(SharedOptimizer):
    """The two have the same groups and the same state, so schedulers and `state_dict()` need not know."""

    def __init__(self, original: Optimizer, module: nn.Module, keywords: Keywords) -> None:
        self.original, self._rule = original, rule_of(original)
        super().__init__(module, original.defaults, dataclasses.replace(keywords, groups=original.param_groups))
        try:
            if original.state and not self.version:
                self.load_state_dict(torch_internals.state_dict(original))
        except BaseException:
            self._close(asked=False, failed=True)
            raise
        original.state = self.state
        self._undo = torch_internals.replace_step(original, self._step_for_original)
        self._saving_hook = original.register_state_dict_post_hook(Hook(self._add_tables_for_original), prepend=True)

    def _add_tables_for_original(self, _: Optimizer, saved: dict[str, Any]) -> None:
        with self._session.call(may_interrupt=True):
            self._add_tables(saved)

    def _catch_up(self) -> None:
        """Takes anything that has been assigned to the original, or loaded into it."""
        self.param_groups = self.original.param_groups
        if self.original.state is not self._state.dict:
            self.state, self.original.state = self.original.state, self._state.dict

    def _step_for_original(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._catch_up()
        self._step()
        return loss

    unsent_steps, pushes_next_step = 0, True

    @property
    def feed(self) -> Feed:
        return self._feed

    def post_notes(self, notes: Mapping[str, str], then: Callable[[Progress], object]) -> None:
        then(self.report_progress(notes=notes))

    def share_edits(self) -> None:
        with self._session.call():
            self._catch_up()
            self._update_structure()
            if self._policy.begun and not self._window.calls:
                edited, loaded = self._replica.bases.edited(), self._replica.loads.tensors
                if own := {local: rows for local, rows in edited.items() if not (local in loaded or local.spec.buffer)}:
                    self._replica.share(own)

    def settle_edits(self, are_the_jobs: bool) -> None:
        """Shares all that the script has changed since the last step, or else gives it up."""
        with self._session.call():
            self._catch_up()
            self._update_structure()
            replica = self._replica
            if self._window.calls or not replica.client.version:
                return
            if pruned := self._policy.new_pruning():
                self._policy.share_pruning(pruned)
            if are_the_jobs:
                replica.remote.share_loads()
                if edited := replica.bases.edited():
                    replica.share(edited)
            else:
                replica.remote.discard(replica.remote.loaded())
                replica.discard_edits(replica.bases.all_edited(replica.synced()))
                replica.pull()

    def take_latest_weights(self, again: bool) -> None:
        """A step leaves them, so there is work only `again`, after waiting for the others."""
        if again:
            self._catch_up()
            with self._session.call():
                self._update_structure()
                self._replica.pull()

    def hand_back(self, failed: bool) -> None:
        """Closes, and leaves the original as if it had taken all the steps itself."""
        try:
            with contextlib.suppress(HogwildError) if failed else contextlib.nullcontext():
                self._catch_up()
                if failed:
                    self._replica.client.shorten_timeout()
                try:
                    saved = self._state_dict(SMALL_BYTES)
                finally:
                    self._close(asked=not failed, failed=failed)
                groups = self.original.param_groups
                torch_internals.load_state_dict(self.original, saved)
                self.original.param_groups = groups
        finally:
            if self.original.state is self._state.dict:
                self.original.state = self._state.dict.copy()
            self._undo()
            self._saving_hook.remove()
