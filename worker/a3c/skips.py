"""What a worker could not learn from: a little of that gets a warning, and nothing else an error."""

import numpy as np

from hogwild.protocol.errors import RejectedError
from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.settings import UsageError

_MOST_IN_A_ROW = 100


class Skips:
    def __init__(self) -> None:
        self._rollouts = self._in_a_row = self._unpaid = 0
        self._cause = ""
        self._notices = Notices()

    def note_rewards(self, skipped: np.ndarray, clipped: np.ndarray) -> None:
        """Rewards that are left out of reported returns, by what the learner does with them."""
        if skipped.size:
            self._notices.once(
                "skipped",
                f"skipped a step of a rollout, because the environment gave a reward of {skipped[0]:.3g}. A reward "
                "that is NaN, infinite or absurdly large teaches nothing, and counts as 0 in its episode's return. "
                "Check how the environment computes rewards. This is said only once",
            )
        if clipped.size:
            self._notices.once(
                "clipped",
                f"the environment gave a reward of {clipped[0]:.3g}, which is clipped for learning, but counts as 0 "
                "in its episode's return. Check how the environment computes rewards",
            )

    def note_no_rewards(self, example: float) -> None:
        self._unpaid += 1
        self._lose(f"every reward was NaN, infinite or too large ({example:.3g}). Mend or rescale the rewards")

    def note_blindness(self) -> None:
        self._lose("every observed value was NaN, infinite or too large. Mend or rescale the observations")

    def note_refusal(self, error: RejectedError) -> None:
        cause = (
            f"the gradient was refused ({error}). Leave observations and rewards normalised, lower --lr, "
            "or check that your own network stays finite"
        )
        self._notices.once("gradient", f"skipped a rollout, because {cause}. This is said only once")
        self._lose(cause)

    def note_success(self, rewards: np.ndarray, skipped: np.ndarray) -> None:
        self._rollouts += 1
        self._in_a_row = 0
        self._unpaid = 0 if rewards.any() else self._unpaid + bool(skipped.any())

    def check_at_the_end(self) -> None:
        """A short run may end before patience does."""
        if self._in_a_row > self._rollouts / 2:
            raise self._error()
        if self._unpaid > self._rollouts / 2:  # judged only now, since rewards may just be rare
            raise UsageError(
                "nothing was learned from most of the run: every reward other than 0 was NaN, infinite or too large. "
                "Mend or rescale the rewards"
            )

    def _lose(self, cause: str) -> None:
        self._rollouts += 1
        self._in_a_row += 1
        self._cause = cause
        if self._in_a_row >= _MOST_IN_A_ROW:
            raise self._error()

    def _error(self) -> UsageError:
        return UsageError(f"nothing was learned from the last {self._in_a_row} rollouts: {self._cause}")
