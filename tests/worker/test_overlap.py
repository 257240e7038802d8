"""`overlap=True`. The oracle is torch's optimizer, on a model that gets each step's weights one step late."""

import copy
import gc
import os
import signal
import threading

import pytest
import support
import torch
from sharing import Clerk, together
from support import Flat, assert_same, batch, cli, mlp, model_status, push, shared_copy, wait_until
from torch import nn

import hogwild


def with_statistics():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def one_step_late(model, rule, steps, clip_norm=None, **hyperparameters):
    """Returns the weights after the last step."""
    ahead = copy.deepcopy(model)
    optimizer = getattr(torch.optim, rule)(ahead.parameters(), **hyperparameters)
    for step in range(steps):
        model.zero_grad()
        model(batch(step)).square().mean().backward()
        for own, theirs in zip(model.parameters(), ahead.parameters(), strict=True):
            theirs.grad = own.grad
            own.data.copy_(theirs)
        if clip_norm:
            nn.utils.clip_grad_norm_(ahead.parameters(), clip_norm)
        optimizer.step()
    for own, theirs in zip(model.parameters(), ahead.parameters(), strict=True):
        own.data.copy_(theirs)
    return model


@pytest.mark.parametrize("make", [mlp, with_statistics])
@pytest.mark.parametrize(
    ("rule", "options"), [("SGD", {"momentum": 0.9}), ("SGD", {"clip_norm": 0.1}), ("Adam", {"eps": 0.01})]
)
def test_each_gradient_is_taken_one_step_late(anywhere, via, make, rule, options):
    model, at = make(), via | anywhere
    expected = one_step_late(copy.deepcopy(model), rule, 12, lr=0.01, **options)
    with getattr(hogwild, rule)(model, lr=0.01, overlap=True, staleness="plain", **options, **at) as optimizer:
        for step in range(12):
            optimizer.zero_grad(set_to_none=False)  # which would spoil a push that sent the gradients themselves
            model(batch(step)).square().mean().backward()
            optimizer.step()
            assert optimizer.version == step + 1
    assert_same(model, expected)
    assert_same(shared_copy(model, at), expected)


def test_neither_a_step_nor_a_report_waits_for_the_server(serve):
    server, model = serve(), Flat(3)
    with hogwild.SGD(
        model, lr=1, overlap=True, staleness="plain", address=server.address, transport="wire"
    ) as optimizer:
        push(optimizer)
        optimizer.pull()
        os.kill(server.process.pid, signal.SIGSTOP)
        try:
            push(optimizer)
            optimizer.report(loss=7)
            assert model.w.tolist() == [-1] * 3
        finally:
            os.kill(server.process.pid, signal.SIGCONT)
    assert (model.w.tolist(), server.model()["metrics"]["loss"]["last"]) == ([-2] * 3, 7)


def test_the_server_is_told_how_late_each_gradient_is(via):
    with hogwild.SGD(model := Flat(1), lr=1, overlap=True, staleness="scale", **via) as optimizer:
        for _ in range(5):
            push(optimizer)
    assert model.w.item() == -1 - 4 / 2


def test_a_bad_gradient_is_refused_by_its_own_step(via):
    with hogwild.SGD(model := Flat(2), lr=1, overlap=True, staleness="plain", **via) as optimizer:
        push(optimizer)
        with pytest.raises(hogwild.RejectedError):
            push(optimizer, float("nan"))
        push(optimizer)
    assert model.w.tolist() == [-2, -2]


def test_a_clip_after_each_step_holds_for_the_last_one_too(via):
    with pytest.warns(hogwild.HogwildWarning, match="despite overlap"):
        with hogwild.SGD(model := Flat(2), lr=1, overlap=True, staleness="plain", **via) as optimizer:
            for _ in range(5):
                push(optimizer)
                model.w.data[0].clamp_(min=-0.5)
    assert model.w.tolist() == shared_copy(model, via).w.tolist() == [-0.5, -5]


@pytest.mark.filterwarnings("ignore:.*despite overlap")
@pytest.mark.parametrize("how", ["edit", "load"])
def test_a_change_made_while_a_push_travels_is_kept(via, how):
    with hogwild.SGD(model := Flat(2), lr=1, overlap=True, staleness="plain", **via) as optimizer:
        push(optimizer)
        push(optimizer)
        model.w.data[0].add_(10) if how == "edit" else model.load_state_dict({"w": torch.tensor([8.0, -2.0])})
        push(optimizer)
        assert model.w.tolist() == ([7, -3] if how == "edit" else [8, -2])
    assert model.w.tolist() == shared_copy(model, via).w.tolist() == [7, -3]


