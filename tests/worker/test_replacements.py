"""Layers that are replaced more than once, by workers that are slow, restarted or resumed."""

import pytest
import torch
from commands import cli
from support import Flat, assert_identical, values
from torch import nn
from workers import Worker

import hogwild
from hogwild import HogwildWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*go on from the shared weights", "ignore:this run has since replaced")


def body_and_head():
    return nn.Sequential(Flat(2), Flat(2))


def new_head(worker, value):
    worker.model[1] = Flat(2)
    worker.model[1].w.data.fill_(value)
    worker.optimizer.add_param_group({"params": [worker.model[1].w]})


def with_three_heads(team):
    """The first is replaced before any step. It is left open."""
    (worker,) = team(1, body_and_head, begun=False)
    for value in (10, 20):
        new_head(worker, value)
        worker.step(1.0)
    return worker


def test_a_resumed_worker_that_makes_each_replacement_again_takes_the_trained_head(team):
    with_three_heads(team).session.close()
    assert with_three_heads(team).shared()[1].w.tolist() == [18, 18]


@pytest.mark.parametrize("count", [1, 2])
def test_a_resumed_job_that_skips_a_replacement_exports_the_head_that_it_trains(team, count):
    with_three_heads(team).session.close()
    workers = team(count, body_and_head, begun=False)
    for worker in workers:
        new_head(worker, 30)
        worker.step(1.0)
    for worker in workers:
        worker.session.close()
    assert_identical(values(worker.shared()), values(worker.model))


def test_a_worker_that_ends_with_an_earlier_head_fails_and_leaves_the_export_alone(team):
    (slow,) = team(1, body_and_head, begun=False)
    slow.step()
    fast = with_three_heads(team)
    new_head(slow, 30)
    slow.step(1.0)
    with pytest.raises(hogwild.HogwildError, match=r"replaced '1\.w'.*Every worker must"):
        slow.session.close()
    assert fast.shared()[1].w.tolist() == fast.model[1].w.tolist()


def test_a_head_that_an_idle_worker_has_is_given_back_to_it(team):
    idle = with_three_heads(team)
    (restarted,) = team(1, body_and_head)
    restarted.step(1.0)
    restarted.session.close()
    idle.step(1.0)
    idle.session.close()
    assert idle.shared()[1].w.tolist() == idle.model[1].w.tolist()


def test_a_slow_worker_does_not_take_the_export_back_to_fewer_layers(team):
    def insert(worker):
        worker.model.insert(0, Flat(2))
        worker.optimizer.add_param_group({"params": [worker.model[0].w]})
        worker.step(1.0)

    slow, fast = team(2, body_and_head)
    for worker in (fast, fast, slow):
        insert(worker)
    fast.session.pull()
    assert_identical(values(fast.shared()), values(fast.model))
    insert(slow)


def test_a_finished_script_that_is_run_again_ends_with_the_trained_head(team):
    (first,) = team(1, body_and_head)
    new_head(first, 10)
    first.step(1.0)
    first.session.close()
    (again,) = team(1, body_and_head, begun=False)
    new_head(again, 10)
    again.session.close()
    assert again.model[1].w.tolist() == [9, 9]


@pytest.mark.parametrize("who", ["the first", "both"])
def test_an_adapter_that_is_merged_and_replaced_counts_once(team, who):
    first, second = team(2, lambda: nn.Sequential(Flat(2).requires_grad_(False), Flat(2)))
    first.model[0].w.data += 5
    new_head(first, 0)
    first.step()
    second.step()
    if who == "both":
        second.model[0].w.data += 5
        with pytest.raises(hogwild.HogwildError, match="count the adapter twice"), second.session:
            new_head(second, 0)
            second.step()
    else:
        new_head(second, 0)
        second.step()
    assert first.shared()[0].w.tolist() == [5, 5]


def test_a_new_parameter_may_lie_in_the_memory_of_the_one_that_it_replaces(kind, at):
    def script(model, optimizer):
        for step in range(4):
            if step == 2:
                nn.utils.parametrizations.weight_norm(model)
                optimizer.add_param_group({"params": model.parametrizations.parameters()})
            optimizer.zero_grad()
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
        return values(model)

    (twin := nn.Linear(3, 2)).load_state_dict((model := nn.Linear(3, 2)).state_dict())
    with (worker := Worker(kind, model, at, lr=0.01)).session:
        ours = script(model, worker.optimizer)
    torch.testing.assert_close(ours, script(twin, torch.optim.SGD(twin.parameters(), lr=0.01)))


@pytest.fixture
def past_a_checkpoint(kind, serve):
    """A server, and a worker that has replaced its head since the checkpoint `early`."""
    worker = Worker(kind, body_and_head(), {"address": (server := serve()).address, "name": "default"})
    worker.step(1.0)
    worker.session.checkpoint("early")
    new_head(worker, 10)
    worker.step(1.0)
    return server, worker


def test_a_rollback_to_before_a_workers_new_head_stops_that_worker(past_a_checkpoint):
    server, worker = past_a_checkpoint
    server.stop()
    assert cli("rollback", server.directory, "early").returncode == 0
    server.start()
    with pytest.raises(hogwild.MismatchError, match="Start the worker again"), worker.session:
        worker.step(1.0)
    assert worker.shared()[1].w.tolist() == [-1, -1]


def test_a_server_that_restores_a_checkpoint_from_before_the_new_head_is_told_of_it_again(past_a_checkpoint):
    server, worker = past_a_checkpoint
    server.lose_memory()
    server.start()
    with worker.session, pytest.warns(HogwildWarning, match="restored"):
        worker.step(1.0, times=3)
        assert worker.shared()[1].w.tolist() == worker.model[1].w.tolist()
    assert 6 <= worker.model[1].w[0] <= 7  # the push that was under way may be dropped
