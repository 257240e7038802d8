"""Under both frameworks, several workers make one job's steps: each once, at its own rate. The oracle is arithmetic."""

import dataclasses
import json
import math
import os
import random
import signal
import time

import lightning as L
import mishaps
import pytest
import torch
import torchmetrics
import transformers
from ledgers import InLightning, InTransformers, Ledger, ManualLedger, Recipe
from lightning.pytorch.utilities import CombinedLoader
from support import exported, wait_until
from torch.utils.data import DataLoader

import hogwild

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600), pytest.mark.usefixtures("shm")]
in_both = pytest.mark.parametrize("framework", [InLightning, InTransformers])


def run(framework, recipe, workers=2, **options):
    results = hogwild.launch(framework.train, recipe, workers=workers, dir=recipe.folder / "run", **options)
    for weights, *_ in results:
        assert torch.equal(weights, exported(recipe.folder / "run")["weights"])
    assert len({steps for _, steps, _ in results}) == 1
    return results[0]


@in_both
@pytest.mark.parametrize(
    "changes",
    [
        {"accumulate": 2, "every": 3, "seconds": (0.05, 0.005, 0.005)},
        {"max_steps": 11, "every": 4, "loader_processes": 1, "seconds": (0.005, 0.005, 0.05)},
    ],
    ids=["accumulation", "max_steps"],
)
def test_each_save_has_exactly_the_steps_before_it(framework, changes, tmp_path):
    recipe = Recipe(tmp_path, **changes)
    weights, steps, evaluated = run(framework, recipe, workers=3)
    assert torch.equal(weights, recipe.rates(3))
    assert steps == changes.get("max_steps", 8)
    due = list(range(recipe.every, steps + 1, recipe.every))
    assert evaluated[: len(due)] == due
    for step in due:
        assert torch.equal(framework.saved(tmp_path, step), dataclasses.replace(recipe, max_steps=step).rates(3))


@in_both
@pytest.mark.parametrize("workers", [2, 3])
def test_every_batch_counts_once_whatever_the_sizes(framework, workers, tmp_path):
    """The first few end an epoch with a step that has more batches than its round has slots."""
    draw, sizes = random.Random(workers), [(20, 4, -1, 0), (30, 4, -1, 0), (13, 2, -1, 0)]
    for _ in range(20):
        samples, accumulate = draw.randint(1, 50), draw.randint(1, 5)
        steps = 2 * math.ceil(samples / (2 * accumulate * workers))
        sizes.append((samples, accumulate, draw.choice([-1, draw.randint(1, steps)]), draw.choice([0, 1, 3])))
    recipes = [
        Recipe(tmp_path / str(number), samples, 2, max_steps, accumulate, every, seconds=(0.002, 0, 0))
        for number, (samples, accumulate, max_steps, every) in enumerate(sizes)
    ]
    for each in recipes:
        each.folder.mkdir()
    for found in hogwild.launch(lambda: [framework.train(each)[0] for each in recipes], workers=workers, restarts=0):
        for weights, recipe in zip(found, recipes, strict=True):
            assert torch.allclose(weights, recipe.rates(workers)), recipe


@pytest.mark.parametrize("base", [Ledger, ManualLedger])
@pytest.mark.parametrize("local", [{}, {"local_steps": 1}, {"local_steps": 4, "overlap": True}], ids=str)
def test_a_clamp_after_each_step_holds_in_every_save_and_worker(base, local, tmp_path):
    class Clamped(base):
        def on_train_batch_end(self, *_):
            time.sleep(0.05 * hogwild.rank())
            self.weights.data.clamp_(max=0.5)

    recipe = Recipe(tmp_path, samples=24, epochs=3, each_batch=lambda _: mishaps.line_up(tmp_path))
    recipe.options = local or recipe.options
    found = [each[0] for each in hogwild.launch(InLightning.train, recipe, Clamped)]
    found = torch.stack([*found, *(InLightning.saved(tmp_path, step) for step in (6, 12, 18))])
    assert found.max() <= 0.5 and (found.min() > 0 if local else found.min() == 0.5), found


