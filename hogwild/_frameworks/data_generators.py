"""Gives data its own states of the global random generators, so that its order is free of what the model draws."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hogwild.worker.share import randomness
from hogwild.worker.share.data import generators_of
from hogwild.worker.share.randomness import GLOBAL

STREAMS_DIFFER = (
    "the workers' `datasets` streams differ, so their batches would overlap and leave samples out. Give its shuffle()"
    " and interleave_datasets() the same seed= in every worker, do not split it by rank, and use a new folder"
)


def generators_for(loaders: Sequence[Any]) -> list[Any]:
    """All that their order may be drawn from. A stream may have its own."""
    found = [*GLOBAL]
    for each in loaders:
        found += *generators_of(each), *randomness.generators_in(getattr(each, "dataset", each))
    return list({id(each): each for each in found}.values())


def has_stream(loaders: Sequence[Any]) -> bool:
    return not all(hasattr(each, "dataset") and not isinstance(each.dataset, IterableDataset) for each in loaders)


def digest_of_stream(dataset: object) -> int:
    """Of how a `datasets` stream has been shuffled and split. That is fixed as it is made, so no seed can mend it."""
    return zlib.crc32(b"".join(_settings_in(dataset, set())))


def _settings_in(holder: object, seen: set[int]) -> Iterator[bytes]:
    """The script's own stream may wrap one."""
    if not isinstance(holder, Iterable) or id(holder) in seen:
        return
    seen.add(id(holder))
    is_library = type(holder).__module__.startswith("datasets.iterable_dataset")
    for name, value in getattr(holder, "__dict__", {}).items():
        if is_library and isinstance(value, np.random.Generator):
            yield from randomness.states_of([value])
        elif is_library and name == "_distributed" and value:
            yield repr(value).encode()
        for each in value if is_library and isinstance(value, list) else [value]:
            yield from _settings_in(each, seen)


class DataGenerators:
    """Until it is seeded, it changes nothing."""

    def __init__(self) -> None:
        self._states: list[bytes] = []

    def seed(self, generators: Sequence[Any], seeds: Iterable[int]) -> None:
        self._states = randomness.states_of(GLOBAL)
        with self.loading():
            for generator, seed in zip(generators, seeds, strict=False):
                randomness.seed(generator, seed)

    def loading(self) -> contextlib.AbstractContextManager[None]:
        return self._with_own_states() if self._states else contextlib.nullcontext()

    @contextlib.contextmanager
    def _with_own_states(self) -> Iterator[None]:
        own = randomness.states_of(GLOBAL)
        randomness.set_states(GLOBAL, self._states)
        try:
            yield
        finally:
            self._states = randomness.states_of(GLOBAL)
            randomness.set_states(GLOBAL, own)

    def batches(self, given: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.loading():
                if (batch := next(given, self)) is self:
                    return
            yield batch
