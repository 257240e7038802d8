"""After a restore, replaces a model's dense weights with the newest copy that a returning worker offers."""

import logging
import time
from collections.abc import Mapping

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.epochs import lineage_of, new_epoch
from hogwild.protocol.messages import Offer
from hogwild.protocol.model import ArrayKey
from hogwild.protocol.rules import WEIGHTS

log = logging.getLogger("hogwild")

_GATHERING_SECONDS = 1.0  # joins wait this long after the first offer, so that all offers come before any push
_BASE_SECONDS = 300
# The lost pushes and those since the restore are added together, if either are this few. More would overshoot.
_MOST_ADDED = 64


class Recovery:
    def __init__(self, shared: SharedModel) -> None:
        self._shared = shared
        self.takes_any_lineage = False  # a new worker registered it, after the old model was lost with no checkpoint
        self._base: dict[ArrayKey, np.ndarray] = {}  # the weights as of the model's origin
        self._began_at = -np.inf

    @property
    def is_gathering(self) -> bool:
        return time.monotonic() - self._began_at < _GATHERING_SECONDS

    def tick(self) -> None:
        if time.monotonic() - self._began_at > _BASE_SECONDS:
            self._base = {}

    def consider(self, offer: Offer, copy: Mapping[ArrayKey, np.ndarray], allocator: Allocator) -> bool:
        """Returns whether it took the copy."""
        shared, words, base = self._shared, self._shared.words, self._base
        lost, since = offer.version - words[at.ORIGIN], shared.version - words[at.ORIGIN]
        related = lineage_of(offer.epoch) == lineage_of(words[at.EPOCH])
        if not (related or (self.takes_any_lineage and offer.started_by == shared.spec.started_by)):
            return False
        adds = bool(base) and 0 <= min(lost, since) <= _MOST_ADDED
        if offer.epoch == words[at.EPOCH] or words[at.PUBLISHED] or lost + offer.published <= (0 if adds else since):
            return False
        self.takes_any_lineage, self._base = False, {}
        shared.grow(allocator, (), {index for index, _ in copy})
        for key, values in copy.items():
            weights = shared.arrays[key]
            if adds and since and key in base and not shared.spec.tensors[key[0]].buffer:
                weights += values - base[key]
            else:
                weights[:] = values
            shared.mark(key[0])
        if not related:  # a new epoch makes the current workers join again
            words[at.EPOCH] = new_epoch(lineage_of(offer.epoch))
        if any(step and (index, WEIGHTS) not in copy for index, step in enumerate(shared.steps())):
            words[at.TABLES_BEHIND] += max(lost, 0)
        words[at.EXACT], words[at.ORIGIN] = False, offer.version
        shared.add(at.REVISION)
        self._base = base | {key: values.copy() for key, values in copy.items()}
        if not base:
            self._began_at = time.monotonic()
        instead = f", in place of the {since} pushes since the restore" if since and not adds else ""
        log.warning("model %r moves forward by %d pushes, to a worker's copy%s", shared.name, lost, instead)
        return True
