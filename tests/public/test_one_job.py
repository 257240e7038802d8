"""Launched workers that run one script, with one seed, are one job."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from support import Flat, cli, exported, push
from workers import KINDS, Worker

import hogwild
from hogwild.worker.optim import lifetime
from hogwild.worker.share import loop_counts


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def seeded_worker(kind, at, shares, **options):
    """Returns what it drew before training and in it, as a process of its own would."""
    loop_counts.by_model.clear()
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    worker = Worker(kind, Flat(1), at | options)
    with worker.session:
        before = draws()
        for step in worker.session.share(range(2)) if shares else range(2):
            if shares or step:
                during = draws()
            worker.step(1.0)
    return before, during


@pytest.mark.filterwarnings("ignore:.*go on from")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shares", [False, True])
def test_workers_with_one_seed_draw_alike_until_they_train(kind, at, shares):
    befores, durings = zip(*(seeded_worker(kind, at, shares) for _ in range(3)), strict=True)
    assert len(set(befores)) == 1 and len({number for each in durings for number in each}) == 9
    assert seeded_worker(kind, at, False, reseed=False) == seeded_worker(kind, at | {"name": f"{at['name']}b"}, False)


def test_so_do_two_that_are_each_the_second_to_join_one_of_two_models(at):
    def second_at(name):
        seeded_worker("optimizer", at | {"name": name}, False)
        return seeded_worker("optimizer", at | {"name": name}, False)[1]

    with pytest.warns(hogwild.HogwildWarning, match="go on from"):
        assert set(second_at(at["name"])).isdisjoint(second_at(f"{at['name']}b"))


def test_a_lone_worker_that_resumes_from_its_own_file_keeps_its_generators(at):
    with hogwild.SGD(Flat(1), **at) as optimizer:
        saved = optimizer.state_dict()
    loop_counts.by_model.clear()
    with hogwild.SGD(Flat(1), **at) as optimizer:
        optimizer.load_state_dict(saved)
        before = torch.get_rng_state()
        push(optimizer)
    assert torch.equal(torch.get_rng_state(), before)


OWN_FILE = """
import hogwild, os, sys, torch
epochs, when, what = int(sys.argv[1]), *sys.argv[2:]
model, start = torch.nn.Linear(4, 1), 0
model.bias.requires_grad_(False)
saved = {"model": {"weight": torch.zeros(1, 4), "bias": torch.ones(1)}, "epochs": 0} if "pretrained" in what else None
if what != "pretrained" and os.path.exists("saved.pt"):
    saved = torch.load("saved.pt")
if saved and when == "before":
    model.load_state_dict(saved["model"])
optimizer = hogwild.SGD(model.parameters(), lr=1.0)
if saved and when == "after":
    model.load_state_dict(saved["model"])
if saved and what == "all":
    optimizer.load_state_dict(saved["optimizer"])
for epoch in range(saved["epochs"] if saved else 0, epochs):
    for _ in optimizer.share(range(3)):
        model.weight.grad = torch.ones(1, 4)
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epochs": epoch + 1}, "saved.pt")
print("version", optimizer.version)
"""


@pytest.mark.long
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("what", ["all", "weights", "pretrained", "pretrained, then weights"])
def test_a_script_that_resumes_from_its_own_file_makes_every_epoch(script, when, what):
    first, second = (cli("run", "-n", 1, "--dir", "run", script(OWN_FILE), epochs, when, what) for epochs in (2, 6))
    assert "version 6" in first.stdout
    assert second.returncode == 0 and "version 18" in second.stdout and "Warning" not in second.stderr


PHASES = """
import hogwild, sys, torch
model = torch.nn.Linear(4, 1)
for epochs in (2, int(sys.argv[1])):
    with hogwild.SGD(model.parameters()) as optimizer:
        for epoch in range(epochs):
            for _ in optimizer.share(range(3)):
                model.weight.grad = torch.ones(1, 4)
                optimizer.step()
print("version", optimizer.version)
"""


@pytest.mark.long
def test_a_run_resumes_in_its_second_phase(script):
    results = [cli("run", "-n", 1, "--dir", "run", script(PHASES), epochs) for epochs in (2, 4)]
    assert [(each.returncode, each.stdout.split()[-1]) for each in results] == [(0, "12"), (0, "18")]


@pytest.mark.filterwarnings("ignore:.*count only if no other worker")
def test_a_second_phase_tells_of_a_load_that_the_first_could_not_share(at):
    with hogwild.SGD(Flat(1), **at):
        with hogwild.SGD(model := Flat(1), **at) as first:
            push(first)
            model.load_state_dict({"w": torch.tensor([5.0])})
        with pytest.warns(hogwild.HogwildWarning, match="would go on from the shared weights"):
            hogwild.SGD(model, **at).close()


def test_a_second_phase_goes_on_from_steps_that_others_have_made_since_the_first(at, monkeypatch):
    monkeypatch.setenv("HOGWILD_ADDRESS", at["address"])
    monkeypatch.setenv("HOGWILD_NAME", at["name"])
    with hogwild.SGD(model := Flat(1), lr=1) as first:
        push(first)
    with mock.patch.dict(lifetime._trained_before, clear=True), hogwild.SGD(Flat(1), lr=1) as in_another_process:
        push(in_another_process)
    with hogwild.SGD(model, lr=1) as second:
        push(second)
    assert model.w.item() == -3


KILLED = """
import hogwild, os, signal, time, torch
torch.manual_seed(0)
ledger = hogwild.Embedding(120, 1, std=0.0)
optimizer = hogwild.SGD(ledger, lr=1.0, staleness="plain")
loader = optimizer.share(torch.utils.data.DataLoader(range(60), shuffle=True))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step)
for epoch in range(2):
    for sample in loader:
        time.sleep(0.02)
        if epoch and sample == 7 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        (-ledger(60 * epoch + sample)).sum().backward()
        optimizer.step()
        scheduler.step()
"""


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
def test_each_sample_has_one_of_the_schedules_rates_through_a_kill(script, tmp_path, workers):
    result = cli("run", "-n", workers, "--dir", "run", script(KILLED))
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert "of 60 batches" in result.stderr
    assert sorted(exported(tmp_path / "run")["weight"][:, 0].tolist()) == list(range(1, 121))