@pytest.mark.parametrize("base", [Ledger, ManualLedger])
def test_what_an_epochs_hook_logs_with_sync_dist_is_the_whole_datas(base, tmp_path):
    class Stacks(base):
        def on_train_epoch_start(self):
            self.outputs = []

        def training_step(self, ids, index):
            self.outputs.append(ids.float() + self.current_epoch)
            return super().training_step(ids, index)

        def on_train_epoch_end(self):
            self.log("middle", torch.cat(self.outputs).mean(), sync_dist=True)
            self.log("count", float(len(self.outputs)), sync_dist=True, reduce_fx="sum")

        def on_train_end(self):
            self.evaluated = [self.trainer.callback_metrics[name].item() for name in ("middle", "count")]

    recipe = Recipe(tmp_path, 48, seconds=(0.05, 0.01), each_batch=lambda _: mishaps.line_up(tmp_path))
    assert [each[2] for each in hogwild.launch(InLightning.train, recipe, Stacks)] == [pytest.approx([24.5, 24])] * 2


@pytest.mark.parametrize("kind", [torchmetrics.MeanMetric, torchmetrics.MaxMetric])
def test_a_restarted_worker_0_has_the_torchmetric_that_is_monitored(kind, tmp_path):
    class Monitored(Ledger):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.metric = kind()

        def training_step(self, ids, index):
            self.metric(torch.tensor([5.0, 9, 7][self.current_epoch]))
            self.log("score", self.metric, on_step=False, on_epoch=True)
            return super().training_step(ids, index)

        def validation_step(self, *_):
            if (hogwild.rank(), self.current_epoch) == (0, 1) and mishaps.first_time(tmp_path, "killed"):
                os.kill(os.getpid(), signal.SIGKILL)

    def work():
        stopping = L.pytorch.callbacks.EarlyStopping("score", mode="max", check_on_train_epoch_end=True)
        InLightning.train(Recipe(tmp_path, epochs=3, callbacks=[stopping]), Monitored)
        return stopping.best_score.item(), stopping.wait_count

    assert hogwild.launch(work)[0] == (9, 1)


@in_both
def test_a_shuffled_epoch_has_each_sample_once_and_the_counts_are_the_jobs(framework, tmp_path):
    recipe = Recipe(tmp_path, samples=101, shuffle=True, seconds=(0.005, 0.1))
    recipe.each_batch = lambda _: mishaps.line_up(tmp_path)
    weights, steps, evaluated = run(framework, recipe)
    assert recipe.seen(0) == recipe.seen(1) == list(range(101))
    assert len(mishaps.recorded(tmp_path, 1)) < len(mishaps.recorded(tmp_path, 0))
    assert (steps, evaluated) == (52, [26, 52])
    assert not torch.equal(weights, recipe.rates(2)) and abs(weights.sum() - recipe.rates(2).sum()) < 1
    if framework is InLightning:
        assert float((tmp_path / "mean").read_text()) == pytest.approx(50)
    else:
        state = json.loads((tmp_path / "checkpoint-52/trainer_state.json").read_text())
        assert state["num_input_tokens_seen"] == 202
        assert [each["step"] for each in state["log_history"] if "loss" in each] == list(range(1, 53))


@in_both
def test_data_that_the_script_has_split_is_shared_whatever_its_seeds(framework, tmp_path):
    recipe = Recipe(tmp_path, samples=101, shuffle=True, data="split", seconds=(0.005, 0.1))
    recipe.each_batch = lambda _: mishaps.line_up(tmp_path)
    assert run(framework, recipe)[1] == 52
    assert recipe.seen(0) == recipe.seen(1) == list(range(101))
    assert len(mishaps.recorded(tmp_path, 1)) < len(mishaps.recorded(tmp_path, 0))


def fit_on_two_loaders(folder, strategy, mode, seconds=(0, 0)):
    class Two(Ledger):
        def training_step(self, batch, index):
            ids = torch.cat([each for each in (batch["long"], batch["short"]) if each is not None])
            return super().training_step(ids, index)

    L.seed_everything(hogwild.rank())
    long, short = DataLoader(range(40), 2, shuffle=True), DataLoader(range(40, 52), 3, shuffle=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = L.Trainer(strategy=strategy, max_epochs=2, accelerator="cpu", **quiet)
    recipe = Recipe(folder, samples=52, seconds=seconds, each_batch=lambda _: mishaps.line_up(folder))
    trainer.fit(module := Two(recipe), CombinedLoader({"long": long, "short": short}, mode))
    return module.weights.detach(), trainer.global_step


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_one_worker_has_lightnings_batches_of_several_loaders(mode, at, tmp_path):
    ours = fit_on_two_loaders(tmp_path, hogwild.lightning.HogwildStrategy(**at), mode)
    torch.testing.assert_close(ours, fit_on_two_loaders(tmp_path, "auto", mode), rtol=0, atol=0)


def test_the_batches_of_several_loaders_are_shared(tmp_path):
    def work():
        return fit_on_two_loaders(tmp_path, hogwild.lightning.HogwildStrategy(), "max_size_cycle", (0.005, 0.2))[1]

    assert hogwild.launch(work) == [20, 20]
    assert Recipe(tmp_path).seen(0) == Recipe(tmp_path).seen(1) == sorted([*range(40), *5 * list(range(40, 52))])
    assert len(mishaps.recorded(tmp_path, 1)) < len(mishaps.recorded(tmp_path, 0))


@in_both
@pytest.mark.parametrize("victim", [0, 1])
def test_kills_of_a_worker_and_the_server_repeat_only_the_batch_that_died(framework, victim, tmp_path):
    def kill(step):
        mishaps.line_up(tmp_path)
        mishaps.kill_at(step, tmp_path, victim, worker_step=33, server_step=12)

    recipe = Recipe(tmp_path, samples=90, epochs=3, every=7, seconds=(0.04, 0.04), each_batch=kill)
    weights, steps, _ = run(framework, recipe)
    assert len(list(tmp_path.glob("killed-*"))) == 2
    later = weights - recipe.rates(2)  # that batch may have had a later rate, from before the next save
    assert steps == 69 and later.count_nonzero() <= 2 and 0 <= later.min() <= later.max() < 7
    assert [recipe.seen(epoch) for epoch in range(3)] == [list(range(90))] * 3


@in_both
def test_a_run_resumes_with_another_number_of_workers(framework, tmp_path):
    def crash(step):
        if step >= 19:
            raise mishaps.Crash

    recipe = Recipe(tmp_path, samples=48, epochs=3, every=6)
    with pytest.raises(mishaps.Crash):
        run(framework, dataclasses.replace(recipe, each_batch=crash))
    before = exported(tmp_path / "run")["weights"]
    weights, steps, _ = run(framework, recipe, workers=3)
    one, two = (dataclasses.replace(recipe, epochs=epochs) for epochs in (1, 2))
    had_second_epoch = before == two.rates(2)
    assert steps == 24 and 24 <= had_second_epoch.sum() < 48
    assert torch.equal(weights - before, recipe.rates(3) - torch.where(had_second_epoch, two.rates(3), one.rates(3)))


@in_both
def test_a_job_resumes_from_the_frameworks_checkpoint_in_the_middle_of_an_epoch(framework, tmp_path):
    run(framework, recipe := Recipe(tmp_path, every=5))
    later = dataclasses.replace(recipe, checkpoint=framework.checkpoint(tmp_path, 15))
    weights, steps, _ = run(framework, later)
    assert steps == 24 and torch.equal(weights, recipe.rates(2))


@in_both
@pytest.mark.parametrize("stopper", [0, 1])
def test_a_stop_in_any_worker_ends_all_and_the_last_save_has_every_step(framework, stopper, tmp_path):
    recipe = Recipe(tmp_path, samples=20_000, seconds=(0.01, 0.1))
    recipe.each_batch = lambda step: hogwild.rank() == stopper and step >= 10
    weights, steps, _ = run(framework, recipe)
    assert 10 < steps < 4000 and torch.equal(framework.saved(tmp_path, steps), weights)
    assert weights.nonzero().flatten().tolist() == recipe.seen(0)


@in_both
@pytest.mark.parametrize("overlap", [False, True])
def test_local_steps_share_the_batches_too(framework, overlap, tmp_path):
    recipe = Recipe(tmp_path, every=5, options={"local_steps": 3, "overlap": overlap}, seconds=(0.01, 0.04))
    weights, steps, _ = run(framework, recipe)
    assert recipe.seen(0) == recipe.seen(1) == list(range(45))
    assert steps == 24 and (weights > 0).all()
    assert framework.saved(tmp_path, 5).nonzero().flatten().tolist() == list(range(20))


class WithHooks(Ledger):
    """As scripts are written: it keeps each batch's output for the end of the epoch."""

    def on_train_epoch_start(self):
        self.outputs = []
        mishaps.record(self.recipe.folder / "hooks", self.current_epoch)

    def training_step(self, ids, index):
        self.outputs.append(loss := super().training_step(ids, index))
        return loss

    def on_train_epoch_end(self):
        self.log("loss", torch.stack(self.outputs).mean())


def test_a_worker_that_comes_after_the_job_runs_each_epochs_hooks_and_the_last_validation(tmp_path):
    def work():
        wait_until(lambda: hogwild.rank() == 0 or (tmp_path / "finished").exists(), 120)
        result = InLightning.train(recipe, WithHooks)
        (tmp_path / "finished").touch()
        return result

    recipe = Recipe(tmp_path, epochs=3)
    (tmp_path / "hooks").mkdir()
    first, late = hogwild.launch(work, restarts=0)
    assert torch.equal(first[0], recipe.rates(2)) and torch.equal(late[0], first[0])
    assert (first[1:], late[1:]) == ((36, [12, 24, 36]), (36, [36]))
    assert mishaps.recorded(tmp_path / "hooks", 1) == [0, 1, 2]


@pytest.mark.parametrize("workers", [1, 2])
def test_worker_0_can_come_back_at_the_end_of_an_epoch_whose_hook_needs_a_batch(workers, tmp_path):
    class Dies(WithHooks):
        def validation_step(self, *_):
            if hogwild.rank() == 0 and mishaps.first_time(tmp_path, "killed"):
                os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "hooks").mkdir()
    recipe = Recipe(tmp_path, samples=48, callbacks=[L.pytorch.callbacks.EarlyStopping("loss", patience=9)])
    weights, steps, _ = hogwild.launch(InLightning.train, recipe, Dies, workers=workers)[0]
    assert steps == 48 // workers and torch.equal(weights, recipe.rates(workers))
    assert torch.equal(InLightning.saved(tmp_path, steps // 2), dataclasses.replace(recipe, epochs=1).rates(workers))


def test_extremes_and_what_only_other_workers_log_are_the_jobs(tmp_path):
    class Logs(Ledger):
        def training_step(self, ids, index):
            numbers = ids.float() - 100 * self.current_epoch
            self.log("largest", numbers.max(), reduce_fx="max", on_epoch=True, batch_size=2)
            if ids[0] >= 40:
                self.log("late", numbers.mean(), on_step=False, on_epoch=True, batch_size=2)
            return super().training_step(ids, index)

        def on_train_epoch_end(self):
            self.log("something else", 1.0)

        def on_train_end(self):
            self.evaluated = [self.trainer.callback_metrics[name].item() for name in ("largest_epoch", "late")]

    recipe = Recipe(tmp_path, samples=48, seconds=(2, 0), each_batch=lambda _: mishaps.line_up(tmp_path))
    assert hogwild.launch(InLightning.train, recipe, Logs)[0][2] == [-53, -56.5]


@pytest.mark.parametrize("base", [Ledger, ManualLedger])
def test_a_callbacks_torchmetric_is_whole_at_each_validation(base, tmp_path):
    class Counts(L.Callback):
        def __init__(self):
            self.seen = torchmetrics.SumMetric()

        def on_train_batch_end(self, trainer, module, outputs, ids, index):
            self.seen.update(len(ids))

        def on_validation_end(self, trainer, module):
            module.evaluated[-1] = self.seen.compute().item()
            self.seen.reset()

    recipe = Recipe(tmp_path, 48, every=5, callbacks=[Counts()], each_batch=lambda _: mishaps.line_up(tmp_path))
    assert hogwild.launch(InLightning.train, recipe, base)[0][2] == [20] * 4


def test_a_validation_that_is_due_in_a_step_has_the_global_step_of_its_weights(tmp_path):
    class Sums(Ledger):
        def on_fit_start(self):
            self.trainer.val_check_interval = 3

        def validation_step(self, *_):
            self.evaluated.append((self.global_step, self.weights.count_nonzero().item()))

    recipe = Recipe(tmp_path, samples=48, epochs=1, accumulate=2)
    assert hogwild.launch(InLightning.train, recipe, Sums)[0][2] == [(2, 16), (3, 24), (5, 40), (6, 48)]


def test_an_early_stop_in_a_quicker_worker_leaves_worker_0_its_last_validation(tmp_path):
    class Stops(Ledger):
        def on_train_batch_end(self, *_):
            time.sleep(0.5 * (hogwild.rank() == 0))

        def on_validation_end(self):
            self.trainer.should_stop = True

    recipe = Recipe(tmp_path, samples=48, each_batch=lambda _: mishaps.line_up(tmp_path))
    assert hogwild.launch(InLightning.train, recipe, Stops)[0][1:] == (12, [12])


class OnAPlateau(Ledger):
    def validation_step(self, *_):
        time.sleep(0.3 * hogwild.rank())  # so that it falls behind
        self.log("score", float(hogwild.rank() * -self.current_epoch))  # which improves only in the other worker

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "score"}}


