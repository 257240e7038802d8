"""The runs of Lightning and transformers in tests/data/b4c6283 were made from these, so they must not change."""

import lightning as L
import torch
import transformers
from released.recipes import filled, wave
from torch import nn

CRASH_STEP = 6  # in the second of three epochs


class Crash(Exception):
    pass


class Net(L.LightningModule):
    def __init__(self, crash_step):
        super().__init__()
        self.layer, self.crash_step = filled(nn.Linear(3, 2)), crash_step

    def training_step(self, batch, index):
        if self.global_step == self.crash_step:
            raise Crash
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "interval": "step"}]


def with_lightning(folder, strategy="auto", crash_step=None):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"], False)
    trainer = L.Trainer(strategy=strategy, max_epochs=3, accelerator="cpu", default_root_dir=folder, **quiet)
    trainer.fit(module := Net(crash_step), torch.utils.data.DataLoader(wave((16, 3), 0), 4))
    return module


class Regression(nn.Module):
    def __init__(self, crash_step):
        super().__init__()
        self.layer, self.crash_step, self.calls = filled(nn.Linear(3, 2)), crash_step, 0

    def forward(self, x):
        if self.calls == self.crash_step:
            raise Crash
        self.calls += 1
        return {"loss": (self.layer(x) - 1).square().mean()}


def with_transformers(folder, kind=transformers.Trainer, crash_step=None, **options):
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=3, learning_rate=0.1, per_device_train_batch_size=4, save_strategy="no", use_cpu=True,
        train_sampling_strategy="sequential", disable_tqdm=True, report_to="none",
    )  # fmt: skip
    data = [{"x": row} for row in wave((16, 3), 0)]
    kind(module := Regression(crash_step), arguments, train_dataset=data, **options).train()
    return module
