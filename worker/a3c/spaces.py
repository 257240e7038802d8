"""Which spaces are supported, and how observations become the arrays that a network reads."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.settings import UsageError

LARGEST = 2.0**60  # about 1e18. A number this large counts as infinite, since float32 can hardly hold its square
_LARGEST_MEANT_BOUND = 1e6
_SMALLEST_IMAGE_SIDE = 5


def check_action_space(space: spaces.Space) -> None:
    continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
    if not continuous and not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UsageError(
            f"the action space {space} is not supported: wrap the environment in a gymnasium.ActionWrapper "
            "that offers Discrete, MultiDiscrete, MultiBinary or a Box of floats"
        )


def choice_sizes(space: Any) -> list[int]:
    """The number of options in each entry of a Discrete, MultiDiscrete or MultiBinary."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


class Part:
    """One array of an observation, as float32: an image, channels first, or a flat vector."""

    def __init__(self, path: tuple[str | int, ...], space: spaces.Space) -> None:
        self.path, self.space = path, space
        self.name = "/".join(map(str, path))
        self.label = f"the observation's {self.name!r}" if path else "an observation"
        self.image_axes = _image_axes(space)
        self.categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
        self.largest_bound = _largest_bound(space)
        self.has_had_faults = False
        self._notices = Notices()
        # Not a sample, which overflows between the largest floats.
        example = np.zeros((1, *(space.shape or ())), space.dtype) + getattr(space, "start", 0)
        self.shape = self._convert(example).shape[1:]

    def read(self, observations: Any) -> np.ndarray:
        """This part of a batch of observations. Infinities become ±LARGEST, and NaNs stay."""
        for key in self.path:
            observations = observations[key]
        wide = observations.itemsize > 1 and not self.categorical
        if wide and not float(np.abs(observations).max(initial=0)) < LARGEST:
            observations = self._capped(observations.astype(np.float64))
        return self._convert(observations)

    def _capped(self, batch: np.ndarray) -> np.ndarray:
        self.has_had_faults = True
        where = np.argwhere(~(np.abs(batch) < LARGEST))[0].tolist()
        self._notices.once(
            "fault",
            f"{self.label} held {batch[tuple(where)]:.3g} at {where[1:]}. A NaN is read as an average value, and "
            "anything beyond ±1e18 as off the scale. If that is not what it means, mend or rescale that sensor",
        )
        return batch.clip(-LARGEST, LARGEST)

    def _convert(self, batch: np.ndarray) -> np.ndarray:
        if self.categorical:
            return _one_hot(batch, self.space)
        values = batch.astype(np.float32)
        if self.is_bytes:
            values *= 1 / 255
        if self.image_axes is None:
            return values.reshape(len(batch), -1)
        values = np.moveaxis(values, self.image_axes, (-2, -1))
        return values.reshape(len(batch), -1, *values.shape[-2:])


def observation_parts(space: spaces.Space, path: tuple[str | int, ...] = ()) -> Iterator[Part]:
    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            yield from observation_parts(inner, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space):
            yield from observation_parts(inner, (*path, index))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield Part(path, space)
    else:
        where = f" (at {'/'.join(map(str, path))!r})" if path else ""
        raise UsageError(
            f"{type(space).__name__} observations{where} are not supported: wrap the environment in a "
            "gymnasium.ObservationWrapper that drops them or turns them into a Box"
        )


def _largest_bound(space: spaces.Space) -> float:
    """Of those that describe the readings, and do not just stand for "none"."""
    bounds = np.abs(np.array([space.low, space.high] if isinstance(space, spaces.Box) else [], np.float64))
    return float(bounds[bounds < _LARGEST_MEANT_BOUND].max(initial=0))


def _image_axes(space: spaces.Space) -> tuple[int, int] | None:
    """The axes of height and width, counted from the end, if the space holds images."""
    if not isinstance(space, spaces.Box) or len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return None
    channels_last = len(space.shape) > 2 and space.shape[-1] < min(space.shape[-3:-1])
    axes = (-3, -2) if channels_last else (-2, -1)
    return axes if min(space.shape[axis] for axis in axes) >= _SMALLEST_IMAGE_SIDE else None


def _one_hot(batch: np.ndarray, space: Any) -> np.ndarray:
    sizes = np.array(choice_sizes(space))
    columns = (batch - space.start).reshape(len(batch), -1) + np.cumsum(sizes) - sizes
    encoded = np.zeros((len(batch), sizes.sum()), np.float32)
    np.put_along_axis(encoded, columns, 1, axis=1)
    return encoded