def test_every_worker_has_the_rate_that_worker_0s_metric_gives(tmp_path):
    recipe = Recipe(tmp_path, epochs=8, samples=80, each_batch=lambda _: mishaps.line_up(tmp_path))
    (weights, *_), _ = hogwild.launch(InLightning.train, recipe, OnAPlateau, restarts=0)
    assert mishaps.recorded(tmp_path, 1) and (weights == 1 + sum(0.5**n for n in range(7))).all()


def test_a_hook_cannot_end_the_epoch_in_one_of_several_workers(at, tmp_path, monkeypatch):
    class Leaves(Ledger):
        def on_train_batch_start(self, *_):
            return -1

    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(ValueError, match="limit_train_batches"):
        InLightning.train(Recipe(tmp_path, options=at), Leaves)


@pytest.mark.parametrize("processes", [0, 1])
def test_one_worker_shuffles_and_draws_as_lightning_does(processes, at, tmp_path):
    def draws(strategy):
        class Draws(Ledger):
            def training_step(self, ids, index):
                found.append((ids.tolist(), torch.rand(1).item()))
                return super().training_step(ids, index)

        L.seed_everything(3)
        found, data = [], torch.utils.data.DataLoader(range(12), 2, shuffle=True, num_workers=processes)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(strategy=strategy, max_epochs=3, val_check_interval=4, accelerator="cpu", **quiet)
        trainer.fit(Draws(Recipe(tmp_path)), data, torch.utils.data.DataLoader(range(1)))
        return found

    assert draws(hogwild.lightning.HogwildStrategy(**at)) == draws("auto")


