"""The same training under each framework, whose weights record the rate that each sample was trained at.

Sample `i` adds the step's rate to weight `i`, and the rate is `global_step + 1`.
"""

import dataclasses
import random
import time
from collections.abc import Callable
from pathlib import Path

import lightning as L
import mishaps
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import hogwild
from hogwild.lightning import HogwildStrategy
from hogwild.transformers import Trainer

BATCH = 2


@dataclasses.dataclass
class Recipe:
    folder: Path
    samples: int = 45
    epochs: int = 2
    max_steps: int = -1
    accumulate: int = 1
    every: int = 0  # steps between evaluations and saves. With none, that is after each epoch
    shuffle: bool = False
    data: str = "loader"  # or "stream", or "split" by the script
    loader_processes: int = 0
    seconds: tuple[float, ...] = (0.01, 0.01, 0.01)  # a batch, in each worker
    callbacks: list = dataclasses.field(default_factory=list)
    checkpoint: str | None = None
    options: dict = dataclasses.field(default_factory=lambda: {"staleness": "plain"})
    each_batch: Callable[[int], object] = lambda step: None  # it stops the training if it returns True

    def rates(self, workers, first_step=0):
        """What the weights must end at, for samples in order."""
        steps = torch.arange(self.samples) // (BATCH * self.accumulate * workers)
        of_epochs = [steps + epoch * (steps[-1] + 1) for epoch in range(self.epochs)]
        last = self.max_steps if self.max_steps > 0 else torch.inf
        return sum((each + 1.0) * (each < last) * (each >= first_step) for each in of_epochs)

    def loss(self, weights, ids, step, epoch):
        stops = self.each_batch(step)
        time.sleep(self.seconds[hogwild.rank()])
        mishaps.record(self.folder, [epoch, ids.tolist()])
        return -weights[ids].sum(), bool(stops)

    def seen(self, epoch, workers=3):
        found = (each for rank in range(workers) for each in mishaps.recorded(self.folder, rank))
        return sorted(sample for when, ids in found if when == epoch for sample in ids)


class Stream(IterableDataset):
    """It shuffles as it goes, with the generator that dropout uses."""

    def __init__(self, items, shuffles):
        self.items, self.shuffles = list(items), shuffles

    def __iter__(self):
        left = list(self.items)
        while left:
            yield left.pop((torch.randint(1000, ()).item() + random.randrange(1000)) % len(left) * self.shuffles)


def split_by_script(rows, shuffle):
    return DistributedSampler(rows, hogwild.workers(), hogwild.rank(), shuffle, seed=hogwild.rank())


def optimizer_of(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step + 1)


