"""Lightning, with asynchronous workers: `Trainer(strategy=HogwildStrategy())`. See docs/frameworks.md."""

import functools
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from hogwild.worker.warn import warn

try:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import ParallelStrategy
    from lightning.pytorch.trainer.states import TrainerFn
except ModuleNotFoundError as error:
    error.add_note('hogwild.lightning needs an extra: pip install "hogwild[lightning]"')
    raise

from hogwild._frameworks.fit import Options
from hogwild._frameworks.lightning_loop import Follower
from hogwild._frameworks.lightning_ranks import Ranks
from hogwild._frameworks.lightning_saves import Saves

__all__ = ["HogwildStrategy"]

_Value = TypeVar("_Value")


class HogwildStrategy(ParallelStrategy):
    """Each worker trains on its part of the data, and its torch optimizers step through the server.

    It takes the options of hogwild's optimizers, and `wait`.
    With `local_steps=N` the optimizers, of any kind, step in the worker under `LocalSteps`.
    """

    strategy_name = "hogwild"

    def __init__(self, **options: Any) -> None:
        self._options, self._ranks = Options(options), Ranks()
        self._saves = Saves(self._ranks.job.rank)
        self._follower: Follower | None = None
        self._failed = False
        super().__init__(cluster_environment=self._ranks)

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module
        return self.lightning_module.trainer

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[self._ranks.job.local_rank % len(self.parallel_devices)]

    def model_to_device(self) -> None:
        assert self.model
        self.model.to(self.root_device)

    # The data. Each worker validates on all of it, since adding up parts would take a wait.

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1 and (self.lightning_module is None or self._trainer.training)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: object) -> object:
        whole = not isinstance(dataloader, DataLoader) or isinstance(dataloader.dataset, IterableDataset)
        if whole and self.is_distributed and self._trainer._accelerator_connector.use_distributed_sampler:
            warn(
                "training data that has no sampler cannot be split, so every worker may draw the same batches. Split it"
                " by hogwild.rank() and hogwild.workers(), and give the Trainer use_distributed_sampler=False"
            )
        return dataloader

    # A fit.

    def setup_environment(self) -> None:
        trainer = self._trainer
        if self.world_size == 1 and self.root_device.type == "cpu" and len(self.parallel_devices or ()) > 1:
            raise ValueError(
                "devices= does not start hogwild's workers. Leave it out, and run: hogwild run -n"
                f" {len(self.parallel_devices or ())} SCRIPT"
            )
        super().setup_environment()
        self._failed = False
        self._saves.prepare(trainer)
        if self.world_size > 1:
            connector = trainer._data_connector
            prepare = functools.partial(type(connector).prepare_data, connector)
            vars(connector)["prepare_data"] = functools.partial(self._ranks.prepare_once, trainer, prepare)

    def barrier(self, name: str | None = None) -> None:
        """Waits for nobody. This one is the only call between the loading of a checkpoint and the first batch."""
        if name == "run-stage" and self._trainer.state.fn == TrainerFn.FITTING:
            if not self.optimizers or type(self.optimizers[0]).__name__ == "_MockOptimizer":
                raise ValueError("configure_optimizers() returned no optimizer, so the workers would share nothing")
            self._follower = Follower(self._trainer, self._options, self._saves)
            self._follower.begin()

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    def teardown(self) -> None:
        if follower := self._follower:
            self._follower = None
            try:
                if not self._failed:  # with no epoch left to run, Lightning calls no hook at the end
                    follower.finish()
            finally:
                follower.leave()
        super().teardown()

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._follower:
            self._follower.take_latest_weights()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, self._saves.to_write(filepath), storage_options=storage_options)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        self.checkpoint_io.remove_checkpoint(self._saves.to_remove(filepath))

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(self._saves.to_read(checkpoint_path), weights_only)
        self._saves.drop_others_records(checkpoint, self._trainer)
        return checkpoint

    # Collectives, which give each worker its own value back, as on a single device.

    def reduce(self, tensor: _Value, *args: Any, **kwargs: Any) -> _Value:
        return tensor

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision
