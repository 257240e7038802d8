"""What people do around `step()`."""

import copy
import io
import multiprocessing
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import (
    Flat,
    assert_same,
    give_gradients,
    mlp,
    model_status,
    push,
    shared_copy,
    wait_until,
)
from torch import nn
from torch.optim import lr_scheduler

import hogwild


def pair(rule, at, **options):
    model = mlp()
    twin = copy.deepcopy(model)
    ours = getattr(hogwild, rule)(model, **options, **at)
    return (model, ours), (twin, getattr(torch.optim, rule)(twin.parameters(), **options))


def loss_at(model, step):
    return model(torch.randn(8, 5, generator=torch.Generator().manual_seed(step))).square().mean()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_and_clip_grad_norm(via, set_to_none):
    runs = pair("Adam", via)
    for model, optimizer in runs:
        for step in range(20):
            optimizer.zero_grad(set_to_none)
            loss_at(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert_same(runs[0][0], runs[1][0])


def test_grad_scaler_skips_overflowed_steps(via):
    runs = pair("SGD", via, lr=0.1)
    for model, optimizer in runs:
        scaler = torch.amp.GradScaler("cpu")
        for step in range(10):
            optimizer.zero_grad()
            scaler.scale(loss_at(model, step) * (torch.inf if step == 4 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert runs[0][1].version == 9
    assert_same(runs[0][0], runs[1][0])


def test_hyperparameters_changed_in_place_take_effect(via):
    def train(model, optimizer):
        torch.manual_seed(0)
        group, rate, betas = optimizer.param_groups[0], torch.tensor(0.5), [0.9, 0.999]
        for change in (
            lambda: group.update(lr=0.5),
            lambda: group.update(lr=rate),
            lambda: rate.fill_(0.25),
            lambda: group.update(lr=0.5, betas=betas),
            betas.reverse,
            lambda: group.update(eps=1.0),
        ):
            change()
            for _ in range(2):
                give_gradients(model)
                optimizer.step()

    model, twin = Flat(3), Flat(3)
    with hogwild.Adam(model, **via) as ours:
        train(model, ours)
    train(twin, torch.optim.Adam(twin.parameters()))
    assert_same(model, twin)


@pytest.mark.filterwarnings("ignore")
def test_a_gradient_may_turn_sparse_between_steps(via):
    model = Flat(3, 2)
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        push(optimizer)
        model.w.grad = torch.ones(3, 2).to_sparse()
        optimizer.step()
    assert model.w.eq(-3).all()


def test_step_hooks(at):
    model, seen = Flat(1), []
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, kwargs | {"lr": 3}))
        optimizer.register_step_post_hook(lambda *_: seen.append(model.w.item()))
        push(optimizer)
    assert seen == [-3]


def test_backward_through_replaced_weights_fails_as_in_torch(via):
    model = mlp()
    with hogwild.SGD(model, **via) as optimizer:
        loss = loss_at(model, 0)
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 5, 0.5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=30),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 29),
    "warm-up": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=5), lr_scheduler.CosineAnnealingLR(o, 24)], [5]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rule", ["SGD", "Adam"])
def test_schedulers_match_torch(via, rule, schedule):
    runs = pair(rule, via, lr=0.01)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model, optimizer in runs:
            scheduler = SCHEDULES[schedule](optimizer)
            for step in range(29):
                optimizer.zero_grad()
                loss_at(model, step).backward()
                optimizer.step()
                scheduler.step()
    assert_same(runs[0][0], runs[1][0])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_followed_schedule_runs_on_the_global_version(at, schedule):
    reference = torch.optim.Adam(Flat(1).parameters(), lr=0.01)
    scheduler, rates = SCHEDULES[schedule](reference), []
    for step in range(40):
        rates.append(reference.param_groups[0]["lr"])
        reference.step()
        if step < 29 or schedule in ("step", "chained"):  # the others have an end, and hold there
            scheduler.step()
    workers = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".* go on from the shared weights")  # the two workers share a process
        for step in range(39):
            if step in (0, 12):
                workers.append(hogwild.Adam(Flat(1), lr=0.01, **at))
                workers[-1].follow(SCHEDULES[schedule](workers[-1]))
                assert workers[-1].param_groups[0]["lr"] == rates[step]
            worker = workers[step % len(workers)]
            push(worker)
            assert worker.param_groups[0]["lr"] == rates[step + 1]


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "lr": 1e-3}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"lr": 0.01}),
    ],
)
def test_a_run_moves_from_torch_to_hogwild_and_back(via, rule, options):
    model = mlp()
    twin = copy.deepcopy(model)
    unmoved, previous = getattr(torch.optim, rule)(twin.parameters(), **options), None
    for make in (
        lambda: getattr(torch.optim, rule)(model.parameters(), **options),
        lambda: getattr(hogwild, rule)(model, **via),  # its hyperparameters come from the state dict
        lambda: getattr(torch.optim, rule)(model.parameters()),
    ):
        optimizer = make()
        if previous:
            file = io.BytesIO()
            torch.save(previous.state_dict(), file)
            file.seek(0)
            optimizer.load_state_dict(torch.load(file))
            getattr(previous, "close", lambda: None)()
        for _ in range(10):
            give_gradients(model, twin)
            optimizer.step()
            unmoved.step()
        torch.testing.assert_close(optimizer.state_dict()["state"], unmoved.state_dict()["state"])
        previous = optimizer
    assert_same(model, twin)


def test_the_open_window_is_part_of_the_state(at):
    with hogwild.SGD(Flat(1), lr=1, accumulate=3, address=at["address"], name=at["name"] + "-before") as optimizer:
        push(optimizer, 3)
        push(optimizer, 6)
        saved = optimizer.state_dict()
    model = Flat(1)
    with hogwild.SGD(model, accumulate=3, **at) as optimizer:
        optimizer.load_state_dict(saved)
        push(optimizer, 9)
        assert (model.w.item(), optimizer.version) == (-6, 1)


