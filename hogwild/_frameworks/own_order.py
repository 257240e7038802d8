"""Makes a worker's own part of the data come in the same order again after a restart, whatever else has been drawn.

With several workers the data has random generators of its own, seeded for each epoch, which stand in for the global
ones while it loads. A lone worker must draw as it does without hogwild, so it records their states instead.
"""

import base64
import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from hogwild._frameworks.fit import Fit
from hogwild.worker.share import randomness
from hogwild.worker.share.data import generators_of
from hogwild.worker.share.randomness import GLOBAL

_PREFIX = "order/"


def generators_for(loaders: Sequence[Any]) -> list[Any]:
    """All that their order may be drawn from. A stream may have its own."""
    found = [*GLOBAL]
    for each in loaders:
        found += *generators_of(each), *randomness.generators_in(getattr(each, "dataset", each))
    return list({id(each): each for each in found}.values())


class OwnOrder:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._states: list[bytes] = []  # of the global generators, for the data, while it is not loading
        self._unsent: dict[str, str] = {}  # for the next bookmark

    def start_epoch(self, epoch: int, generators: Sequence[Any], resumes: bool) -> None:
        """`resumes` if that is in the middle, from a bookmark."""
        if self._fit.workers == 1:
            return self._record_or_restore(epoch, generators, resumes)
        if seeds := self._fit.data_seeds:
            own = randomness.states_of(GLOBAL)
            for generator, seed in zip(generators, seeds, strict=False):
                randomness.seed(generator, seed + epoch)
            self._states = randomness.states_of(GLOBAL)
            randomness.set_states(GLOBAL, own)
        return None

    def _record_or_restore(self, epoch: int, generators: Sequence[Any], resumes: bool) -> None:
        names = [f"{_PREFIX}{number}" for number in range(len(generators))]
        stored = [self._fit.notes.texts.get(name, "").partition(" ") for name in names]
        if resumes and all(when == str(epoch) for when, _, _ in stored):
            randomness.set_states(generators, [zlib.decompress(base64.b64decode(text)) for _, _, text in stored])
        texts = (base64.b64encode(zlib.compress(each, 1)).decode() for each in randomness.states_of(generators))
        self._unsent = {name: f"{epoch} {text}" for name, text in zip(names, texts, strict=True)}

    def take_notes(self) -> dict[str, str]:
        notes, self._unsent = self._unsent, {}
        return notes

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