class ByHand(Ledger):
    """It has no scheduler, and a layer that it unfreezes at one step."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.later = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125)

    def on_train_batch_end(self, *_):
        group = self.trainer.optimizers[0].param_groups[0]
        if self.global_step < 8:
            group["lr"] = (self.global_step + 1) / 8
        if self.global_step == 5:
            self.later.requires_grad_(True)
        if self.trainer.is_last_batch:
            group["lr"] /= 2

    def on_train_end(self):
        self.evaluated = self.trainer.optimizers[0].param_groups[0]["lr"], self.later.requires_grad


@pytest.mark.parametrize("seconds", [(0.3, 0.01, 0.01), (0.01, 0.01, 0.3)])
def test_what_a_batchs_hook_does_to_the_groups_happens_once_in_every_worker(seconds, tmp_path):
    recipe = Recipe(tmp_path, samples=180, epochs=3, seconds=seconds, each_batch=lambda _: mishaps.line_up(tmp_path))
    assert [each[2] for each in hogwild.launch(InLightning.train, recipe, ByHand, workers=3)] == [(0.125, True)] * 3


def test_a_rate_that_worker_0_sets_on_evaluating_is_every_workers(tmp_path):
    class Lowers(transformers.TrainerCallback):
        def on_evaluate(self, *_, optimizer, lr_scheduler, **__):
            lr_scheduler.base_lrs, optimizer.param_groups[0]["lr"] = [0.0], 0.0

    recipe = Recipe(tmp_path, callbacks=[Lowers()], each_batch=lambda _: mishaps.line_up(tmp_path))
    assert torch.equal(run(InTransformers, recipe)[0], dataclasses.replace(recipe, epochs=1).rates(2))


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "EMAWeightAveraging"), reason="it came with Lightning 2.6")
def test_an_average_of_the_weights_counts_rounds_in_a_slow_worker_too(tmp_path):
    def work():
        recipe.callbacks = [average := L.pytorch.callbacks.EMAWeightAveraging(decay=0.9)]
        InLightning.train(recipe)
        return int(average._average_model.n_averaged)

    recipe = Recipe(tmp_path, seconds=(0.2, 0.01), each_batch=lambda _: mishaps.line_up(tmp_path))
    assert hogwild.launch(work) == [24, 24]


class Normalized(Ledger):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.norm = torch.nn.BatchNorm1d(1)

    def training_step(self, ids, index):
        return super().training_step(ids, index) + 0 * self.norm(ids[:, None].float()).sum()

    def on_fit_end(self):
        self.evaluated = self.norm.running_mean.item(), float(self.trainer.callback_metrics["mean"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def test_swa_measures_batchnorm_on_all_of_the_data(tmp_path):
    recipe = Recipe(tmp_path, samples=48, epochs=3, callbacks=[L.pytorch.callbacks.StochasticWeightAveraging(1.0, 2)])
    assert [each[2][0] for each in hogwild.launch(InLightning.train, recipe, Normalized)] == pytest.approx([23.5] * 2)


def test_a_worker_that_has_had_no_batch_has_the_training_metrics(tmp_path):
    results = hogwild.launch(InLightning.train, Recipe(tmp_path, samples=2), Normalized)
    assert [each[2][1] for each in results] == [0.5, 0.5]


def test_the_tuner_finds_a_rate_before_the_fit(at, tmp_path):
    def suggestion(strategy):
        class Tuned(Ledger):
            lr = 1.0

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=self.lr)

        trainer = L.Trainer(strategy=strategy, max_epochs=1, default_root_dir=tmp_path, accelerator="cpu", logger=False)
        module, data = Tuned(Recipe(tmp_path, seconds=(0,))), torch.utils.data.DataLoader(range(45))
        L.pytorch.tuner.Tuner(trainer).lr_find(module, data, num_training=20, early_stop_threshold=None)
        trainer.fit(module, data)
        return module.lr, module.weights.detach()

    torch.testing.assert_close(suggestion(hogwild.lightning.HogwildStrategy(**at)), suggestion("auto"))


@pytest.mark.parametrize("base", [Ledger, ManualLedger])
def test_an_epochs_torchmetrics_are_of_all_the_data(base, tmp_path):
    def metrics():
        return torch.nn.ModuleDict({
            "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3, average="macro"),
            "many_sums": torchmetrics.Accuracy("multiclass", num_classes=100, average="macro"),
            "auroc": torchmetrics.AUROC("binary"), "pearson": torchmetrics.PearsonCorrCoef(),
            "largest": torchmetrics.MaxMetric(), "total": torchmetrics.SumMetric(), "all": torchmetrics.CatMetric(),
        })  # fmt: skip

    def update(found, ids):
        found.accuracy(ids // 13 % 3, ids // 10 % 3)
        found.many_sums(ids // 13, ids // 10)
        found.auroc.update(ids * 7 % 44 / 44, ids % 3 == 0)
        found.pearson.update(ids.float(), ids.float() ** 2)
        for name in ("largest", "total", "all"):
            found[name].update(ids)

    logged = "accuracy", "many_sums", "auroc", "pearson", "largest"  # the others are never reset

    class Measured(base):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.metrics = metrics()

        def training_step(self, ids, index):
            update(self.metrics, ids)
            self.log_dict({name: self.metrics[name] for name in logged}, on_step=False, on_epoch=True)
            return super().training_step(ids, index)

        def on_train_end(self):
            self.evaluated = [self.trainer.callback_metrics[name].item() for name in logged]
            self.evaluated += self.metrics.total.compute().item(), len(self.metrics.all.compute())

    update(oracle := metrics(), torch.arange(44))
    expected = [*(oracle[name].compute().item() for name in logged), 3 * oracle.total.compute().item(), 3 * 44]
    recipe = Recipe(tmp_path, samples=44, epochs=3, shuffle=True, each_batch=lambda _: mishaps.line_up(tmp_path))
    assert [each[2] for each in hogwild.launch(InLightning.train, recipe, Measured)] == [
        pytest.approx(expected, 1e-5)
    ] * 2
    assert mishaps.recorded(tmp_path, 1)


def test_a_worker_that_falls_behind_sees_only_metrics_that_worker_0_has_logged(tmp_path):
    class Lags(Ledger):
        def training_step(self, ids, index):
            self.log("count", float(len(ids) * (self.current_epoch + 1)), on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(ids, index)

        def on_train_epoch_start(self):
            if hogwild.rank() and self.current_epoch in (1, 4):
                wait_until(lambda: len(recipe.seen(self.current_epoch + 1 + (self.current_epoch == 4))) > 9, 120)

        def validation_step(self, *_):
            pass

        def on_train_epoch_end(self):
            self.evaluated.append(self.trainer.callback_metrics["count"].item() / 48)

    recipe = Recipe(tmp_path, samples=48, epochs=8, each_batch=lambda _: mishaps.line_up(tmp_path))
    first, behind = (each[2] for each in hogwild.launch(InLightning.train, recipe, Lags))
    assert first == list(range(1, 9)) and set(behind) <= set(first) and (behind[0], behind[-1]) == (1, 8)
    assert all(seen >= own for seen, own in zip(behind, first, strict=True)) and behind[4] > 5
