"""`info["action_mask"]`: which actions an environment allows in answer to the observation that it came with."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.settings import UsageError
from hogwild.worker.a3c.spaces import choice_sizes

_KEY = "action_mask"


class EnvsWithMasks(SyncVectorEnv):
    """Gathers the masks as they came, by environment. Gymnasium would force all into the first one's shape and type."""

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        if (mask := env_info.get(_KEY)) is not None:
            vector_infos.setdefault(_KEY, {})[env_num] = mask
        return vector_infos


class MaskReader:
    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self._sizes = [] if isinstance(space, spaces.Box) else choice_sizes(space)
        self._width = sum(self._sizes)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._notices = Notices()

    def allowed(self, info: dict[str, Any], ended: np.ndarray) -> np.ndarray | None:
        """[environment, option], with each choice's options side by side. None if no environment gave a mask."""
        if _KEY not in info:
            return None
        if not self._sizes:
            self._notices.once("box", f'info["{_KEY}"] is ignored, because the actions are continuous')
            return None
        flags = np.ones((len(ended), self._width))
        for index, mask in info[_KEY].items():
            if not ended[index]:  # no action answers an episode's last observation
                flags[index] = self._flat(mask)
        allowed = flags == 1
        if (odd := ~allowed & (flags != 0)).any():
            raise self._error(f"holds {flags[odd][0]:g}")
        possible = np.logical_or.reduceat(allowed, self._starts, axis=1)
        if not possible.all():
            self._notices.once(
                "empty",
                f'info["{_KEY}"] allowed no action, though the episode had not ended, so any may be taken there. '
                "End the episode at that step, or allow an action that does nothing",
            )
            allowed |= ~possible.repeat(self._sizes, axis=1)
        return allowed

    def _flat(self, mask: Any) -> np.ndarray:
        if type(mask) is np.ndarray and mask.shape == (self._width,) and mask.dtype.kind in "biuf":
            return mask
        try:
            rows = _rows(mask)
        except (TypeError, ValueError):
            raise self._error(f"is {mask!r:.60}") from None
        lengths = [len(row) for row in rows]
        if lengths in (self._sizes, [self._width]):
            return np.concatenate(rows)
        if isinstance(self._space, spaces.MultiBinary) and sum(lengths) == math.prod(self._space.shape):
            return self._for_switches(np.concatenate(rows))
        raise self._error(f"has {' + '.join(map(str, lengths))} entries")

    def _for_switches(self, mask: np.ndarray) -> np.ndarray:
        if mask.dtype == bool:
            mask = 2 * mask  # whether it may be on
        if not np.isin(mask, (0, 1, 2)).all():
            raise self._error(f"is {mask!r:.60}")
        return np.stack([mask != 1, mask != 0], axis=1).ravel()

    def _error(self, found: str) -> UsageError:
        wanted = f"{self._width} flags, 1 for an allowed action and 0 for a forbidden one"
        if isinstance(self._space, spaces.MultiBinary):
            wanted = "one entry a switch: 0 for off, 1 for on and 2 for either"
        elif len(self._sizes) > 1:
            wanted += f", either flat or as a tuple with lengths {self._sizes}"
        return UsageError(
            f'info["{_KEY}"] {found}, but {self._space} needs {wanted}. Give that, or leave the key out of info'
        )


def _rows(mask: Any) -> list[np.ndarray]:
    """The innermost sequences of numbers, in order."""
    if not isinstance(mask, list | tuple):
        mask = np.asarray(mask)
        if not mask.ndim:
            raise TypeError
    if len(mask) and np.iterable(mask[0]) and not isinstance(mask[0], str):
        return [row for inner in mask for row in _rows(inner)]
    row = np.array(list(mask))
    if row.dtype.kind not in "biuf":
        raise TypeError
    return [row]