class Ledger(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.weights, self.evaluated = recipe, nn.Parameter(torch.zeros(recipe.samples)), []

    def training_step(self, ids, _):
        loss, stops = self.recipe.loss(self.weights, ids, self.global_step, self.current_epoch)
        self.trainer.should_stop |= stops
        self.log("mean", ids.float().mean(), on_step=False, on_epoch=True, batch_size=len(ids), sync_dist=True)
        return loss * self.recipe.accumulate

    def validation_step(self, *_):
        self.evaluated.append(self.global_step)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_of(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ManualLedger(Ledger):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.manual_backward(super().training_step(ids, index) / self.recipe.accumulate)
        if (index + 1) % self.recipe.accumulate == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


class InLightning:
    @staticmethod
    def train(recipe, kind=Ledger):
        """Returns the weights, `global_step`, and the steps at which it evaluated."""
        saver = ModelCheckpoint(recipe.folder, "{step}", save_top_k=-1, every_n_train_steps=recipe.every or None)
        every = {"val_check_interval": recipe.every * recipe.accumulate, "check_val_every_n_epoch": None}
        trainer = L.Trainer(
            strategy=HogwildStrategy(**recipe.options), max_epochs=recipe.epochs, max_steps=recipe.max_steps,
            accumulate_grad_batches=1 if issubclass(kind, ManualLedger) else recipe.accumulate, accelerator="cpu",
            callbacks=[saver, *recipe.callbacks], use_distributed_sampler=recipe.data != "stream",
            num_sanity_val_steps=0,
            logger=False, enable_progress_bar=False, enable_model_summary=False, **every if recipe.every else {},
        )  # fmt: skip
        data = DataLoader(range(recipe.samples), BATCH, recipe.shuffle, num_workers=recipe.loader_processes)
        if recipe.data == "stream":
            data = DataLoader(Stream(data.dataset[hogwild.rank() :: hogwild.workers()], recipe.shuffle), BATCH)
        elif recipe.data == "split":
            data = DataLoader(data.dataset, BATCH, sampler=split_by_script(data.dataset, recipe.shuffle))
        trainer.fit(module := kind(recipe), data, DataLoader(range(1)), ckpt_path=recipe.checkpoint)
        if hogwild.rank() == 0 and recipe.epochs > 1 > recipe.max_steps and trainer.current_epoch == recipe.epochs:
            (recipe.folder / "mean").write_text(str(float(trainer.callback_metrics.get("mean", -1))))
        return module.weights.detach(), trainer.global_step, module.evaluated

    @staticmethod
    def checkpoint(folder, step):
        return str(folder / f"step={step}.ckpt")

    @classmethod
    def saved(cls, folder, step):
        return torch.load(cls.checkpoint(folder, step))["state_dict"]["weights"]


class Model(nn.Module):
    main_input_name = "ids"

    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.weights, self.evaluated = recipe, nn.Parameter(torch.zeros(recipe.samples)), []

    def forward(self, ids, labels):
        trainer = self.trainer()
        if not self.training:
            self.evaluated.append(trainer.state.global_step)
            return {"loss": torch.zeros(())}
        loss, stops = self.recipe.loss(self.weights, ids, trainer.state.global_step, int(trainer.state.epoch or 0))
        trainer.control.should_training_stop |= stops
        return {"loss": loss * trainer.current_gradient_accumulation_steps}


class InTransformers:
    @staticmethod
    def train(recipe):
        when = "steps" if recipe.every else "epoch"
        arguments = transformers.TrainingArguments(
            recipe.folder, num_train_epochs=recipe.epochs, max_steps=recipe.max_steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=recipe.accumulate, max_grad_norm=0, eval_strategy=when, save_strategy=when,
            eval_steps=recipe.every or None, save_steps=recipe.every, dataloader_num_workers=recipe.loader_processes,
            train_sampling_strategy="random" if recipe.shuffle else "sequential", seed=hogwild.rank(), use_cpu=True,
            include_num_input_tokens_seen=True, logging_steps=1, disable_tqdm=True, report_to="none",
        )  # fmt: skip
        rows, model = [{"ids": each, "labels": 0} for each in range(recipe.samples)], Model(recipe)

        class WithOwnLoader(Trainer):
            def get_train_dataloader(self):
                return DataLoader(rows, BATCH, sampler=split_by_script(rows, recipe.shuffle))

        trainer = (WithOwnLoader if recipe.data == "split" else Trainer)(
            model,
            arguments,
            train_dataset=Stream(rows, recipe.shuffle) if recipe.data == "stream" else rows,
            eval_dataset=rows[:1],
            optimizers=optimizer_of(model),
            callbacks=recipe.callbacks,
            **recipe.options,
        )
        model.trainer = lambda: trainer
        trainer.train(recipe.checkpoint)
        return model.weights.detach(), trainer.state.global_step, model.evaluated

    @staticmethod
    def checkpoint(folder, step):
        return str(folder / f"checkpoint-{step}")

    @classmethod
    def saved(cls, folder, step):
        return safetensors.torch.load_file(Path(cls.checkpoint(folder, step), "model.safetensors"))["weights"]
