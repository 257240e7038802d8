"""Rounds of torch.nn.utils.prune, which workers reach at different times."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import hogwild
from hogwild.worker.replica import policy


def make():
    return nn.Linear(200, 200)  # so that every shard has a part


def halve(module):
    prune.l1_unstructured(module, "weight", 0.5)


def prune_for_good(module):
    """Each round starts a new mask."""
    if prune.is_pruned(module):
        prune.remove(module, "weight")
    prune.l1_unstructured(module, "weight", 1 - float(module.weight.count_nonzero()) / 80_000)


def left_in(module):
    return float(module.weight_mask.mean())


def shared_mask(at):
    hogwild.pull(reader := prune.identity(make(), "weight"), at["address"], at["name"])
    return reader.weight_mask


@pytest.mark.parametrize("pace", ["together", "in turn", "one far ahead"])
def test_each_round_counts_once(team, anywhere, pace):
    workers = team(3, make, anywhere)
    rounds = {
        "together": [workers] * 3,
        "in turn": [[each] for each in workers + workers[::-1] + workers],
        "one far ahead": [[each] for each in workers for _ in range(3)],
    }
    for pruning in rounds[pace]:
        for worker in pruning:
            halve(worker.model)
        for worker in pruning + workers:
            worker.step()
    assert shared_mask(anywhere).mean() == 0.125
    for worker in workers:
        worker.step()
        assert torch.equal(worker.model.weight_mask, shared_mask(anywhere))


def test_the_last_worker_to_close_repeats_no_round(team, at):
    slow, quick = team(2, lambda: prune.identity(make(), "weight"))
    halve(quick.model)
    quick.step()
    quick.session.close()
    slow.step()
    halve(slow.model)
    slow.session.close()
    assert left_in(slow.model) == shared_mask(at).mean() == 0.5


def test_a_restarted_worker_repeats_no_round_of_its_job_but_the_next_job_prunes_on(team, at, monkeypatch):
    for job, rounds, left in [("first", 2, 0.25), ("first", 3, 0.125), ("second", 1, 0.0625)]:
        monkeypatch.setattr(policy, "job_id", lambda _, job=job: job)
        (worker,) = team(1, lambda: prune.identity(make(), "weight"))
        for _ in range(rounds):
            halve(worker.model)
            worker.step()
        assert left_in(worker.model) == shared_mask(at).mean() == left


def test_a_round_before_a_late_workers_first_step_is_only_an_offer(team, at):
    (early,) = team(1, lambda: prune.identity(make(), "weight"))
    (late,) = team(1, lambda: prune.identity(make(), "weight"), begun=False)
    halve(late.model)
    late.step()
    assert left_in(late.model) == shared_mask(at).mean() == left_in(early.model) == 1


@pytest.mark.parametrize("one_round", [halve, prune_for_good])
def test_one_worker_prunes_as_torch_does(team, at, one_round):
    (worker,), twin = team(1, make), make()
    twin.load_state_dict(worker.model.state_dict())
    for _ in range(3):
        one_round(worker.model)
        one_round(twin)
        worker.step()
        assert torch.equal(shared_mask(at), twin.weight_mask)
    assert left_in(twin) == 0.125
