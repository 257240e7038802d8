"""`HogwildStrategy` beside Lightning's own single device, which is the oracle."""

import copy
import os
import signal
import time
import warnings
from pathlib import Path

import lightning as L
import mishaps
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support import assert_same, cli, model_status, shared_copy, wait_until
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hogwild
from hogwild.lightning import HogwildStrategy

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def data(count, seed, shuffle=False, batch=16):
    x = torch.randn(count, 10, generator=torch.Generator().manual_seed(seed))
    y = (x @ torch.randn(10, 4, generator=torch.Generator().manual_seed(99))).argmax(1)
    return DataLoader(TensorDataset(x, y, torch.arange(count)), batch, shuffle=shuffle)


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=1e-2)


class Net(L.LightningModule):
    def __init__(self, optimizers=adam):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(10, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh())
        self.head, self.make = nn.Linear(32, 4), optimizers

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        scores = self(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(scores, batch[1]))
        self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return self.make(self)


class TwoOptimizers(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = adam(self.backbone), torch.optim.RMSprop(self.head.parameters(), lr=1e-3)
        return [first, second], [lr_scheduler.ExponentialLR(second, 0.9)]


class Unfreezing(Net):
    def configure_optimizers(self):
        self.backbone.requires_grad_(False)
        return adam(self.head)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.backbone.parameters()), "lr": 3e-3})


class Clamping(Net):
    def on_train_batch_end(self, *_):
        self.head.weight.data.clamp_(-0.1, 0.1)


