"""Makes a transformers trainer's loss, tokens and operations the whole job's."""

import collections
import math
from typing import Any

from hogwild._frameworks.totals import Totals


class Counts:
    def __init__(self, trainer: Any, totals: Totals) -> None:
        self._trainer, self._totals = trainer, totals
        self._unlogged, self._mean_loss = collections.Counter[str](), 0.0
        self.before_step()

    def before_step(self) -> None:
        self._tokens, self._flos = self._trainer.state.num_input_tokens_seen, self._trainer.current_flos

    def add_step(self) -> None:
        """Moves what the trainer has counted since `before_step` to the totals."""
        trainer, state = self._trainer, self._trainer.state
        loss = trainer._tr_loss.item()
        added = {"tokens": state.num_input_tokens_seen - self._tokens, "flos": trainer.current_flos - self._flos}
        self._totals.add(added | ({"loss": loss, "losses": 1} if math.isfinite(loss) else {}))
        state.num_input_tokens_seen, trainer.current_flos = self._tokens, self._flos
        trainer._tr_loss.zero_()

    def take_totals(self) -> None:
        self._unlogged.update(added := self._totals.take())
        self._trainer.state.num_input_tokens_seen += int(added.get("tokens", 0))
        self._trainer.current_flos += added.get("flos", 0)

    def show_loss(self) -> None:
        """The trainer takes it for a sum over its steps. The last mean stands if it had the steps of this span too."""
        trainer = self._trainer
        if self._unlogged["losses"]:
            self._mean_loss = self._unlogged["loss"] / self._unlogged["losses"]
        self._unlogged.clear()
        trainer._tr_loss.fill_(self._mean_loss * (trainer.state.global_step - trainer._globalstep_last_logged))