def test_bad_loaded_state_changes_nothing(at):
    donor = torch.optim.Adam(Flat(3).parameters(), lr=7)
    push(donor)
    with hogwild.Adam(Flat(2), **at) as optimizer:
        with pytest.raises(ValueError, match=r"exp_avg of 'w' has shape \[3\]"):
            optimizer.load_state_dict(donor.state_dict())
        assert optimizer.param_groups[0]["lr"] == 1e-3
        assert optimizer.state_dict()["state"] == {}


def test_published_frozen_weights_reach_the_other_workers(via):
    models = [nn.Sequential(Flat(1), Flat(1).requires_grad_(False)) for _ in range(2)]
    first, second = (hogwild.SGD(model, **via) for model in models)
    models[0][1].w.fill_(4)
    first.publish()
    second.step()
    assert models[1][1].w.item() == 4


@pytest.mark.parametrize("move", [torch.float64, torch.bfloat16, "channels last", "swapped"])
def test_to_never_detaches_a_worker(via, move):
    model = Flat(2, 3, 2, 2)
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        if move == "swapped":
            model.w.data = model.w.data.clone()
        else:
            model.to(memory_format=torch.channels_last) if move == "channels last" else model.to(move)
        optimizer.zero_grad()
        model.w.sum().backward()
        optimizer.step()
        assert model.w.eq(-2).all()
        assert shared_copy(Flat(2, 3, 2, 2), via).w.eq(-2).all()
        model.w.data = torch.zeros(3)
        with pytest.raises(hogwild.HogwildError, match=r"'w' is now of shape \[3\]"):
            optimizer.step()


def test_unnamed_optimizers_never_merge(serve):
    server = serve()
    twins = [Flat(1), Flat(1)]
    first, second = (hogwild.SGD(model, lr=1, address=server.address) for model in twins)
    push(first, 1)
    push(second, 5)
    assert [model.w.item() for model in twins] == [-1, -5]
    assert (server.model("default")["version"], server.model("default-2")["version"]) == (1, 1)
    first.close()
    with (
        pytest.warns(hogwild.HogwildWarning, match="fresh=True"),
        hogwild.SGD(model := Flat(1), address=server.address),
    ):
        assert model.w.item() == -1


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_data_loader_with_worker_processes(via):
    runs = pair("Adam", via)
    data = torch.randn(32, 5)
    loaders = torch.utils.data.DataLoader(data, batch_size=8, num_workers=1, timeout=60), data.split(8)
    for (model, optimizer), loader in zip(runs, loaders, strict=True):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    assert_same(runs[0][0], runs[1][0])
    assert len(model_status(via)["workers"]) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_optimizer_belongs_to_its_process(via):
    with hogwild.SGD(Flat(1), **via) as optimizer:

        def child():
            with pytest.raises(hogwild.HogwildError, match="build it in the child"):
                optimizer.step()
            optimizer.close()
            with pytest.raises(hogwild.HogwildError, match="each child training alone"):
                hogwild.SGD(Flat(1))
            os._exit(7)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert process.exitcode == 7
        with pytest.raises(hogwild.HogwildError, match="build it in the child"):
            pickle.dumps(optimizer)
        push(optimizer)
    with pytest.raises(hogwild.HogwildError, match="closed"):
        optimizer.step()


def test_reports_and_stop_reach_everyone(via):
    with hogwild.SGD(Flat(1), **via) as first, hogwild.SGD(Flat(1), **via) as second:
        first.report(loss=torch.tensor(1.0, requires_grad=True))
        second.report(loss=3)
        with pytest.warns(hogwild.HogwildWarning, match="'loss' is nan"):
            second.report(loss=float("nan"))
        with pytest.raises(ValueError, match="'loss'"):
            second.report(loss="high")
        assert model_status(via)["metrics"] == {"loss": {"last": 3, "mean": 2, "count": 2}}
        assert not second.stopped
        first.stop()
        wait_until(lambda: second.stopped)


def test_progress_is_shared_and_each_join_has_its_own_number(via):
    with hogwild.SGD(Flat(1), **via) as first, hogwild.SGD(Flat(1), **via) as second:
        first.report_progress(counts={"games": 2}, metrics={"score": torch.tensor([1.0, 2.0])}, notes={"phase": "a"})
        progress = second.report_progress(counts={"games": np.int64(3)}, metrics={"score": [6]}, notes={"phase": "b"})
        score = progress.metrics["score"]
        assert (progress.counters, progress.notes, progress.stopped) == ({"games": 5}, {"phase": "b"}, False)
        assert (score.last, score.mean, score.count) == (6, 3, 3)
        assert first.report_progress() == progress
    with hogwild.SGD(Flat(1), **via) as third:
        assert [each.join_number for each in (first, second, third)] == [0, 1, 2]


@pytest.mark.parametrize(
    "bad",
    [
        {"counts": {"x": -1}}, {"counts": {"x": 1.5}}, {"counts": {"x": 2**48}}, {"metrics": {"x": 1.0}},
        {"metrics": {"x": ["high"]}}, {"metrics": {"x": "12"}}, {"notes": {"x": 1}}, {"notes": {"x": "a" * 20_000}},
    ],
)  # fmt: skip
def test_a_bad_report_is_refused_whole_by_name(at, bad):
    with hogwild.SGD(Flat(1), **at) as optimizer:
        with pytest.raises(ValueError, match="'x'"):
            optimizer.report_progress(**{"counts": {"good": 1}} | bad)
        assert optimizer.report_progress().counters == {}
