"""Splits a transformers trainer's data among the workers, as accelerate splits it under DDP."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, get_sampler, prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

from hogwild.worker.job import Job
from hogwild.worker.warn import warn


class Split:
    def __init__(self, make: Callable[[], DataLoader[Any]], accelerator: Accelerator, here: Job, seed: int) -> None:
        self._make, self._accelerator, self._here, self._seed = make, accelerator, here, seed
        self._sampler: Any = None

    def make_loader(self) -> DataLoader[Any]:
        self._prepared = False
        vars(self._accelerator)["prepare_data_loader"] = self._prepare
        try:
            loader = self._make()
        finally:
            del vars(self._accelerator)["prepare_data_loader"]
        if isinstance(shard := getattr(loader, "batch_sampler", None), BatchSamplerShard):
            # The trainer undoes this for a sampler that it takes to have split the data itself.
            shard.num_processes, shard.process_index = self._here.workers, self._here.rank
        if not (self._prepared or isinstance(getattr(loader, "sampler", None), DistributedSampler)):
            warn(
                "the training data is not split, so every worker may draw the same batches. Have"
                " get_train_dataloader() return self.accelerator.prepare(loader)"
            )
        return loader

    def _prepare(self, loader: DataLoader[Any], device_placement: bool | None = None, **_: Any) -> DataLoader[Any]:
        accelerator, self._prepared, self._sampler = self._accelerator, True, get_sampler(loader)
        prepared: DataLoader[Any] = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=self._here.workers,
            process_index=self._here.rank,
            split_batches=accelerator.split_batches,
            put_on_device=accelerator.device_placement if device_placement is None else device_placement,
            dispatch_batches=False,
            even_batches=accelerator.even_batches and loader.batch_size is not None,
            use_seedable_sampler=True,
            data_seed=self._seed,
            non_blocking=accelerator.non_blocking,
        )
        return prepared

    def start_epoch(self, epoch: int) -> None:
        """The parts fit together only if all workers shuffle alike, whatever else has drawn random numbers."""
        if hasattr(self._sampler, "generator"):
            self._sampler.generator = torch.Generator().manual_seed(self._seed + epoch)
