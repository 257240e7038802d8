"""A script's own barriers wait. The oracle is a file that each worker writes late, and the others read."""

import dataclasses
import os
import signal
import time

import accelerate
import lightning as L
import mishaps
import pytest
import transformers
from ledgers import InLightning, InTransformers, Ledger, ManualLedger, Recipe
from support import cli, torchrun

import hogwild
from hogwild.lightning import HogwildStrategy

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600), pytest.mark.usefixtures("shm")]


def exchange(folder, event, barrier):
    time.sleep(0.2 * ((hogwild.rank() + len(event)) % 2))
    (folder / f"{event}-{hogwild.rank()}").touch()
    barrier()
    assert len(list(folder.glob(f"{event}-*"))) == hogwild.workers(), event


def kill_once(folder, victim):
    def kill(step):
        if hogwild.rank() == victim and step >= 14 and mishaps.first_time(folder, "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    return kill


@pytest.mark.parametrize(("kind", "victim"), [(Ledger, 0), (Ledger, 1), (ManualLedger, 1)])
def test_in_lightnings_hooks_and_around_a_fit_though_a_worker_is_killed(kind, victim, tmp_path):
    def hook(name):
        def call(self, trainer, _):
            when = trainer.global_step if "end" in name else trainer.current_epoch if "epoch" in name else ""
            exchange(tmp_path, f"{name}{when}", trainer.strategy.barrier)

        return call

    def work():
        exchange(tmp_path, "before", HogwildStrategy().barrier)
        InLightning.train(recipe, kind)
        exchange(tmp_path, "after", HogwildStrategy().barrier)

    names = "on_train_start", "on_train_epoch_start", "on_validation_end", "on_train_epoch_end", "on_train_end"
    callback = type("Waits", (L.Callback,), {name: hook(name) for name in names})()
    recipe = Recipe(tmp_path, 48, epochs=3, every=5, callbacks=[callback], each_batch=kill_once(tmp_path, victim))
    hogwild.launch(work, dir=tmp_path / "run", restarts=1)
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("on_validation_end*"))) == 2 * 7


@pytest.mark.parametrize("data", ["loader", "stream"])
def test_in_transformers_hooks_also_where_only_worker_0_runs_them(data, tmp_path):
    class Waits(transformers.TrainerCallback):
        def on_epoch_begin(self, _, state, *__, **___):
            exchange(tmp_path, f"begin{state.global_step}", accelerate.utils.wait_for_everyone)

        def on_save(self, *_, **__):
            accelerate.utils.wait_for_everyone()

        def on_train_end(self, *_, **__):
            exchange(tmp_path, "end", accelerate.PartialState().wait_for_everyone)

    recipe = Recipe(tmp_path, 48, max_steps=24, every=5, data=data, callbacks=[Waits()])
    hogwild.launch(InTransformers.train, recipe, restarts=0)
    assert len(list(tmp_path.glob("begin*"))) == 4 and len(list(tmp_path.glob("end*"))) == 2


def test_between_shared_steps_it_is_an_error(at, tmp_path, monkeypatch):
    class Waits(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.strategy.barrier()

    monkeypatch.setenv("HOGWILD_WORKERS", "2")
    with pytest.raises(hogwild.HogwildError, match=r"between two shared steps.*start or the end of an epoch"):
        InLightning.train(dataclasses.replace(Recipe(tmp_path), options=at, callbacks=[Waits()]))


def test_it_is_an_error_at_once_if_a_worker_has_ended_without_it():
    with pytest.raises(hogwild.HogwildError, match="worker 1 has ended without coming to it"):
        hogwild.launch(lambda: hogwild.rank() or HogwildStrategy().barrier())


def test_data_that_is_not_for_each_machine_is_prepared_once(tmp_path):
    class Prepares(Ledger):
        def prepare_data(self):
            time.sleep(1)
            (tmp_path / "prepared").touch(exist_ok=False)

        def setup(self, stage):
            assert (tmp_path / "prepared").exists()

        def __init__(self, recipe):
            super().__init__(recipe)
            self.prepare_data_per_node = False

    def work():
        os.environ["HOGWILD_LOCAL_RANK"] = "0"  # as on two machines
        return InLightning.train(Recipe(tmp_path, epochs=1), Prepares)[1]

    assert hogwild.launch(work, restarts=0) == [12, 12]


SCRIPT = """
import os, pathlib, time, accelerate, hogwild, torch
os.environ["HOGWILD_LOCAL_RANK"] = "0"  # as on two machines
state, rank = accelerate.PartialState(), hogwild.rank()
with state.main_process_first():
    if not os.path.exists("cache"):
        time.sleep(1)
        pathlib.Path("cache").touch(exist_ok=False)
model = torch.nn.ParameterList([torch.zeros(1)])
optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain")
for _ in range(5):
    time.sleep(0.2 * rank)
    optimizer.zero_grad()
    (-model[0]).sum().backward()
    optimizer.step()
state.wait_for_everyone()
print(f"rank {rank} has {model[0].item()}\\n", end="")
state.wait_for_everyone()
"""


@pytest.mark.parametrize("launcher", ["hogwild run", "torchrun"])
def test_after_a_barrier_a_plain_script_has_every_step(launcher, script, tmp_path):
    file = script(SCRIPT)
    result = torchrun(file, cwd=tmp_path) if launcher == "torchrun" else cli("run", "-n", 2, "--dir", "run", file)
    assert result.returncode == 0, result.stderr
    assert "rank 0 has 10.0" in result.stdout and "rank 1 has 10.0" in result.stdout