def test_the_state_and_a_checkpoint_have_the_last_push(saving_server, at, exported):
    with hogwild.Adam(Flat(2), lr=1, overlap=True, staleness="plain", **at) as optimizer:
        for step in range(1, 20):
            push(optimizer)
            assert next(iter(optimizer.state.values()))["step"] == step
        push(optimizer)
        optimizer.checkpoint(tag="last")
        assert exported(which="last")["w"].tolist() == pytest.approx([-20, -20], abs=1e-3)


def test_a_followed_schedule_gives_each_push_its_rate(via):
    with hogwild.SGD(model := Flat(1), lr=1, overlap=True, staleness="plain", **via) as optimizer:
        optimizer.follow(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 2.0**step))
        for _ in range(10):
            push(optimizer)
    assert model.w.item() == -1023


@pytest.mark.parametrize("transport", ["wire", "shm"])  # where the server makes one small push at a time
@pytest.mark.parametrize("accumulate", [1, 3])
def test_each_shared_batch_counts_once_and_a_loop_ends_with_all_of_them(anywhere, transport, accumulate):
    def work(clerk, _):
        with clerk.optimizer:
            for epoch in range(3):
                for entry in clerk.optimizer.share(range(200)):
                    clerk.enter([entry])
                assert clerk.model.w.min() >= (epoch + 1) / accumulate - 1e-6  # a push has the mean

    clerks = [Clerk(anywhere | {"transport": transport}, overlap=True, accumulate=accumulate) for _ in range(3)]
    together(work, clerks)
    ledger, pushes = clerks[0].ledger(200), clerks[0].optimizer.version
    assert ledger == pytest.approx([3 / accumulate] * 200) and pushes < 700 / accumulate


def test_a_hung_workers_push_is_dropped_once_another_has_had_its_batch(serve):
    at = {"address": serve("--patience", 0.5).address, "name": "default", "transport": "wire"}
    holds, may_go_on = threading.Event(), threading.Event()

    def work(clerk, rank):
        assert rank or holds.wait(60)
        with clerk.optimizer:
            for _ in range(2):
                for count, entry in enumerate(clerk.optimizer.share(range(20))):
                    if rank and count == 2:
                        holds.set()
                        assert may_go_on.wait(60)
                    clerk.enter([entry])
                may_go_on.set()

    together(work, clerks := [Clerk(at, overlap=True) for _ in range(2)])
    assert clerks[0].ledger(20) == [2] * 20


def test_a_push_outlasts_a_restart_of_the_server_and_an_error_is_not_lost(serve):
    server, model = serve(), Flat(1)
    at = {"address": server.address, "transport": "wire", "timeout": 30}
    optimizer = hogwild.SGD(model, lr=1, overlap=True, staleness="plain", **at)
    for _ in range(3):
        push(optimizer)
        server.kill()
        server.start()
    optimizer.pull()
    assert model.w.item() == -3
    server.kill()
    optimizer._session.client.shards[0].connection.timeout = 0.3
    push(optimizer)
    with pytest.raises(hogwild.UnreachableError):
        optimizer.close()


def test_one_that_is_dropped_sends_its_last_push(at):
    push(hogwild.SGD(Flat(1), lr=1, overlap=True, **at))
    gc.collect()
    assert wait_until(lambda: model_status(at)["version"]) == 1


@pytest.mark.parametrize("table", [lambda: nn.Embedding(4, 2, sparse=True), lambda: hogwild.Embedding(4, 2)])
def test_tables_are_refused(at, table):
    with pytest.raises(ValueError, match="for dense models"):
        hogwild.SGD(table(), overlap=True, **at)


KILLED = """
import hogwild, os, random, threading, time, torch
model = torch.nn.ParameterList([torch.zeros(1500)])
optimizer = hogwild.SGD(model.parameters(), lr=1, staleness="plain", overlap=True, transport="wire")
if int(os.environ["HOGWILD_RESTARTS"]) < 3:
    threading.Timer(0.1 + random.Random(os.getpid()).random() / 5, os.kill, (os.getpid(), 9)).start()
for epoch in range(2):
    for entry in optimizer.share(range(1500)):
        optimizer.zero_grad()
        (-model[0][entry]).backward()
        time.sleep(0.001)
        optimizer.step()
"""


@pytest.mark.long
def test_each_batch_counts_once_whenever_workers_are_killed(script, tmp_path):
    result = cli("run", "-n", 2, "--dir", "run", script(KILLED))
    assert result.returncode == 0 and result.stderr.count("restarting it") >= 4, result.stderr
    assert "Traceback" not in result.stderr
    assert support.exported(tmp_path / "run")["0"].eq(2).all()
