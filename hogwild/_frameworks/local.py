"""`local_steps=`: the framework's optimizers take their own steps, under `LocalSteps`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hogwild.worker.local.settings import Settings
from hogwild.worker.local.steps import LocalSteps
from hogwild.worker.optim import lifetime
from hogwild.worker.optim.adapter import OptimizerAdapter
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.optim.progress import Progress, checked_report
from hogwild.worker.share.feed import Feed


def scripts_own_optimizers() -> list[Any]:
    """Those that are open, apart from a trainer's."""
    return [each for each in lifetime.open_optimizers() if not isinstance(each, OptimizerAdapter | LocalStepsAdapter)]


class LocalStepsAdapter(LocalSteps):
    """It stands where an `OptimizerAdapter` would, for all the optimizers at once."""

    def __init__(
        self, originals: Sequence[Optimizer], module: nn.Module, settings: Settings, keywords: Keywords
    ) -> None:
        self._has_stepped = True  # since it last took the shared weights
        self._steps_at_send, self._has_edits = 0, False  # which may be unsent
        self._open(module, originals, settings, keywords)

    def _after_step(self, optimizer: int) -> None:
        self._has_stepped = True
        super()._after_step(optimizer)

    def report_progress(self, *, notes: Mapping[str, str] | None = None) -> Progress:
        self._reports.flush()
        return self._session.report_progress({}, {}, notes or {})

    @property
    def unsent_steps(self) -> int:
        """Of all the optimizers. With several, an exchange may come in the middle of a batch."""
        return self.feed.steps - self._steps_at_send if self._exchanges.rounds.steps else 0

    def _before_step(self, optimizer: int) -> None:
        if not self._exchanges.rounds.steps:
            self._steps_at_send = self.feed.steps
        super()._before_step(optimizer)

    @property
    def pushes_next_step(self) -> bool:
        return self._exchanges.rounds.steps + 1 >= self._settings.every

    @property
    def feed(self) -> Feed:
        return self._session.feed

    def post_notes(self, notes: Mapping[str, str], then: Callable[[Progress], object]) -> None:
        """They arrive after the exchange that is under way."""
        if self._settings.overlap:
            self._reports.post(checked_report({}, {}, notes), then)
        else:
            then(self.report_progress(notes=notes))

    def share_edits(self) -> None:
        """They become part of its change, which the next exchange sends, even if no step comes before that."""
        with self._call():
            if self._policy.begun and self._replica.bases.edited():
                self._exchanges.note_edits()
                self._has_edits = self._has_stepped = True

    def settle_edits(self, are_the_jobs: bool) -> None:
        """As an `OptimizerAdapter` does."""
        self._flush()
        if not self._replica.client.version:
            return
        with self._call():
            self._update_structure()
            self._share_pruning()
            if not are_the_jobs:
                self._replica.loads.tensors.clear()
                self._exchanges.discard()
        self.share_edits()
        self._flush()

    def _flush(self) -> None:
        if self._has_edits:
            self._has_edits = False
            self.sync()
        super()._flush()

    def take_latest_weights(self, again: bool) -> None:
        """Unless `again`, only once after a step, so that weights that were then swapped for an average stay."""
        if again or self._has_stepped:
            self._catch_up(self._replica.pull, always=True)
        self._has_stepped = False

    def hand_back(self, failed: bool) -> None:
        self.__exit__(Exception if failed else None)
