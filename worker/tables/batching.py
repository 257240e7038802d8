"""Sending a model's lookups together: those of one forward pass, and those that were prefetched.

The caller holds the client's lock.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from hogwild.protocol.entries import as_array
from hogwild.protocol.errors import HogwildError
from hogwild.protocol.lookups import PEEK, Lookup
from hogwild.worker.client.model import ModelClient

_NO_ENTRIES = as_array(())
_MOST_PREFETCHED = 16  # for one table
_MOST_STEPS_UNUSED = 4  # after which no more pushes answer it


@dataclasses.dataclass(eq=False)
class _Prefetched:
    lookup: Lookup
    kind: int  # as it was asked for. Its ids are seen only once, however often it is read
    is_fresh: bool = False  # its values are here, and this worker has not pushed since
    steps: int = 0


class Batcher:
    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self._waiting: list[tuple[Lookup, Callable[[], None]]] = []
        self._prefetched: list[_Prefetched] = []
        self._depth = 0  # how many calls of modules that hold several tables are under way

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._prefetched or self._depth)

    @property
    def is_gathering(self) -> bool:
        return self._depth > 0

    def enter(self, *_: object) -> None:
        self._depth += 1

    def leave(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth and self._client.usable:
            with self._client.lock:
                self.send()

    def answer_at_once(self, lookup: Lookup) -> bool:
        """If that takes no message."""
        for each in self._prefetched:
            if (each.lookup.tensor, each.kind) == (lookup.tensor, lookup.kind) and each.lookup.asks_the_same_as(lookup):
                if not each.is_fresh:
                    self.send(prefetched_with=each)
                self._prefetched.remove(each)
                np.copyto(lookup.values, each.lookup.values)
                return True
        return self._client.look_up_here(lookup)

    def add(self, lookup: Lookup, then: Callable[[], None]) -> None:
        self._waiting.append((lookup, then))

    def prefetch(self, lookup: Lookup) -> None:
        earlier = [each for each in self._prefetched if each.lookup.tensor == lookup.tensor]
        if len(earlier) >= _MOST_PREFETCHED:
            self._prefetched.remove(earlier[0])
        self._prefetched.append(_Prefetched(lookup, lookup.kind))

    def send(self, prefetched_with: _Prefetched | None = None) -> None:
        """If it fails, the lookups that were waiting are never answered."""
        waiting, self._waiting = self._waiting, []
        steps = prefetched_with.steps if prefetched_with else -1
        ahead = [each for each in self._prefetched if each.steps == steps and not each.is_fresh]
        if lookups := [lookup for lookup, _ in waiting] + [each.lookup for each in ahead]:
            try:
                self._client.transfer(_NO_ENTRIES, lookups=lookups)
            except HogwildError:
                self._prefetched = [each for each in self._prefetched if each not in ahead]
                raise
        for each in ahead:
            each.lookup.kind, each.is_fresh = PEEK, True
        for _, then in waiting:
            then()

    def before_push(self) -> list[Lookup]:
        """Those that the push is to answer, with the rows as it leaves them."""
        self._depth = 0  # Ctrl-C may have cut a forward pass short
        self.send()
        self.outdate()
        for each in self._prefetched:
            each.steps += 1
        return [] if self._client.maps_the_model else [each.lookup for each in self._recent()]

    def _recent(self) -> list[_Prefetched]:
        return [each for each in self._prefetched if each.steps <= _MOST_STEPS_UNUSED]

    def after_push(self) -> None:
        """One that has answered them."""
        for each in self._recent():
            each.lookup.kind, each.is_fresh = PEEK, True

    def outdate(self) -> None:
        for each in self._prefetched:
            each.is_fresh = False
