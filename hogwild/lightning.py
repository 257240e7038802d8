"""Lightning, with asynchronous workers: `Trainer(strategy=HogwildStrategy())`. See docs/frameworks.md."""

import functools
import inspect
import traceback
from collections.abc import Sized
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from hogwild.protocol.address import parse_list
from hogwild.protocol.errors import HogwildError
from hogwild.worker.share.data import distributed_samplers
from hogwild.worker.warn import warn

try:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import ParallelStrategy
    from lightning.pytorch.trainer.states import TrainerFn
except ModuleNotFoundError as error:
    error.add_note('hogwild.lightning needs an extra: pip install "hogwild[lightning]"')
    raise

from hogwild._frameworks import slurm
from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.lightning_data import TrainingData
from hogwild._frameworks.lightning_loop import Follower
from hogwild._frameworks.lightning_ranks import Ranks
from hogwild._frameworks.lightning_saves import Saves
from hogwild._frameworks.options import Options

__all__ = ["HogwildStrategy"]

_Value = TypeVar("_Value")
_NO_COLLECTIVE = (
    "{}() needs the other workers' values, and they do not run this line together. It works in validation and test"
    " hooks. Elsewhere, use this worker's own batch, or have each worker compute or save its own value"
)


class HogwildStrategy(ParallelStrategy):
    """The workers share the batches, and the torch optimizers step through the server.

    It takes the options of hogwild's optimizers, and `wait`.
    With `local_steps=N` the optimizers, of any kind, step in the worker under `LocalSteps`.
    """

    strategy_name = "hogwild"

    def __init__(self, **options: Any) -> None:
        self._options, self._ranks = Options(options), Ranks()
        self._saves = Saves(self._ranks.job.rank)
        self._follower: Follower | None = None
        self._data: TrainingData | None = None
        self._failed = self._evaluates_alone = False
        if address := self._options.keywords.address:
            barriers.use_server(parse_list(address)[0])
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

    # The data. Each worker validates and tests on all of it, as a lone one would, since adding up parts takes a wait.

    @property
    def world_size(self) -> int:
        return 1 if self._evaluates_alone else self._ranks.job.workers

    def on_validation_start(self) -> None:
        self._evaluates_alone = True

    def on_validation_end(self) -> None:
        self._evaluates_alone = False

    on_test_start, on_test_end = on_validation_start, on_validation_end

    @property
    def is_distributed(self) -> bool:
        is_split = self.lightning_module is None or self._trainer.training or self._trainer.predicting
        return self.world_size > 1 and is_split

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: object) -> object:
        whole = not isinstance(dataloader, DataLoader) or isinstance(dataloader.dataset, IterableDataset)
        if self._trainer.evaluating or self._trainer.sanity_checking:
            _undo_split(dataloader)
        elif whole and self.is_distributed and self._trainer._accelerator_connector.use_distributed_sampler:
            warn(
                "data that has no sampler cannot be split, so every worker may draw the same batches. Split it"
                " by hogwild.rank() and hogwild.workers(), and give the Trainer use_distributed_sampler=False"
            )
        return dataloader

    # A fit.

    def setup_environment(self) -> None:
        trainer = self._trainer
        self._failed = self._evaluates_alone = False
        devices = len(self.parallel_devices or ())
        if self.world_size == 1 and self.root_device.type == "cpu" and devices > 1:
            raise ValueError(
                f"devices= does not start hogwild's workers. Leave it out, and run: hogwild run -n {devices} SCRIPT"
            )
        if self.world_size < devices and self.root_device.type != "cpu" and self.is_global_zero:
            warn(
                f"each worker uses one device, so {devices - self.world_size} of the trainer's {devices} are idle. To"
                f" use them all, run: hogwild run -n {devices} SCRIPT. To use fewer, pass devices={self.world_size}"
            )
        super().setup_environment()
        self._saves.prepare(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._data = TrainingData(trainer, self.world_size)
            slurm.requeue_on_signal()
        if self.world_size > 1:
            connector = trainer._data_connector
            prepare = functools.partial(type(connector).prepare_data, connector)
            vars(connector)["prepare_data"] = functools.partial(self._ranks.prepare_once, trainer, prepare)

    def barrier(self, name: str | None = None) -> None:
        """Lightning's own are for what its workers do together under DDP, and here do alone.

        "run-stage" is its only call between the loading of a checkpoint and the first batch.
        """
        if self._ranks.job.workers > 1 and not _is_called_by_lightning():
            barriers.wait_for_everyone([])
        elif name == "run-stage" and self._trainer.state.fn == TrainerFn.FITTING:
            if not self.optimizers or type(self.optimizers[0]).__name__ == "_MockOptimizer":
                raise ValueError("configure_optimizers() returned no optimizer, so the workers would share nothing")
            assert self._data
            self._follower = Follower(self._trainer, self._options, self._saves, self._data)
            self._follower.begin()

    def on_exception(self, exception: BaseException) -> None:
        self._failed, self._evaluates_alone = True, False

    def teardown(self) -> None:
        if self._data:
            self._data.close()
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

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **keywords: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(self._saves.to_read(checkpoint_path), *args, **keywords)
        self._saves.drop_others_records(checkpoint, self._trainer)
        return checkpoint

    # Collectives. These wait for nobody, so each gives this worker's value where that is right, and otherwise raises.

    def reduce(self, tensor: _Value, *args: Any, **kwargs: Any) -> _Value:
        """A step's metric is of one worker's batch, and an epoch's has been added up by the time that it gets here."""
        if self.world_size > 1 and not _is_called_by_lightning():
            raise HogwildError(_NO_COLLECTIVE.format("reduce"))
        return tensor

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.world_size > 1:
            raise HogwildError(_NO_COLLECTIVE.format("all_gather"))
        return tensor

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        if self._ranks.job.rank != src and not (self._evaluates_alone or _is_called_by_lightning()):
            raise HogwildError(_NO_COLLECTIVE.format("broadcast"))
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision


def _undo_split(loader: object) -> None:
    """A script for DDP may split its own validation data, and count on `sync_dist` to add the parts up."""
    for sampler in distributed_samplers(loader):
        if isinstance(sampler.dataset, Sized):
            sampler.num_replicas, sampler.rank = 1, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)


def _is_called_by_lightning() -> bool:
    """Its own calls are about files and its loops' state, which each worker has for itself."""
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(name for each in callers if (name := each.f_globals.get("__name__", "")) != __name__).startswith(
        "lightning."
    )
