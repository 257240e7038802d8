"""Gives data its own states of the global random generators, so that its order is free of what the model draws."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hogwild.worker.share import randomness
from hogwild.worker.share.data import generators_of
from hogwild.worker.share.randomness import GLOBAL


def generators_for(loaders: Sequence[Any]) -> list[Any]:
    """All that their order may be drawn from. A stream may have its own."""
    found = [*GLOBAL]
    for each in loaders:
        found += *generators_of(each), *randomness.generators_in(getattr(each, "dataset", each))
    return list({id(each): each for each in found}.values())


class DataGenerators:
    """Until it is seeded, it changes nothing."""

    def __init__(self) -> None:
        self._states: list[bytes] = []

    def seed(self, generators: Sequence[Any], seeds: Iterable[int]) -> None:
        self._states = randomness.states_of(GLOBAL)
        with self.loading():
            for generator, seed in zip(generators, seeds, strict=False):
                randomness.seed(generator, seed)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        if not self._states:
            yield
            return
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
