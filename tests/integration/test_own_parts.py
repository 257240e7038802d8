"""Where each worker has its own part of the data, every step is still made once, and every save has them all."""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import time
import warnings

import lightning as L
import mishaps
import pytest
import torch
import transformers
from ledgers import InLightning, InTransformers, Ledger, ManualLedger, Recipe
from support import exported

import hogwild

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600), pytest.mark.usefixtures("shm")]

# How to train, and what makes the parts the workers' own. An epoch of 48 samples has 12 steps in each of two.
WAYS = {
    "manual optimization": (InLightning, functools.partial(InLightning.train, kind=ManualLedger), "split"),
    "Lightning's stream": (InLightning, InLightning.train, "stream"),
    "transformers' stream": (InTransformers, InTransformers.train, "stream"),
}
in_every_way = pytest.mark.parametrize("way", WAYS)


def run(way, recipe, workers=2):
    def work():
        L.seed_everything(hogwild.rank() + 10 * int(os.environ["HOGWILD_RESTARTS"]))
        # Lightning's own split always shuffles, and so does a lone worker's loader, from the global generator.
        data = "loader" if recipe.shuffle and WAYS[way][2] == "split" else WAYS[way][2]
        return WAYS[way][1](dataclasses.replace(recipe, data=data))

    results = hogwild.launch(work, workers=workers, dir=recipe.folder / "run")
    for weights, *_ in results:
        assert torch.equal(weights, exported(recipe.folder / "run")["weights"])
    return results[0]


def seen(folder):
    return sorted(sample for rank in (0, 1) for _, ids in mishaps.recorded(folder, rank) for sample in ids)


@in_every_way
def test_each_save_has_exactly_the_steps_before_it(way, tmp_path):
    recipe = Recipe(tmp_path, samples=48, max_steps=24, every=5, seconds=(0.005, 0.05))
    weights, steps, evaluated = run(way, recipe)
    assert (steps, evaluated[:4]) == (24, [5, 10, 15, 20]) and torch.equal(weights, recipe.rates(2))
    for step in (5, 10, 15, 20):
        assert torch.equal(WAYS[way][0].saved(tmp_path, step), dataclasses.replace(recipe, max_steps=step).rates(2))
    if WAYS[way][0] is InTransformers:
        assert json.loads((tmp_path / "checkpoint-20/trainer_state.json").read_text())["num_input_tokens_seen"] == 80


@in_every_way
@pytest.mark.parametrize(("workers", "victim"), [(1, 0), (2, 1)])
def test_a_restart_in_a_shuffled_epoch_skips_and_repeats_nothing(way, workers, victim, tmp_path):
    def kill(step):
        torch.rand(hogwild.rank() + 1)  # as dropout does
        if hogwild.rank() == victim and step == 17 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    recipe = Recipe(tmp_path, samples=24 * workers, max_steps=24, shuffle=True, each_batch=kill)
    weights, steps, _ = run(way, recipe, workers)
    assert (tmp_path / "killed").exists() and seen(tmp_path) == sorted(2 * list(range(recipe.samples)))
    assert steps == 24 and weights.sum() == recipe.rates(workers).sum()


@pytest.mark.parametrize("way", ["manual optimization", "transformers' stream"])
def test_a_worker_that_dies_while_evaluating_evaluates_again_and_makes_no_step_twice(way, tmp_path):
    def die(*_, **__):
        if hogwild.rank() == 0 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    base, hook = (L.Callback, "on_validation_end") if "manual" in way else (transformers.TrainerCallback, "on_evaluate")
    recipe = Recipe(tmp_path, samples=48, max_steps=24, every=5, callbacks=[type("Dies", (base,), {hook: die})()])
    weights, _, evaluated = run(way, recipe)
    assert evaluated[:4] == [5, 10, 15, 20] and torch.equal(weights, recipe.rates(2))


def test_a_restart_loses_no_batch_that_a_script_was_accumulating(tmp_path):
    def kill(_):
        if len(mishaps.recorded(tmp_path, 0)) == 5 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    recipe = Recipe(tmp_path, samples=24, accumulate=3, each_batch=kill)
    assert torch.equal(run("manual optimization", recipe, workers=1)[0], recipe.rates(1))


