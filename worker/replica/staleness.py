"""Warns when the gradients' staleness is likely to do harm that nothing is making up for."""

import warnings

from hogwild.protocol.errors import RejectedError
from hogwild.protocol.rules import Options
from hogwild.protocol.staleness import PLAIN, troubling_staleness
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.tensors import LocalTensor

_WINDOW = 8  # pushes


class StalenessAlarm:
    """It takes two windows in a row, so that a pause for an evaluation is no cause."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self.pulls = 0  # by the script, in this window
        self._pushes = self._foreign = self._stale_windows = 0
        self._windows_needed, self._warned = 2, False

    def silence(self) -> None:
        """For an optimizer that makes up for staleness by itself."""
        self._warned = True

    def check(self, pushes: int, foreign: int, groups: tuple[Options, ...]) -> None:
        """Given this worker's pushes so far, and the others' since it joined."""
        if pushes - self._pushes < _WINDOW or self._warned:
            return
        staleness = (foreign - self._foreign) / (pushes - self._pushes)
        pulls_often = 2 * self.pulls > pushes - self._pushes
        self._pushes, self._foreign, self.pulls = pushes, foreign, 0
        policy = self._client.policy
        if staleness <= 1 or not (policy == PLAIN or (policy.paced and pulls_often)):
            self._stale_windows = 0
            return
        momentum = max((max(group.momentum, group.beta1) for group in groups), default=0.0)
        troubling = troubling_staleness(momentum)
        self._stale_windows = self._stale_windows + 1 if staleness >= troubling else 0
        if self._stale_windows < self._windows_needed:
            return
        # The slower of two workers misses many pushes, but it makes too few to do harm.
        if self._client.pushing_workers() - 1 < troubling:
            self._windows_needed *= 2
            return
        self._warned = True
        warnings.warn(_PULLING if policy.paced else _STALE.format(staleness, momentum), stacklevel=2)

    def explain(self, error: RejectedError, pushes: int, foreign: int) -> None:
        """With no momentum there is no warning, since only a high rate makes staleness dangerous."""
        if self._client.policy == PLAIN and foreign > pushes // 2 > 0:
            error.add_note('If this loop is stable with one worker, give the optimizer staleness="auto".')


def warn_of_edits_ahead(edited: list[LocalTensor]) -> None:
    if edited:
        warnings.warn(
            f'{listed(edited)} changed after a step under staleness="auto", so what the edit kept or used is the'
            " look-ahead, and not the true weights. Call pull() before such an edit",
            stacklevel=2,
        )


_STALE = (
    "other workers push about {:.0f} times for each push of this one. With a momentum of {:g}, gradients that stale are"
    ' likely to cost accuracy, or to diverge. Give the optimizer staleness="auto"'
)
_PULLING = (
    'pull() before most steps undoes the look-ahead that staleness="auto" relies on, which is likely to cost accuracy.'
    " step() already refreshes the weights: pull only to evaluate or save them"
)
