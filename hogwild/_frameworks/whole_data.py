"""One loader for all of a job's training data, from those that the script has given its framework."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Sampler, SequentialSampler

from hogwild._frameworks.patching import nothing
from hogwild.worker import job
from hogwild.worker.share.data import distributed_samplers, generators_of, is_split_by_rank, samplers_of
from hogwild.worker.share.randomness import GLOBAL
from hogwild.worker.torch_internals import batch_fetcher, draw_base_seed, forget_iterator, index_sampler


def can_be_shared(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Not a stream, whose batches have no numbers, nor one that is split or that keeps its own place."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if is_split_by_rank(loader) or hasattr(loader, "state_dict"):
        return False
    return isinstance(index_sampler(loader), Sized) and len(loader) > 0


def set_epoch(loader: object, epoch: int) -> None:
    for each in samplers_of(loader):
        getattr(each, "set_epoch", nothing)(epoch)


class _ShuffledByEpoch(RandomSampler):
    """In a DistributedSampler's order. The seed is in a generator, so that worker 0's counts for all."""

    def __init__(self, data: Sized, seed: int) -> None:
        super().__init__(data, generator=torch.Generator())
        self._seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self.generator.manual_seed(self._seed + epoch)  # type: ignore[union-attr]


def unsplit(loader: Any) -> Any:
    """A copy with all of the data, if the script has divided that among the workers with torch's own sampler."""
    here, samplers = job.current(), distributed_samplers(loader)
    if here.workers == 1 or len(samplers) != 1 or type(sampler := samplers[0]) is not DistributedSampler:
        return loader
    if (sampler.num_replicas, sampler.rank) != (here.workers, here.rank):
        return loader
    data: Any = sampler.dataset
    order = _ShuffledByEpoch(data, sampler.seed) if sampler.shuffle else SequentialSampler(data)
    forget_iterator(whole := copy.copy(loader))
    vars(whole).update(sampler=order, batch_sampler=copy.copy(loader.batch_sampler))
    if whole.batch_sampler is not None:
        whole.batch_sampler.sampler = order
    return whole


class _KeysOfEach(Sampler[tuple[Any, ...]]):
    def __init__(self, loaders: Sequence[DataLoader[Any]], length: int, cycles: bool) -> None:
        self._loaders, self._length, self._cycles = loaders, length, cycles
        own = (each for loader in loaders for each in generators_of(loader) if each not in GLOBAL)
        vars(self).update({f"generator {number}": each for number, each in enumerate(own)})  # where `share` looks

    def set_epoch(self, epoch: int) -> None:
        for each in self._loaders:
            set_epoch(each, epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """It draws all that the loaders would, so that a lone worker has their order."""
        for each in self._loaders[1:]:
            draw_base_seed(each)
        return itertools.islice(zip(*map(self._keys, self._loaders), strict=False), self._length)

    def _keys(self, loader: DataLoader[Any]) -> Iterator[Any]:
        yield from map(copy.copy, index_sampler(loader))  # a sampler may reuse its list
        while self._cycles:
            draw_base_seed(loader)
            yield from map(copy.copy, index_sampler(loader))
        yield from itertools.repeat(None)


class _BatchOfEach:
    def __init__(self, loaders: Sequence[DataLoader[Any]]) -> None:
        self._fetchers = list(map(batch_fetcher, loaders))

    def __getitem__(self, keys: Sequence[Any]) -> list[Any]:
        return [None if key is None else each.fetch(key) for each, key in zip(self._fetchers, keys, strict=True)]


def together(
    loaders: Sequence[DataLoader[Any]], length: int, cycles: bool, arrange: Callable[[list[Any]], Any]
) -> DataLoader[Any] | None:
    """Each batch has one from every loader. A shorter one `cycles`, or else gives None.

    Returns None if they load in ways of their own, which one set of processes could not follow.
    """
    if any(type(each) is not DataLoader or each.worker_init_fn for each in loaders):
        return None
    busiest = max(loaders, key=lambda each: each.num_workers)
    make = functools.partial(
        DataLoader, batch_size=None, collate_fn=arrange, generator=loaders[0].generator,
        num_workers=sum(each.num_workers for each in loaders), pin_memory=any(each.pin_memory for each in loaders),
        persistent_workers=busiest.persistent_workers, multiprocessing_context=busiest.multiprocessing_context,
    )  # fmt: skip
    return make(_BatchOfEach(loaders), sampler=_KeysOfEach(loaders, length, cycles))  # type: ignore[arg-type]
