"""Makes a worker's own part of the data come in the same order again after a restart, whatever else has been drawn.

With several workers the data has random generators of its own, seeded for each epoch, which stand in for the global
ones while it loads. A lone worker must draw as it does without hogwild, so it records their states instead. Only if a
stream and the model both draw from one in an epoch do they part, since a restart cannot repeat the model's draws.
"""

import base64
import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from hogwild._frameworks.data_generators import DataGenerators, generators_for, has_stream
from hogwild._frameworks.fit import Fit
from hogwild.worker.share import randomness
from hogwild.worker.share.randomness import GLOBAL

_PREFIX = "order/"


class OwnOrder(DataGenerators):
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit
        self._unsent: dict[str, str] = {}  # for the next bookmark
        self._of_lone_stream: list[bytes] = []  # the states of the global generators, as its last load left them

    def start_epoch(self, epoch: int, loaders: Sequence[Any], resumes: bool) -> None:
        """`resumes` if that is in the middle, from a bookmark."""
        generators = generators_for(loaders)
        if self._fit.workers == 1:
            self._record_or_restore(epoch, generators, resumes)
            self._of_lone_stream, self._parted = randomness.states_of(GLOBAL) if has_stream(loaders) else [], set[int]()
        elif self._fit.data_seeds:
            self.seed(generators, [seed + epoch for seed in self._fit.data_seeds])

    def loading(self) -> contextlib.AbstractContextManager[None]:
        return self._loading_lone_stream() if self._of_lone_stream else super().loading()

    @contextlib.contextmanager
    def _loading_lone_stream(self) -> Iterator[None]:
        """The stream always goes on from its own states."""
        of_model, before = randomness.states_of(GLOBAL), self._of_lone_stream
        randomness.set_states(GLOBAL, before)
        try:
            yield
        finally:
            self._of_lone_stream = after = randomness.states_of(GLOBAL)
            for number, generator in enumerate(GLOBAL):
                if of_model[number] == before[number]:  # the model has drawn nothing, and follows the stream
                    continue
                randomness.set_states([generator], [of_model[number]])
                if after[number] != before[number] and number not in self._parted:
                    self._parted.add(number)  # or both would draw the same numbers from here on
                    randomness.seed(generator, randomness.seed_from(generator))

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
