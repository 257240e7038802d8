"""`local_steps=`: the framework's optimizers take their own steps, under `LocalSteps`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hogwild.worker.local.settings import Settings
from hogwild.worker.local.steps import LocalSteps
from hogwild.worker.optim.progress import Progress, checked_report


class LocalTwin(LocalSteps):
    """It stands where a `Twin` would, for all the optimizers at once."""

    def __init__(
        self, originals: Sequence[Optimizer], module: nn.Module, settings: Settings, options: Mapping[str, Any],
        started_by: str, quiet: bool,
    ) -> None:  # fmt: skip
        self._started_by, self._is_quiet = started_by, quiet
        self._pulled_at = -1  # its count of steps then
        super().__init__(module, originals, **dataclasses.asdict(settings), **options)

    def report_progress(self, *, notes: Mapping[str, str] | None = None) -> Progress:
        self._dispatches.flush()
        return self._outer.report_progress(notes=notes)

    @property
    def has_unsent_steps(self) -> bool:
        return self._rounds.steps > 0

    def post_notes(self, notes: Mapping[str, str], then: Callable[[Progress], object]) -> None:
        """They arrive after the exchange that is under way."""
        if self._settings.overlap:
            self._dispatches.post(checked_report({}, {}, notes), then)
        else:
            then(self.report_progress(notes=notes))

    def take_true_weights(self, alone: bool, again: bool) -> None:
        """Unless `again`, only once after a step, so that weights that were then swapped for an average stay."""
        if again or self._pulled_at != self._changes.steps:
            self.pull()
        self._pulled_at = self._changes.steps

    def hand_back(self, failed: bool) -> None:
        self.__exit__(Exception if failed else None)