def one_cycle(module):
    groups = [{"params": module.backbone.parameters()}, {"params": module.head.parameters(), "weight_decay": 0.3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=module.trainer.estimated_stepping_batches)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def plateau(module):
    optimizer = torch.optim.SGD(module.named_parameters(), lr=0.1, momentum=0.9)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


def stepwise(module):
    optimizer = torch.optim.Adagrad(module.parameters(), lr=0.1, initial_accumulator_value=0.2)
    return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


RECIPES = {
    "adam": lambda: (Net(), {}),
    "accumulation": lambda: (Net(one_cycle), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "plateau": lambda: (Net(plateau), {}),
    "epoch schedule": lambda: (Net(stepwise), {"val_check_interval": 0.5}),
    "max_steps": lambda: (Net(one_cycle), {"max_steps": 17, "max_epochs": -1}),
    "two optimizers": lambda: (TwoOptimizers(), {}),
    "unfreezing": lambda: (Unfreezing(), {}),
    "finetuning": lambda: (Net(lambda module: adam(module.head)), {"callbacks": [BackboneFinetuning(1)]}),
    "early stopping": lambda: (Net(), {"max_epochs": 9, "callbacks": [EarlyStopping("val_loss", 9, patience=3)]}),
}
OTHERS = {
    "clamping": lambda: (Clamping(), {}),
}
WeightAveraging = getattr(L.pytorch.callbacks, "WeightAveraging", None)
needs_averaging = pytest.mark.skipif(WeightAveraging is None, reason="WeightAveraging came with Lightning 2.6")
if WeightAveraging:
    OTHERS["averaging"] = lambda: (Net(), {"callbacks": [WeightAveraging()]})


def trainer_for(folder, strategy="auto", **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    defaults = {"max_epochs": 4, "logger": CSVLogger(folder), "default_root_dir": folder, "accelerator": "cpu"}
    return L.Trainer(strategy=strategy, **quiet | defaults | settings)


def fit(recipe, folder, strategy="auto", more=(), ckpt_path=None, **changes):
    module, settings = recipe()
    trainer = trainer_for(
        folder, strategy, **settings | changes | {"callbacks": [*settings.get("callbacks", ()), *more]}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, data(80, 1), data(32, 2), ckpt_path=ckpt_path)
    trainer.warnings = {str(each.message) for each in caught}
    return trainer


def assert_same_fit(ours, theirs):
    assert (ours.global_step, ours.current_epoch) == (theirs.global_step, theirs.current_epoch)
    assert_same(ours.lightning_module, theirs.lightning_module, **CLOSE)
    for got, expected in zip(ours.optimizers, theirs.optimizers, strict=True):
        assert type(got) is type(expected)
        torch.testing.assert_close(got.state_dict()["state"], expected.state_dict()["state"], **CLOSE)
        assert [group["lr"] for group in got.param_groups] == [group["lr"] for group in expected.param_groups]


@pytest.mark.parametrize("name", RECIPES | OTHERS)
def test_one_worker_ends_where_lightning_ends(name, at, tmp_path):
    recipe = (RECIPES | OTHERS)[name]
    theirs, ours = fit(recipe, tmp_path / "torch"), fit(recipe, tmp_path / "ours", HogwildStrategy(**at))
    assert_same_fit(ours, theirs)
    assert ours.warnings <= theirs.warnings
    assert model_status(at)["version"] * len(ours.optimizers) == ours.global_step
    got, expected = (torch.load(each.checkpoint_callback.best_model_path) for each in (ours, theirs))
    torch.testing.assert_close(got["state_dict"], expected["state_dict"], **CLOSE)
    torch.testing.assert_close(got["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"], **CLOSE)
    if name != "averaging":
        assert_same(shared_copy(recipe()[0], at), theirs.lightning_module, **CLOSE)


LOCAL = {"lbfgs": lambda: (Net(lambda module: torch.optim.LBFGS(module.parameters(), lr=0.1, max_iter=2)), {})}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", RECIPES | OTHERS | LOCAL)
def test_with_local_steps_one_worker_is_lightning_exactly(name, overlap, at, tmp_path):
    recipe, strategy = (RECIPES | OTHERS | LOCAL)[name], HogwildStrategy(local_steps=3, overlap=overlap, **at)
    theirs, ours = fit(recipe, tmp_path / "torch"), fit(recipe, tmp_path / "ours", strategy)
    assert_same(ours.lightning_module, theirs.lightning_module, rtol=0, atol=0)
    assert ours.warnings <= theirs.warnings
    assert 0 < model_status(at)["version"] < ours.global_step
    if name != "averaging":
        assert_same(shared_copy(recipe()[0], at), theirs.lightning_module)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_precisions(precision, at, tmp_path):
    def recipe():
        return Net(lambda module: torch.optim.SGD(module.parameters(), 0.05)), {"precision": precision}

    theirs, ours = fit(recipe, tmp_path / "torch"), fit(recipe, tmp_path / "ours", HogwildStrategy(**at))
    assert_same(ours.lightning_module, theirs.lightning_module, rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", ["accumulation", "two optimizers", "unfreezing"])
def test_on_a_gpu(name, precision, at, tmp_path):
    settings = {"accelerator": "cuda", "devices": 1, "precision": precision}

    def recipe():
        module, own = RECIPES[name]()
        if name == "accumulation":  # Lightning cannot clip for a fused optimizer in mixed precision
            module.make = adam
        return module, own | settings

    theirs, ours = fit(recipe, tmp_path / "torch"), fit(recipe, tmp_path / "ours", HogwildStrategy(**at))
    tolerance = CLOSE if precision == "32-true" else {"rtol": 0, "atol": 5e-3}
    assert ours.strategy.root_device.type == "cuda"
    assert ours.warnings <= theirs.warnings
    assert_same(ours.lightning_module, theirs.lightning_module, **tolerance)
    assert_same(shared_copy(recipe()[0], at), theirs.lightning_module, **tolerance)


class CrashAt(L.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch:
            raise mishaps.Crash


@pytest.mark.parametrize("batch", [0, 3, 5, 8, 11])
@pytest.mark.parametrize("name", RECIPES)
def test_a_restarted_worker_goes_on_from_its_place(name, batch, at, tmp_path, monkeypatch):
    theirs = fit(RECIPES[name], tmp_path / "torch")
    with pytest.raises(mishaps.Crash):
        fit(RECIPES[name], tmp_path, HogwildStrategy(**at), [CrashAt(batch)])
    monkeypatch.setenv("HOGWILD_RESTARTS", "1")
    ours = fit(RECIPES[name], tmp_path, HogwildStrategy(**at))
    assert_same_fit(ours, theirs)
    assert len(list(tmp_path.glob("lightning_logs/*/checkpoints/*"))) == 1
    again = fit(RECIPES[name], tmp_path, HogwildStrategy(**at)) if name != "early stopping" else ours
    assert_same_fit(again, theirs)
    assert again.checkpoint_callback.best_model_path == ours.checkpoint_callback.best_model_path


@needs_averaging
def test_what_a_restart_loses_is_named(at, tmp_path):
    with pytest.raises(mishaps.Crash):
        fit(OTHERS["averaging"], tmp_path, HogwildStrategy(**at), [CrashAt(7)])
    told = fit(OTHERS["averaging"], tmp_path, HogwildStrategy(**at)).warnings
    assert any("WeightAveraging.on_save_checkpoint() is not kept" in each for each in told)


@pytest.mark.parametrize("saver", ["torch", "hogwild"])
def test_a_checkpoint_resumes_as_in_lightning_whatever_the_server_has(saver, at, tmp_path, caplog):
    recipe, keep = RECIPES["epoch schedule"], [ModelCheckpoint(tmp_path / "kept", "{epoch}", save_top_k=-1)]
    fit(recipe, tmp_path, HogwildStrategy(**at) if saver == "hogwild" else "auto", keep, val_check_interval=1.0)
    start = {"ckpt_path": tmp_path / "kept/epoch=1.ckpt", "val_check_interval": 1.0}
    assert_same_fit(fit(recipe, tmp_path, HogwildStrategy(**at), **start), fit(recipe, tmp_path, **start))
    assert ("afresh, in place of the model at version 20" in caplog.text) == (saver == "hogwild")


def test_each_fit_has_its_own_model(serve, tmp_path):
    address, theirs = serve().address, fit(RECIPES["adam"], tmp_path)
    for _ in range(2):
        ours = fit(RECIPES["adam"], tmp_path, HogwildStrategy(address=address))
        assert_same_fit(ours, theirs)
        assert ours.warnings <= theirs.warnings
    for trainer in (ours, theirs):
        trainer.fit_loop.max_epochs = 6
        trainer.fit(trainer.lightning_module, data(80, 1), data(32, 2))
    assert_same_fit(ours, theirs)


class OwnStep(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda module: torch.optim.NAdam(module.parameters()), "no update rule for .*NAdam. Use .*AdamW.*LocalSteps"),
        (lambda module: OwnStep(module.parameters()), "OwnStep has its own step.*local_steps="),
        (lambda module: None, "returned no optimizer"),
    ],
)
def test_an_optimizer_that_we_lack_is_an_error(make, words, at, tmp_path):
    with pytest.raises(ValueError, match=words):
        fit(lambda: (Net(make), {}), tmp_path, HogwildStrategy(**at))


def test_bad_options_are_errors_at_once(tmp_path):
    with pytest.raises(TypeError, match="stalenes"):
        HogwildStrategy(stalenes="auto")
    with pytest.raises(ValueError, match="overlap= goes with local_steps="):
        HogwildStrategy(overlap=True)
    with pytest.raises(ValueError, match="staleness= is not an option of LocalSteps"):
        HogwildStrategy(local_steps=5, staleness="auto")
    with pytest.raises(ValueError, match="hogwild run -n 2"):
        fit(RECIPES["adam"], tmp_path, HogwildStrategy(), devices=2)


def test_another_number_of_workers_is_an_error_if_each_had_its_own_data(at, tmp_path, monkeypatch):
    fit(RECIPES["two optimizers"], tmp_path, HogwildStrategy(**at))
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(hogwild.MismatchError, match=r"trained by 1 worker.* now there are 2"):
        fit(RECIPES["two optimizers"], tmp_path, HogwildStrategy(**at))


def test_data_that_cannot_be_split_is_said_not_to_be(at, tmp_path, monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data(32, 1).dataset)

    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.warns(UserWarning, match="cannot be split"):
        trainer_for(tmp_path, HogwildStrategy(wait=False, **at)).fit(Net(), DataLoader(Stream(), 16))


# With two workers.


class Watched(Net):
    def __init__(self, folder, each_batch=lambda module: None):
        super().__init__(one_cycle)
        self.folder, self.each_batch = folder, each_batch

    def prepare_data(self):
        time.sleep(1)
        with Path(self.folder, "prepared").open("a") as file:
            file.write("once")

    def setup(self, stage):
        assert Path(self.folder, "prepared").exists()

    def training_step(self, batch, index):
        self.each_batch(self)
        mishaps.record(self.folder, [self.current_epoch, batch[2].tolist()])
        return super().training_step(batch, index)


def test_two_workers_share_the_data_and_one_saves_and_both_have_its_best_model(shm, tmp_path):
    def work():
        def hold_back(module):
            mishaps.line_up(tmp_path)
            time.sleep(0.1 * hogwild.rank())

        best = ModelCheckpoint(monitor="val_loss", save_last=True)
        trainer = trainer_for(tmp_path, HogwildStrategy(), callbacks=[best], max_epochs=2)
        with warnings.catch_warnings(record=True) as caught:
            trainer.fit(module := Watched(tmp_path, hold_back), data(160, 1, shuffle=True), data(32, 2))
        assert hogwild.rank() or (tmp_path / "prepared").read_text() == "once"  # test() prepares again
        trainer.save_checkpoint(tmp_path / "own.ckpt")
        last = copy.deepcopy(module.state_dict())
        (tested,) = trainer.test(ckpt_path="best", dataloaders=data(32, 2), verbose=False)
        assert tested["val_loss"] == pytest.approx(best.best_model_score)
        return last, [str(each.message) for each in caught if "hogwild" in each.filename], best.best_model_path

    (first, told, best), (last, also_told, also_best) = hogwild.launch(work, dir=tmp_path / "run", restarts=0)
    assert told == also_told == []
    orders = [
        [n for rank in (0, 1) for when, numbers in mishaps.recorded(tmp_path, rank) if when == epoch for n in numbers]
        for epoch in (0, 1)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(160))
    assert orders[0] != orders[1]
    assert [each.name for each in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]
    assert len(list(tmp_path.glob("lightning_logs/version_0/checkpoints/*"))) == 2
    torch.testing.assert_close(torch.load(tmp_path / "own.ckpt")["state_dict"], first, rtol=0, atol=0)
    assert best == also_best
    assert "version 20" in cli("export", tmp_path / "run", tmp_path / "model.pt").stdout
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), dict(last), rtol=0, atol=0)


def test_with_data_of_their_own_the_workers_wait_and_end_alike(shm, tmp_path):
    class Slow(TwoOptimizers):
        def on_train_batch_start(self, *_):
            time.sleep(0.3 * hogwild.rank())

    def work():
        (trainer := trainer_for(tmp_path, HogwildStrategy(), max_epochs=2)).fit(
            module := Slow(), data(160, 1), data(32, 2)
        )
        return dict(module.state_dict()), torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]

    (first, saved), (other, _) = hogwild.launch(work, dir=tmp_path / "run", restarts=0)
    assert "version 20" in cli("export", tmp_path / "run", tmp_path / "model.pt").stdout
    torch.testing.assert_close((first, other, dict(saved)), (torch.load(tmp_path / "model.pt"),) * 3, rtol=0, atol=0)


