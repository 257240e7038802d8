"""What hooks do between epochs happens once, though workers are late, and though a restart runs some of them again."""

import os
import signal

import lightning as L
import mishaps
import pytest
import torch
import torchmetrics
import transformers
from ledgers import InLightning, InTransformers, Ledger, ManualLedger, Recipe
from support import wait_until

import hogwild

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600), pytest.mark.usefixtures("shm")]


def killing(folder, at_step, rank=0):
    def kill(step):
        if (hogwild.rank(), step >= at_step) == (rank, True) and mishaps.first_time(folder, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    return kill


def anneals(base):
    class Anneals(base):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.register_buffer("at_start", torch.ones(()))
            self.register_buffer("at_end", torch.ones(2))

        def on_train_epoch_start(self):
            self.at_start.mul_(0.5)

        def training_step(self, ids, index):
            assert (self.at_start.item(), self.at_end[0].item()) == (
                0.5 * 0.5**self.current_epoch,
                2**self.current_epoch,
            )
            return super().training_step(ids, index)

        def on_train_epoch_end(self):
            self.at_end.mul_(2)

        def on_train_end(self):
            self.evaluated = self.at_start.item(), self.at_end[0].item()

    return Anneals


@pytest.mark.parametrize("options", [{"staleness": "plain"}, {"local_steps": 3}], ids=str)
def test_a_late_worker_does_not_change_a_buffer_again(options, tmp_path):
    def work():
        wait_until(lambda: hogwild.rank() == 0 or recipe.seen(2), 120)
        return InLightning.train(recipe, anneals(Ledger))[2]

    recipe = Recipe(tmp_path, 24, epochs=5, seconds=(0.1, 0.01), options=options)
    assert hogwild.launch(work, restarts=0) == [(0.5**5, 2**5)] * 2 and mishaps.recorded(tmp_path, 1)


@pytest.mark.parametrize(("base", "workers"), [(Ledger, 1), (Ledger, 2), (ManualLedger, 1), (ManualLedger, 2)])
def test_nor_does_a_restarted_one(base, workers, tmp_path):
    recipe = Recipe(tmp_path, 24 * workers, epochs=3, each_batch=killing(tmp_path, 17))
    found = hogwild.launch(InLightning.train, recipe, anneals(base), workers=workers, restarts=1)
    assert [each[2] for each in found] == [(0.5**3, 2**3)] * workers and (tmp_path / "killed").exists()


@pytest.mark.parametrize("data", ["loader", "stream"])
def test_a_restart_in_an_epoch_does_not_repeat_what_its_start_did_to_an_attribute(data, tmp_path):
    class Decays(transformers.TrainerCallback):
        rate = 1.0

        def on_epoch_begin(self, *_, **__):
            self.rate *= 0.5

    def work():
        recipe = Recipe(tmp_path, 24, max_steps=24, every=5, data=data, callbacks=[decays := Decays()])
        recipe.each_batch = killing(tmp_path, 17)
        InTransformers.train(recipe)
        return decays.rate

    assert hogwild.launch(work, workers=1) == [0.25]


def test_a_restart_keeps_the_scripts_own_count_of_steps(tmp_path):
    class Counts(Ledger):
        made = 0

        def training_step(self, ids, index):
            self.made += 1
            return super().training_step(ids, index) * self.made / (self.global_step + 1)

    recipe = Recipe(tmp_path, 24, data="split", each_batch=killing(tmp_path, 17))
    assert torch.allclose(hogwild.launch(InLightning.train, recipe, Counts, workers=1)[0][0], recipe.rates(1))


def test_and_what_a_hook_has_set_on_the_dataset(tmp_path):
    class Scaled(torch.utils.data.Dataset):
        scale = 1.0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return self.scale

    class Curriculum(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.kill = torch.nn.Parameter(torch.zeros(())), killing(tmp_path, 17)

        def training_step(self, scale, _):
            self.kill(self.global_step)
            return -self.weight * scale.sum()

        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.dataset.scale = 2.0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def work():
        strategy, data = hogwild.lightning.HogwildStrategy(), torch.utils.data.Subset(Scaled(), range(12))
        trainer = L.Trainer(strategy=strategy, max_epochs=2, logger=False, enable_checkpointing=False)
        trainer.fit(module := Curriculum(), torch.utils.data.DataLoader(data))
        return module.weight.item()

    assert hogwild.launch(work, workers=1) == [36]


def test_a_late_worker_has_each_epochs_torchmetrics_from_its_first_batch_on(tmp_path):
    class Measured(Ledger):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.mean, self.never_reset = torchmetrics.MeanMetric(), {"count": torchmetrics.SumMetric()}
            self.tracker = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)

        def on_train_epoch_start(self):
            self.tracker.increment()

        def training_step(self, ids, index):
            self.mean(ids * 0.0 + self.current_epoch)
            self.never_reset["count"].update(len(ids))
            self.tracker.update(ids)
            self.log("epoch_number", self.mean, on_step=False, on_epoch=True)
            return super().training_step(ids, index)

        def validation_step(self, *_):
            pass

        def on_train_epoch_end(self):
            if self.current_epoch >= 2:
                figures = self.trainer.callback_metrics["epoch_number"], self.never_reset["count"].compute()
                self.evaluated.append([each.item() for each in (*figures, self.tracker.compute())])

    def work():
        wait_until(lambda: hogwild.rank() == 0 or recipe.seen(2), 120)
        return InLightning.train(recipe, Measured)[2]

    recipe = Recipe(tmp_path, 48, epochs=4, seconds=(0.15, 0.01))
    assert hogwild.launch(work, restarts=0) == [[[epoch, 48 * (epoch + 1), 48 * 47 / 2] for epoch in (2, 3)]] * 2
