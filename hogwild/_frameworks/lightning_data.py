"""Lightning's training data. Lightning and the script count steps by a loader that is split as under DDP.

This keeps the whole one, which is trained on instead if it can be shared.
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from torch.utils.data import DataLoader, DistributedSampler

from hogwild._frameworks.patching import replaced
from hogwild._frameworks.rounds import can_be_shared
from hogwild.protocol.errors import MismatchError
from hogwild.worker.share import randomness
from hogwild.worker.share.data import generators_of
from hogwild.worker.torch_internals import forget_iterator


class TrainingData:
    def __init__(self, trainer: Trainer, workers: int) -> None:
        self._trainer, self._workers, self._loop = trainer, workers, trainer.fit_loop
        self.whole: DataLoader[Any] | None = None  # if it can be shared
        self._may_share = True
        vars(self._loop)["setup_data"] = functools.partial(self._set_up, type(self._loop).setup_data)

    def close(self) -> None:
        vars(self._loop).pop("setup_data", None)

    def _set_up(self, set_up: Callable[[Any], None]) -> None:
        trainer, connector = self._trainer, self._trainer._data_connector
        given: list[Any] = []

        def prepare(loader: Any, **keywords: Any) -> Any:
            self._split = type(connector)._prepare_dataloader(connector, loader, **keywords)
            self._generators = generators_of(loader)
            self._before_iterating = randomness.states_of(self._generators)
            given.append(loader)
            return self._split

        with replaced(connector, _prepare_dataloader=prepare):
            set_up(self._loop)
        if not given:
            return
        self._after_iterating, module = randomness.states_of(self._generators), trainer.lightning_module
        is_alone = trainer.train_dataloader is self._split  # and not in a list or a dict
        is_ours_to_split = self._workers == 1 or self._split is not given[0]
        # Under manual optimization, only the script knows what a step is and when its schedulers move.
        is_usual = module.automatic_optimization and not isinstance(
            self._loop._data_fetcher, _DataLoaderIterDataFetcher
        )
        can_share = self._may_share and is_alone and is_ours_to_split and is_usual and can_be_shared(given[0])
        self.whole = given[0] if can_share else None

    def use_whole(self) -> None:
        """Lightning has begun to iterate, and the shared epoch does so again. A lone worker must draw as usual."""
        if randomness.states_of(self._generators) == self._after_iterating:
            randomness.set_states(self._generators, self._before_iterating)

    def use_own_part(self) -> None:
        self.whole, self._may_share = None, False

    def _samplers(self) -> list[Any]:
        return [getattr(each, "sampler", None) for each in self._loop._combined_loader.flattened]

    @property
    def seed(self) -> int | None:
        """If each worker has its own part of the data, and that depends on nothing but this."""
        samplers = self._samplers() if self._loop._combined_loader is not None and not self._may_share else []
        is_plain = self._workers > 1 and samplers and all(type(each) is DistributedSampler for each in samplers)
        return int(samplers[0].seed) if is_plain else None

    def use_seed(self, seed: int | None) -> None:
        """The parts fit together only if every worker has the same."""
        if (own := self.seed) is not None and seed is not None and seed != own:
            for each in self._samplers():
                each.seed += seed - own
            iter(self._loop._data_fetcher)

    def start_epoch(self) -> tuple[DataLoader[Any], int]:
        """Returns the loader, and how many of its batches the job trains on."""
        if self.whole is None:
            raise MismatchError("the training data has been reloaded as a kind that cannot be shared. Keep to one kind")
        self._loop._combined_loader._iterator.reset()  # which ends the split loader's processes
        if self._split is not self.whole:
            forget_iterator(self._split)
        self.whole.worker_init_fn = self._split.worker_init_fn
        _set_sampler_epoch(self.whole, self._trainer.current_epoch)
        batches, slots = len(self.whole), int(self._trainer.num_training_batches)
        return self.whole, batches if slots >= len(self._split) else min(batches, slots * self._workers)
