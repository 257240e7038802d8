"""What `share` is given: the order of its batches in an epoch, and the loading of only some."""

import contextlib
import copy
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Subset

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
    """A sample of its integers and strings. Of floats it has only their order, since machines round differently."""
    if isinstance(item, Tensor | np.ndarray | np.generic):
        if getattr(item, "is_nested", False) or getattr(item, "layout", torch.strided) is not torch.strided:
            return None
        item, depth = (flat := item.reshape(-1))[:: len(flat) // _COMPARED + 1].tolist(), 1
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, list | tuple | range) and depth:
        sample = item[:: len(item) // _COMPARED + 1]
        floats = [each for each in sample if isinstance(each, float)]
        return [_summary(each, depth - 1) for each in sample], list(map(operator.lt, floats, floats[1:]))
    return int(item) if isinstance(item, int) else item if isinstance(item, str) else None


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

    @property
    def numbers(self) -> tuple[int, int, int] | None:
        return (self.data.start, self.data.stop, self.data.step) if isinstance(self.data, range) else None

    def resume(self, numbers: tuple[int, int, int] | None) -> None:
        """A script that resumes from its own file shares only the rest of the job's range."""
        whole = range(*numbers or (0,))
        if isinstance(self.data, range) and whole[len(whole) - len(self.data) :] == self.data:
            self.data = whole

    def order(self, states: list[bytes] | None) -> Order:
        order = Order()
        order.digest = _digest(_summary(self.data))
        return order

    def load(self, keys: Iterable[Any]) -> Iterator[Any]:
        return (self.data[key] for key in keys)

    def samples(self, key: int) -> int:
        """In that batch. A range may give the batches' starts. One if that is not known without loading it."""
        if isinstance(data := self.data, range):
            return len(range(data[key], data.stop, 1 if data.step > 0 else -1)[: abs(data.step)])
        return (operator.length_hint(data[key]) or 1) if isinstance(data, list | tuple) else 1


class _Keys:
    """A sampler that can be given other keys for each loop."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


def _draws_one_permutation(sampler: object) -> TypeGuard[RandomSampler]:
    if type(sampler) is not RandomSampler:
        return False
    return sampler.generator is not None and not sampler.replacement and len(sampler) == len(sampler.data_source)


class _Drawn(Order):
    """With the `states` that another worker drew from, it leaves this one's global generators as they were."""

    def __init__(self, loader: DataLoader[Any], generators: Sequence[Any], states: list[bytes] | None) -> None:
        self._generators, self._states = generators, states
        self._draws: Iterator[Any] = itertools.chain.from_iterable([index_sampler(loader)])
        self.keys: list[Any] = []
        # torch's shuffling draws from its generator again as it ends, which it never does in a loop that breaks.
        sampler = loader.sampler
        self._own = [sampler.generator] if _draws_one_permutation(sampler) else []
        with self._drawing():
            self._draw(1)
            at_first = randomness.states_of(self._own)
            self._draw(_DRAWN_AT_ONCE)
        self._at_end = randomness.states_of(self._own)
        randomness.set_states(self._own, at_first)

    def finish(self) -> None:
        randomness.set_states(self._own, self._at_end)

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        own = randomness.states_of(GLOBAL) if self._states else []
        try:
            randomness.set_states(self._generators, self._states or ())
            yield
            self._states = randomness.states_of(self._generators)
        finally:
            randomness.set_states(GLOBAL, own)

    def _draw(self, count: int) -> None:
        drawn = itertools.islice(self._draws, count)
        self.keys += (list(key) if type(key) is list else key for key in drawn)  # a sampler may reuse its list

    def key(self, position: int) -> Any:
        while position >= (before := len(self.keys)):
            with self._drawing():
                self._draw(_DRAWN_AT_ONCE)
            if len(self.keys) == before:
                raise HogwildError(
                    f"this sampler gave {len(self.keys):,} batches, which is fewer than its len(). share() needs the"
                    " two to agree"
                )
        return self.keys[position]


def samplers_of(loader: object) -> list[Any]:
    """Its own and its batch sampler's, which are usually one."""
    samplers = getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return list({id(each): each for each in samplers if each is not None}.values())


def distributed_samplers(loader: object) -> list[DistributedSampler[Any]]:
    return [each for each in samplers_of(loader) if isinstance(each, DistributedSampler)]


def is_split_by_rank(loader: object) -> bool:
    return any(each.num_replicas > 1 for each in distributed_samplers(loader))


def generators_of(loader: object) -> list[Any]:
    """All that its order may be drawn from."""
    own = [loader.generator, *randomness.generators_in(index_sampler(loader))] if isinstance(loader, DataLoader) else []
    return [*GLOBAL, *{id(each): each for each in own if each is not None}.values()]


class Loaded:
    numbers = None

    def __init__(self, data: DataLoader[Any]) -> None:
        if is_split_by_rank(data):
            raise ValueError("share() divides the data itself. Remove the DistributedSampler, and pass shuffle=True")
        self.data, self._keys, self.generators = data, _Keys(), generators_of(data)
        self._loader = copy.copy(data)
        forget_iterator(self._loader)
        vars(self._loader)["sampler" if data.batch_sampler is None else "batch_sampler"] = self._keys
        self._loader.in_order = True

    def order(self, states: list[bytes] | None) -> Order:
        order, dataset, subsets = _Drawn(self.data, self.generators, states), self.data.dataset, []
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

    def samples(self, key: Any) -> int:
        return operator.length_hint(key) or 1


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
