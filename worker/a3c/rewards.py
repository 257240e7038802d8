"""Which rewards can be believed."""

import numpy as np

from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.spaces import LARGEST

_FAR = 1e4  # times the largest so far, beyond which a reward may be a glitch
_PATIENCE = 4  # rollouts with such a reward that show it to be real


class RewardScreen:
    """Passes every reward that the arithmetic can take. With `wary`, a sudden giant must first recur."""

    def __init__(self, *, wary: bool = False) -> None:
        self._wary = wary
        self._largest = 0.0
        self._doubts = 0
        self._notices = Notices()

    def believed(self, rewards: np.ndarray) -> np.ndarray:
        sizes = np.abs(rewards)
        believed = sizes < LARGEST
        if self._wary and not sizes.max() <= self._largest:  # true of a NaN too
            believed &= sizes <= self._most_believable(sizes[believed & (sizes > 0)])
            self._largest = float(sizes[believed].max(initial=self._largest))
        return believed

    def _most_believable(self, sizes: np.ndarray) -> float:
        if not sizes.size:
            return LARGEST
        usual = max(1.0, self._largest or float(np.quantile(sizes, 0.5, method="lower")))
        if sizes.max() <= _FAR * usual:
            return LARGEST
        self._doubts += 1
        if self._doubts < _PATIENCE:
            return _FAR * usual
        self._doubts = 0
        self._notices.once(
            "scale",
            f"rewards as large as {sizes.max():.3g} keep coming, so they now count, and will drown those of "
            f"{usual:.3g} or less. If they are faults, mend the environment or pass --clip-rewards",
        )
        return LARGEST
