"""A transformers trainer's data: whole, for sharing, and split among the workers as accelerate splits it under DDP.

The trainer and the script count steps by the split one. It is trained on only if the whole one cannot be shared.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter, SeedableRandomSampler, get_sampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from transformers.trainer_utils import has_length

from hogwild._frameworks.accelerate_streams import own_part
from hogwild._frameworks.data_generators import digest_of_stream, generators_for
from hogwild._frameworks.fit import Part
from hogwild._frameworks.patching import nothing, replaced
from hogwild._frameworks.whole_data import can_be_shared, unsplit
from hogwild.worker.job import Job
from hogwild.worker.warn import warn


class Split:
    def __init__(
        self, make: Callable[[], DataLoader[Any]], accelerator: Accelerator, here: Job, seed: int | None
    ) -> None:
        self._make, self._accelerator, self._here, self._data_seed = make, accelerator, here, seed
        self.whole: DataLoader[Any] | None = None  # if it can be shared
        self.is_split = False
        self._loader: Any = None

    def make_loader(self) -> DataLoader[Any]:
        self._given: Any = None
        self._seed = torch.initial_seed() if self._data_seed is None else self._data_seed
        with replaced(self._accelerator, prepare_data_loader=self._prepare):
            loader = self._make()
        if isinstance(shard := getattr(loader, "batch_sampler", None), BatchSamplerShard):
            # The trainer undoes this for a sampler that it takes to have split the data itself.
            shard.num_processes, shard.process_index = self._here.workers, self._here.rank
        self.is_split = self._given is not None and isinstance(loader, DataLoaderAdapter)
        whole, self._loader = self._given if self.is_split else unsplit(loader), loader
        self.is_split |= whole is not loader
        splits_batches = self._accelerator.split_batches and self._here.workers > 1
        self.whole = whole if can_be_shared(whole) and not splits_batches else None
        is_own = isinstance(getattr(loader, "sampler", None), DistributedSampler)
        if self._here.workers > 1 and not (self._given is not None or self.whole is not None or is_own):
            warn(
                "the training data is not split, so every worker may draw the same batches. Have"
                " get_train_dataloader() return self.accelerator.prepare(loader)"
            )
        return loader

    def _prepare(self, loader: DataLoader[Any], device_placement: bool | None = None, **_: Any) -> DataLoader[Any]:
        accelerator, self._given = self._accelerator, loader
        if self._here.workers == 1:
            return type(accelerator).prepare_data_loader(accelerator, _with_own_samplers(loader), device_placement)
        prepared: DataLoader[Any] = own_part(
            _with_own_samplers(loader), accelerator, device_placement, split_batches=accelerator.split_batches,
            even_batches=accelerator.even_batches and loader.batch_size is not None, use_seedable_sampler=True,
            data_seed=self._seed, non_blocking=accelerator.non_blocking,
        )  # fmt: skip
        return prepared

    def start_shared_epoch(self, epoch: int) -> None:
        """Seeds the order as accelerate does, so that a checkpoint from the middle of an epoch resumes in it."""
        assert self.whole is not None
        sampler = get_sampler(self.whole)
        for each in (self.whole.dataset, sampler, self.whole.batch_sampler):
            getattr(each, "set_epoch", nothing)(epoch)
        is_seeded = self.is_split and isinstance(sampler, RandomSampler) and self._accelerator.use_seedable_sampler
        if is_seeded or (self._here.workers > 1 and hasattr(sampler, "generator")):
            sampler.generator = (sampler.generator or torch.Generator()).manual_seed(self._seed + epoch)

    @property
    def has_length(self) -> bool:
        return bool(has_length(self._loader))

    @property
    def loaders(self) -> list[Any]:
        """As the script made it."""
        return [self._loader if self._given is None else self._given]

    def part(self) -> Part:
        """accelerate's parts fit together only if all workers draw alike."""
        if self._given is None or self._here.workers == 1:
            return Part(None, generators_for(self.loaders))
        return Part(self._seed % 2**63, generators_for(self.loaders), digest_of_stream(self._given.dataset))

    def start_own_epoch(self, epoch: int, seed: int | None) -> None:
        if seed is None:
            return
        if isinstance(sampler := get_sampler(self._loader), SeedableRandomSampler):
            sampler.initial_seed = seed
        elif hasattr(sampler := get_sampler(self._given), "generator"):
            sampler.generator = torch.Generator().manual_seed(seed + epoch)


def _with_own_samplers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """accelerate changes the batch sampler that it is given."""
    if isinstance(loader.batch_sampler, BatchSampler):
        loader = copy.copy(loader)
        vars(loader)["batch_sampler"] = copy.copy(loader.batch_sampler)
    return loader
