"""Lightning's training data. Lightning and the script count steps by loaders that are split as under DDP.

This keeps the whole data, which is trained on instead if it can be shared.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.loops import fit_loop, training_epoch_loop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader, DistributedSampler

from hogwild._frameworks import whole_data
from hogwild._frameworks.data_generators import generators_for
from hogwild._frameworks.fit import Part
from hogwild._frameworks.own_order import OwnOrder
from hogwild._frameworks.patching import nothing, replaced
from hogwild.protocol.errors import MismatchError
from hogwild.worker.share.data import distributed_samplers


class TrainingData:
    def __init__(self, trainer: Trainer, workers: int) -> None:
        self._trainer, self._workers, self._loop = trainer, workers, trainer.fit_loop
        self.whole: DataLoader[Any] | None = None  # if it can be shared
        self.given: list[Any] = []  # the script's loaders
        self._split: list[Any] = []  # Lightning's copies of them
        vars(self._loop)["setup_data"] = functools.partial(self._set_up, type(self._loop).setup_data)
        vars(self._loop.epoch_loop)["on_run_start"] = self.iterate

    def close(self) -> None:
        vars(self._loop).pop("setup_data", None)
        vars(self._loop.epoch_loop).pop("on_run_start", None)

    def _set_up(self, set_up: Callable[[Any], None]) -> None:
        """Lightning would begin to iterate here. That is put off until the epoch, whose order is not yet settled."""
        connector, given = self._trainer._data_connector, []

        def prepare(loader: Any, **keywords: Any) -> Any:
            given.append(loader)
            return type(connector)._prepare_dataloader(connector, loader, **keywords)

        with replaced(connector, _prepare_dataloader=prepare), replaced(fit_loop, iter=_know_length):
            set_up(self._loop)
        if given:
            self.given, self._split = given, self._loop._combined_loader.flattened
            self.whole = self._whole() if self._has_plain_steps else None

    @property
    def takes_iterator(self) -> bool:
        return isinstance(self._loop._data_fetcher, _DataLoaderIterDataFetcher)

    @property
    def _has_plain_steps(self) -> bool:
        """Otherwise only the script knows what a step is, and when its schedulers move."""
        return self._trainer.lightning_module.automatic_optimization and not self.takes_iterator

    def _whole(self) -> DataLoader[Any] | None:
        combined, loaders = self._loop._combined_loader, list(map(whole_data.unsplit, self.given))
        # A loader that nobody has split may have this worker's own data.
        kinds = zip(self.given, self._split, loaders, strict=True)
        is_split = not any(given is split is whole for given, split, whole in kinds)
        if not ((is_split or self._workers == 1) and all(map(whole_data.can_be_shared, loaders))):
            return None
        length = _SUPPORTED_MODES[combined._mode]["fn"]
        self._slots = length(list(map(len, self._split)))
        if combined.iterables is self._split[0]:
            loaders[0].worker_init_fn = self._split[0].worker_init_fn
            return loaders[0]  # type: ignore[no-any-return]
        arrange = functools.partial(tree_unflatten, treespec=combined._spec)
        for each in (loaders := list(map(copy.copy, loaders))):
            if getattr(each.worker_init_fn, "func", None) is pl_worker_init_function:
                each.worker_init_fn = None
        cycles = combined._mode == "max_size_cycle"
        whole = whole_data.together(loaders, length(list(map(len, loaders))), cycles, arrange)
        if whole is not None:
            _auto_add_worker_init_fn(whole, self._trainer.global_rank)
        return whole

    # With shared steps.

    def start_epoch(self) -> tuple[DataLoader[Any], int]:
        """Returns the loader, and how many of its batches the job trains on."""
        if self.whole is None:
            raise MismatchError("the training data has been reloaded as a kind that cannot be shared. Keep to one kind")
        whole_data.set_epoch(self.whole, self._trainer.current_epoch)
        batches, slots = len(self.whole), int(self._trainer.num_training_batches)
        return self.whole, batches if slots >= self._slots else min(batches, slots * self._workers)

    # With a part for each worker.

    def _samplers(self) -> list[Any]:
        return [each for loader in self._split for each in distributed_samplers(loader)]

    def part(self) -> Part:
        samplers = self._samplers() if self._workers > 1 else []
        is_divided = bool(samplers) and all(map(distributed_samplers, self._split))
        is_plain = is_divided and all(type(each) is DistributedSampler for each in samplers)
        return Part(int(samplers[0].seed) if is_divided else None, [] if is_plain else generators_for(self.given))

    def iterate(
        self, fetcher: Any, order: OwnOrder | None = None, seed: int | None = None, skips: int | None = None
    ) -> None:
        """Begins an epoch, or resumes it after `skips` batches. The parts fit together only with the same `seed`."""
        if seed is not None and (samplers := self._samplers()):
            shift = seed - samplers[0].seed
            for each in set(samplers):
                each.seed += shift
        if order:
            order.start_epoch(self._trainer.current_epoch, self.given, resumes=skips is not None)
            with order.loading():
                iter(fetcher)
            fetcher.iterator = order.batches(fetcher.iterator)
        else:
            iter(fetcher)
        with replaced(training_epoch_loop, iter=nothing):
            type(self._loop.epoch_loop).on_run_start(self._loop.epoch_loop, fetcher)
        batches: Iterator[Any] = fetcher.iterator_wrapper if self.takes_iterator else fetcher
        for _ in range(skips or 0):
            next(batches, None)


def _know_length(fetcher: Any) -> None:
    """A CombinedLoader has a length only once it has an iterator, which need not have begun."""
    combined = fetcher.combined_loader
    combined._iterator = _SUPPORTED_MODES[combined._mode]["iterator"](combined.flattened, combined.limits)
