"""What `share` is given: the order of its batches in an epoch, and the loading of only some."""

import copy
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from hogwild.protocol.errors import HogwildError
from hogwild.worker.share import randomness
from hogwild.worker.share.randomness import GLOBAL
from hogwild.worker.torch_internals import forget_iterator, index_sampler

_DRAWN_AT_ONCE = 1 << 16  # batches. A sampler that draws with replacement may be far too long to draw whole
_COMPARED = 32  # items at each level of what is compared between workers

_INSTEAD = (
    "Use a dataset that has __getitem__ and __len__. Or give each worker its own part of the stream, by hogwild.rank(),"
    " and share the steps: `for step, batch in zip(opt.share(range(steps)), stream)`"
)


def _summary(item: object, depth: int = 3) -> object:
    """The integers and strings at its start. Floats may differ between machines."""
    if isinstance(item, Tensor | np.ndarray | np.generic):
        is_float = "float" in str(item.dtype) or "complex" in str(item.dtype)
        if is_float or getattr(item, "is_sparse", False) or getattr(item, "is_nested", False):
            return None
        return _summary(item.reshape(-1)[:_COMPARED].tolist(), 1)
    if isinstance(item, list | tuple | range) and depth:
        return [_summary(each, depth - 1) for each in item[:_COMPARED]]
    return item if isinstance(item, int | str) else None


def _digest(*parts: object) -> int:
    return zlib.crc32(ascii(parts).encode()) + 1


class Order:
    """The keys of an epoch's batches. A sequence's are their positions."""

    digest = 1

    def key(self, position: int) -> Any:
        return position

    def finish(self) -> None:
        """When the loop has run to its end."""


class Indexed:
    """A sequence, whose order is its own."""

    generators: Sequence[Any] = ()

    def __init__(self, data: Any) -> None:
        self.data = data
        self._at_first = list(data) if isinstance(data, list) else []

    def order(self, states: list[bytes] | None) -> Order:
        data, order = self.data, Order()
        if not isinstance(data, list | tuple | range | Tensor | np.ndarray):  # its items may be slow to load
            return order
        places = {id(item): place for place, item in enumerate(self._at_first)}
        compared = [data[position] for position in range(0, len(data), len(data) // _COMPARED + 1)]
        moved = [places.get(id(item)) for item in compared if _summary(item) is None or isinstance(item, list | tuple)]
        order.digest = _digest([_summary(item, 2) for item in compared], moved)
        return order

    def load(self, keys: Iterable[Any]) -> Iterator[Any]:
        return (self.data[key] for key in keys)


class _Keys:
    """A sampler that can be given other keys for each loop."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


class _Drawn(Order):
    """With the `states` that another worker drew from, it leaves this one's global generators as they were."""

    def __init__(self, sampler: Iterable[Any], generators: Sequence[Any], states: list[bytes] | None) -> None:
        self._generators, self._states = generators, states
        self._draws: Iterator[Any] = itertools.chain.from_iterable([sampler])
        self.keys: list[Any] = []
        self._draw(1)
        # torch's sampler draws from its generator again as it ends, which it never does in a loop that breaks.
        at_first = self._states or []
        self._draw(_DRAWN_AT_ONCE)
        randomness.set_states(generators[len(GLOBAL) :], at_first[len(GLOBAL) :])

    def finish(self) -> None:
        randomness.set_states(self._generators[len(GLOBAL) :], (self._states or [])[len(GLOBAL) :])

    def _draw(self, count: int) -> bool:
        own, before = randomness.states_of(GLOBAL) if self._states else [], len(self.keys)
        try:
            randomness.set_states(self._generators, self._states or ())
            drawn = itertools.islice(self._draws, count)
            self.keys += (list(key) if type(key) is list else key for key in drawn)  # a sampler may reuse its list
            self._states = randomness.states_of(self._generators)
        finally:
            randomness.set_states(GLOBAL, own)
        return len(self.keys) > before

    def key(self, position: int) -> Any:
        while position >= len(self.keys):
            if not self._draw(_DRAWN_AT_ONCE):
                raise HogwildError(
                    f"this sampler gave {len(self.keys):,} batches, which is fewer than its len(). share() needs the"
                    " two to agree"
                )
        return self.keys[position]


class Loaded:
    def __init__(self, data: DataLoader[Any]) -> None:
        for sampler in (data.sampler, getattr(data.batch_sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
                raise ValueError(
                    "share() divides the data itself. Remove the DistributedSampler, and pass shuffle=True"
                )
        self.data, self._keys = data, _Keys()
        own = [data.generator, *randomness.generators_in(index_sampler(data))]
        self.generators = [*GLOBAL, *{id(each): each for each in own if each is not None}.values()]
        self._loader = copy.copy(data)
        forget_iterator(self._loader)
        vars(self._loader)["sampler" if data.batch_sampler is None else "batch_sampler"] = self._keys
        self._loader.in_order = True

    def order(self, states: list[bytes] | None) -> Order:
        order, dataset, subsets = _Drawn(index_sampler(self.data), self.generators, states), self.data.dataset, []
        size = len(dataset) if hasattr(dataset, "__len__") else None
        if len(order.keys) > len(self.data):
            raise HogwildError("this sampler gives more batches than its len(). share() needs the two to agree")
        while isinstance(dataset, Subset):
            subsets.append(_summary(dataset.indices))
            dataset = dataset.dataset
        order.digest = _digest(_summary(order.keys), subsets, size)
        return order

    def load(self, keys: Iterable[Any]) -> Iterator[Any]:
        self._keys.keys = keys
        return iter(self._loader)


Source = Indexed | Loaded


def source_of(data: Any) -> Source:
    if isinstance(data.dataset if isinstance(data, DataLoader) else data, IterableDataset):
        raise ValueError(
            f"share() cannot hand out the batches of an IterableDataset, which have no numbers. {_INSTEAD}"
        )
    if isinstance(data, DataLoader):
        return Loaded(data)
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(
            f"share() takes a DataLoader, or a sequence such as range(5000), not a {type(data).__name__}. Put any"
            f" enumerate() or progress bar around share(), not inside it. {_INSTEAD}"
        )
    return Indexed(data)