@pytest.mark.parametrize("options", [{"staleness": "plain"}, {"local_steps": 2}], ids=["server", "local"])
def test_nor_if_only_one_of_two_optimizers_was(options, tmp_path):
    class Two(ManualLedger):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.rarely = torch.nn.Parameter(torch.zeros(recipe.samples))

        def configure_optimizers(self):
            return torch.optim.SGD([self.weights], lr=1), torch.optim.SGD([self.rarely], lr=1)

        def training_step(self, ids, index):
            if (self.current_epoch, index) == (1, 5) and mishaps.first_time(tmp_path, "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            self.manual_backward(-self.weights[ids].sum() - self.rarely[ids].sum())
            for optimizer in self.optimizers()[: 1 + (index % 3 == 2)]:
                optimizer.step()
                optimizer.zero_grad()

        def on_train_end(self):
            self.evaluated = self.rarely.tolist()

    def work():
        warnings.simplefilter("ignore", hogwild.HogwildWarning)  # that local optimizers' state starts again
        return InLightning.train(Recipe(tmp_path, 24, options=options), Two)

    ((weights, steps, rarely),) = hogwild.launch(work, workers=1)
    assert weights.tolist() == rarely == [2] * 24 and steps == 32


def test_a_restart_resumes_a_step_that_takes_an_iterator(tmp_path):
    class TakesTwo(Ledger):
        def training_step(self, dataloader_iter):
            ids = torch.cat([next(dataloader_iter)[0] for _ in range(2)])
            return super().training_step(ids, None) / 2

    def kill(step):
        if step == 3 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    ((weights, *_),) = hogwild.launch(InLightning.train, Recipe(tmp_path, 24, each_batch=kill), TakesTwo, workers=1)
    assert torch.equal(2 * weights, Recipe(tmp_path, 24, accumulate=2).rates(1))


@in_every_way
def test_a_stop_in_one_worker_ends_both_with_the_same_model(way, tmp_path):
    recipe = Recipe(tmp_path, samples=8_000, max_steps=4_000, seconds=(0.01, 0.1))
    recipe.each_batch = lambda step: hogwild.rank() == 1 and step >= 5
    weights, steps, _ = run(way, recipe)
    assert 5 < steps < 2_000 and weights.nonzero().flatten().tolist() == seen(tmp_path)


class Doubles(Ledger):
    scale = 1

    def training_step(self, ids, index):
        if self.global_step == 5:
            self.scale = 2
        return self.scale * super().training_step(ids, index)


def test_an_attribute_that_is_set_at_one_step_is_set_in_every_worker(tmp_path, capfd):
    recipe = Recipe(tmp_path, samples=48, data="split", seconds=(0.005, 0.1))
    (weights, *_), _ = hogwild.launch(InLightning.train, recipe, Doubles)
    assert torch.equal(weights, recipe.rates(2) + recipe.rates(2, first_step=5))
    assert capfd.readouterr().err.count("changes an attribute at certain steps") == 1


class DoublesLater(Ledger):
    scale = 1

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.scale = 2

    def training_step(self, ids, index):
        return self.scale * super().training_step(ids, index)


class ChangesItsLoss(Ledger):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.loss, self.scales = torch.nn.Identity(), {"loss": 1}
        self.hparams.scale = 1

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.loss, self.scales["loss"], self.hparams.scale = self.new_loss(), 1 / 8, 4

    def new_loss(self):
        return torch.nn.LeakyReLU(4)

    def training_step(self, ids, index):
        below_zero = super().training_step(ids, index) - 1
        return self.loss(below_zero) * self.scales["loss"] * self.hparams.scale


def test_a_restart_that_would_lose_what_the_steps_use_is_an_error(tmp_path):
    class Unkept(ChangesItsLoss):
        def new_loss(self):
            return torch.nn.PReLU(init=4).requires_grad_(False)

    def kill(step):
        if step == 30 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(hogwild.HogwildError, match=r"had set model\.loss, which cannot be kept"):
        hogwild.launch(InLightning.train, Recipe(tmp_path, 24, 3, each_batch=kill), Unkept, workers=1)


@pytest.mark.parametrize(("kind", "first_step"), [(Doubles, 5), (DoublesLater, 12), (ChangesItsLoss, 12)])
def test_a_restarted_worker_has_what_its_hooks_had_set(kind, first_step, tmp_path):
    def kill(step):
        if step == 30 and mishaps.first_time(tmp_path, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    recipe = Recipe(tmp_path, samples=24, epochs=3, each_batch=kill)
    ((weights, *_),) = hogwild.launch(InLightning.train, recipe, kind, workers=1)
    assert torch.equal(weights, recipe.rates(1) + recipe.rates(1, first_step=first_step))


def test_a_job_that_is_terminated_resumes_with_no_step_made_twice(tmp_path):
    def terminate(step):
        if step == 7 and mishaps.first_time(tmp_path, "terminated"):
            os.kill(os.getpid(), signal.SIGTERM)

    def work():
        with contextlib.suppress(SystemExit):
            return InLightning.train(recipe, ManualLedger)[0]

    recipe = Recipe(tmp_path, samples=24, each_batch=terminate)
    assert hogwild.launch(work, workers=1, dir=tmp_path / "run") == [None]
    assert torch.equal(hogwild.launch(work, workers=1, dir=tmp_path / "run")[0], recipe.rates(1))


def test_workers_that_differ_on_sharing_are_an_error(tmp_path):
    def work():
        time.sleep(hogwild.rank())
        InLightning.train(Recipe(tmp_path, samples=4_000), Doubles if hogwild.rank() else Ledger)

    with pytest.raises(hogwild.HogwildError, match="only one can share the batches"):
        hogwild.launch(work, restarts=0)
