"""Makes a worker's own part of the data come in the same order again after a restart, whatever else has been drawn.

With several workers the data has random generators of its own, seeded for each epoch, which stand in for the global
ones while it loads. A lone worker must draw as it does without hogwild, so it records their states instead.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

from hogwild._frameworks.data_generators import DataGenerators
from hogwild._frameworks.fit import Fit
from hogwild.worker.share import randomness

_PREFIX = "order/"


class OwnOrder(DataGenerators):
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit
        self._unsent: dict[str, str] = {}  # for the next bookmark

    def start_epoch(self, epoch: int, generators: Sequence[Any], resumes: bool) -> None:
        """`resumes` if that is in the middle, from a bookmark."""
        if self._fit.workers == 1:
            self._record_or_restore(epoch, generators, resumes)
        elif self._fit.data_seeds:
            self.seed(generators, [seed + epoch for seed in self._fit.data_seeds])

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