@pytest.mark.parametrize("seeds", [(1, 2), (1, 1)])
def test_their_parts_fit_together_and_their_noise_differs_whatever_the_seeds(seeds, shm, tmp_path):
    class Noisy(TwoOptimizers):
        def training_step(self, batch, index):
            super().training_step(batch, index)
            self.found += [(number, torch.rand(1).item()) for number in batch[2].tolist()]

    def work():
        (module := Noisy()).found = []
        L.seed_everything(seeds[hogwild.rank()])
        trainer_for(tmp_path, HogwildStrategy(), max_epochs=1).fit(module, data(64, 1, shuffle=True))
        return module.found

    numbers, noise = zip(*(each for found in hogwild.launch(work, restarts=0) for each in found), strict=True)
    assert sorted(numbers) == list(range(64)) and len(set(noise)) == 64


class Counting(L.LightningModule):
    """Each worker has a weight that counts its steps."""

    def __init__(self, seconds=(0, 0)):
        super().__init__()
        self.counts, self.seconds = nn.ParameterList([torch.zeros(1), torch.zeros(1)]), seconds[hogwild.rank()]

    def training_step(self, batch, index):
        time.sleep(self.seconds)
        return -self.counts[hogwild.rank()].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def test_with_local_steps_a_restarted_worker_repeats_what_it_had_not_sent(shm, tmp_path):
    class Dies(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6 and os.environ["HOGWILD_RESTARTS"] == "0":
                os.kill(os.getpid(), 9)

    def work():
        trainer = trainer_for(tmp_path, HogwildStrategy(local_steps=4), max_epochs=1, callbacks=[Dies()])
        with pytest.warns(UserWarning, match="the state of the optimizers is not kept"):
            trainer.fit(module := Counting(), data(160, 1))
        return module.counts[0].item()

    assert hogwild.launch(work, workers=1) == [10]


@pytest.mark.parametrize("seconds", [(0.2, 0), (0, 0.2)])
def test_a_later_fit_starts_from_all_of_the_first_ones_steps(seconds, shm, tmp_path):
    def work():
        module = Counting(seconds)
        for _ in range(2):
            trainer_for(tmp_path, HogwildStrategy(staleness="plain"), max_epochs=2).fit(module, data(160, 1))
        return sum(count.item() for count in module.counts)

    assert hogwild.launch(work, restarts=0) == [40, 40]


def test_a_late_worker_does_not_take_this_jobs_last_checkpoint_for_its_start(shm, tmp_path):
    def work():
        wait_until(lambda: hogwild.rank() == 0 or (tmp_path / "finished").exists(), 120)
        saver, last = ModelCheckpoint(tmp_path, save_last=True), tmp_path / "last.ckpt"
        trainer = trainer_for(tmp_path, HogwildStrategy(staleness="plain"), max_epochs=2, callbacks=[saver])
        trainer.fit(module := Counting(), data(160, 1), ckpt_path=last if last.exists() else None)
        (tmp_path / "finished").touch()
        return [count.item() for count in module.counts]

    assert hogwild.launch(work, restarts=0)[1] == [20, 0]


@needs_averaging
def test_an_export_is_said_to_lack_averaged_weights(at, tmp_path, caplog):
    fit(RECIPES["adam"], tmp_path, HogwildStrategy(**at))
    assert "changed after the last step" not in caplog.text
    fit(RECIPES["adam"], tmp_path, HogwildStrategy(**at, fresh=True), [WeightAveraging()])
    assert "changed after the last step" in caplog.text


def test_an_early_stop_ends_every_worker(shm, tmp_path):
    def work():
        stopping = [EarlyStopping("val_loss", min_delta=9, patience=2)] if hogwild.rank() == 0 else []
        trainer = trainer_for(tmp_path, HogwildStrategy(), max_epochs=100_000, callbacks=stopping)
        trainer.fit(Net(), data(160, 1), data(32, 2))
        trainer.test(ckpt_path="best", dataloaders=data(32, 2), verbose=False)
        return trainer.current_epoch

    first, second = hogwild.launch(work, restarts=0)
    assert first == 3 >= second


@pytest.mark.parametrize("victim", [0, 1])
def test_two_workers_match_one_process_though_a_worker_and_the_server_are_killed(victim, shm, tmp_path):
    def work(strategy, each_batch):
        best = ModelCheckpoint(monitor="accuracy", mode="max")
        trainer = trainer_for(tmp_path, strategy(), max_epochs=6, callbacks=[best], gradient_clip_val=1.0)
        trainer.fit(Watched(tmp_path, each_batch), data(4096, 1, shuffle=True, batch=32), data(512, 2, batch=512))
        return trainer.test(ckpt_path="best", dataloaders=data(4096, 3, batch=4096), verbose=False)[0]["accuracy"]

    def kill(module):
        mishaps.line_up(tmp_path)
        mishaps.kill_at(module.global_step, tmp_path, victim, worker_step=150, server_step=100)

    ours, _ = hogwild.launch(work, HogwildStrategy, kill, dir=tmp_path / "run")
    assert len(list(tmp_path.glob("killed-*"))) == 2
    steps = [len(mishaps.recorded(tmp_path, rank)) for rank in (0, 1)]
    assert sum(steps) == 768
    theirs = work(lambda: "auto", lambda module: None)
    print(f"accuracy: {ours:.4f} with two workers, {theirs:.4f} with one process; steps {steps}")
    assert ours > theirs - 0.015 > 0.9


# What a script is told.


def test_the_rank_the_gathered_metrics_and_the_predictions_are_the_jobs(shm, tmp_path):
    class Gathers(Net):
        def validation_step(self, batch, _):
            self.ids = [*getattr(self, "ids", []), batch[2]]

        def on_validation_epoch_end(self):
            ids = self.all_gather(torch.cat(self.ids))
            self.found = ids.dim(), self.trainer.world_size, int(self.all_gather(torch.tensor(len(ids))).sum())

        def predict_step(self, batch, _):
            return batch[2]

    def work():
        is_zero = L.pytorch.utilities.rank_zero_only(lambda: True)()
        trainer = trainer_for(tmp_path, HogwildStrategy(), max_epochs=1, num_sanity_val_steps=0)
        trainer.fit(module := Gathers(), data(64, 1), data(33, 2))
        return is_zero, trainer.world_size, module.found, torch.cat(trainer.predict(module, data(35, 3))).tolist()

    first, second = hogwild.launch(work, restarts=0)
    assert (first[:3], second[:3]) == ((True, 2, (1, 1, 33)), (None, 2, (1, 1, 33)))
    assert sorted(first[3] + second[3]) == list(range(35))


@pytest.mark.parametrize(
    "collective",
    [
        lambda module: module.all_gather(torch.ones(1)),
        lambda module: module.trainer.strategy.reduce(torch.ones(1)),
        lambda module: module.trainer.strategy.broadcast(1, src=1),
    ],
)
def test_a_collective_in_a_training_step_is_an_error(collective, at, tmp_path, monkeypatch):
    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(hogwild.HogwildError, match="needs the other workers' values"):
        trainer_for(tmp_path, HogwildStrategy(**at)).fit(Watched(tmp_path, collective), data(32, 1))


def test_validation_data_that_the_script_has_split_is_evaluated_whole(at, tmp_path):
    rows, trainer, module = data(32, 2).dataset, trainer_for(tmp_path, HogwildStrategy(**at)), Net()
    part = DataLoader(rows, 8, sampler=torch.utils.data.DistributedSampler(rows, 2, 1, shuffle=False))
    assert trainer.validate(module, part) == trainer_for(tmp_path).validate(module, DataLoader(rows, 8))


def test_idle_devices_are_named(at, tmp_path):
    class Eight(L.pytorch.accelerators.CPUAccelerator):
        get_parallel_devices = staticmethod(lambda devices: [torch.device("cuda", n) for n in range(devices)])

        def setup_device(self, device):
            raise mishaps.Crash

    with pytest.warns(hogwild.HogwildWarning, match="7 of the trainer's 8 are idle.*hogwild run -n 8"):
        with pytest.raises(mishaps.Crash):
            trainer_for(tmp_path, HogwildStrategy(**at), accelerator=Eight(), devices=8).fit(Net(), data(32, 1))


def test_slurms_signal_requeues_the_job_once_and_ends_no_worker(shm, tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")

    class Signalled(Net):
        def on_train_start(self):
            os.kill(os.getpid(), signal.SIGUSR1)

    hogwild.launch(lambda: trainer_for(tmp_path, HogwildStrategy()).fit(Signalled(), data(32, 1)), dir=tmp_path / "run")
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
