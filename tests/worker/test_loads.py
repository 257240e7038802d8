"""`load_state_dict`, before a worker's first step and between its steps."""

import contextlib
import copy

import pytest
import torch
from support import Flat, agrees_with_torch, assert_identical, assert_same, batch, mlp, push, shared_copy, train, values
from torch import nn

import hogwild
from hogwild import HogwildWarning

LOADS = {
    "whole": lambda model, w: model.load_state_dict({"0.w": w}),
    "part": lambda model, w: model[0].load_state_dict({"w": w}),
}


def one_layer():
    return nn.Sequential(Flat(2))


def with_frozen_layer():
    return nn.Sequential(Flat(2), Flat(2).requires_grad_(False))


@pytest.mark.parametrize("load", LOADS)
def test_a_load_before_any_push_is_every_workers_initial_state(team, load):
    ours, theirs = team(2, one_layer, begun=False)
    LOADS[load](ours.model, torch.tensor([10.0, 20]))
    if load == "part":  # only a load of the whole module is offered at once
        ours.step()
    theirs.step()
    assert theirs.model[0].w.tolist() == ours.shared()[0].w.tolist() == [10, 20]


@pytest.mark.parametrize("load", LOADS)
def test_a_load_that_is_trained_on_takes_effect_for_every_worker(team, anywhere, load):
    ours, theirs = team(2, lambda: nn.Sequential(Flat(30_000)), anywhere)
    ours.step(1.0)
    theirs.step(-100.0)  # so that a merge would keep some of this
    LOADS[load](ours.model, loaded := torch.arange(30_000.0))
    ours.step()
    theirs.step()
    assert_identical([ours.model[0].w.data, theirs.model[0].w.data], [loaded, loaded])


@pytest.mark.filterwarnings("ignore:a new Parameter was assigned")
@pytest.mark.parametrize("bare", [False, True])
def test_a_load_that_assigns_is_trained_on(via, bare):
    model = one_layer()
    with hogwild.SGD(model.parameters() if bare else model, lr=1, **via) as optimizer:
        for value in (10.0, 50.0):
            model.load_state_dict({"0.w": torch.full((2,), value)}, assign=True)
            model[0].w.sum().backward()
            optimizer.step()
            assert model[0].w.tolist() == shared_copy(one_layer(), via)[0].w.tolist() == [value - 1] * 2


@pytest.mark.parametrize("order", ["model first", "optimizer first"])
def test_going_back_to_the_best_weights_and_state_ends_where_torch_ends(via, order):
    def script(make):
        optimizer = make(model := nn.Sequential(nn.BatchNorm1d(5), mlp()))
        train(model, optimizer)
        best = [(each, copy.deepcopy(each.state_dict())) for each in (model, optimizer)]
        train(model, optimizer, steps=range(3, 8))
        for each, saved in best if order == "model first" else best[::-1]:
            each.load_state_dict(saved)
        train(model, optimizer, steps=range(8, 11))
        return values(model)

    agrees_with_torch(script, via, "Adam")


def test_the_same_load_by_every_worker_counts_once(team, anywhere):
    workers = team(4, lambda: Flat(30_000), anywhere)
    for worker in workers:
        worker.model.load_state_dict({"w": torch.full((30_000,), 100.0)})
    workers[0].step(-4.0)
    progress = workers[0].shared().w
    for worker in workers[1:]:
        worker.step()
    assert progress.min() > 100
    assert_identical([workers[-1].model.w, workers[0].shared().w], [progress, progress])


def test_an_edit_beside_a_load_that_another_worker_has_made_too_is_still_shared(team):
    workers = team(2, lambda: nn.Sequential(Flat(1), Flat(1)))
    for worker in workers:
        worker.model[0].load_state_dict({"w": torch.tensor([100.0])})
    worker.model[1].w.data.fill_(7)
    for worker in workers:
        worker.step()
    assert [each.item() for each in worker.shared().parameters()] == [100, 7]


@pytest.mark.parametrize("loader", [0, 1], ids=["the same worker", "another"])
def test_the_same_load_counts_again_once_its_worker_has_trained_on_from_the_first(team, loader):
    workers = team(2, lambda: Flat(2))
    for worker in (workers[0], workers[loader]):
        worker.model.load_state_dict({"w": torch.tensor([100.0, 200])})
        worker.step()
        assert worker.shared().w.tolist() == [100, 200]
        for each in workers * 2:
            each.step(1.0)


def test_of_different_loads_the_last_wins(team):
    workers = team(3, lambda: Flat(1))
    for worker, value in zip(workers, (7.0, 9.0, 3.0), strict=True):
        worker.model.load_state_dict({"w": torch.tensor([value])})
    for worker in workers:
        worker.step()
    assert workers[0].shared().w.item() == 3


LATE_CHANGES = {
    "load": lambda model: model.load_state_dict({"0.w": torch.ones(2), "1.w": torch.ones(2)}),
    "load a trained part": lambda model: model[0].load_state_dict({"w": torch.ones(2)}),
    "load a frozen part": lambda model: model[1].load_state_dict({"w": torch.ones(2)}),
    "data": lambda model: model[0].w.data.fill_(1),
    "frozen": lambda model: model[1].w.detach().fill_(1),
    "assigned": lambda model: setattr(model[0].w, "data", torch.ones(2)),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
@pytest.mark.parametrize("then", ["step", "pull", "close"])
@pytest.mark.parametrize("joined", ["before", "after"])  # the first push
def test_a_late_or_restarted_worker_rewinds_nobody(team, change, then, joined):
    running, *late = team(1 + (joined == "before"), with_frozen_layer, begun=False)
    running.step(1.0)
    trained = values(running.shared())
    (late,) = late or team(1, with_frozen_layer, begun=False)
    is_named = change.startswith("load") and (then, change) != ("close", "load a frozen part")
    with pytest.warns(HogwildWarning, match=r"\.w'.*publish\(\)") if is_named else contextlib.nullcontext():
        LATE_CHANGES[change](late.model)
        late.step() if then == "step" else getattr(late.session, then)()
    assert then == "close" or values(late.model)["0.w"].tolist() == trained["0.w"].tolist()
    late.session.close()
    running.session.close()
    assert trained["0.w"].max() < 0
    assert_identical(values(running.shared()), trained)


def test_workers_that_all_start_from_one_file_are_not_warned(team):
    for _ in range(3):
        (worker,) = team(1, lambda: Flat(1), begun=False)
        worker.model.load_state_dict({"w": torch.tensor([100.0])})
        before = worker.shared().w.item()
        worker.step(1.0)
        assert worker.shared().w.item() < before <= 100
    assert 97 <= worker.shared().w.item() < 99


@pytest.mark.parametrize("gradient", [None, 0.0], ids=["none", "zeros and no rate, as torch's checkpoints give"])
def test_a_step_with_no_gradients_does_not_let_a_late_worker_rewind_the_rest(team, gradient):
    (running,) = team(1, lambda: Flat(2), begun=False)
    running.step(1.0)
    (late,) = team(1, lambda: Flat(2), begun=False, lr=1 if gradient is None else 0)
    assert not late.optimizer.state
    late.optimizer.step() if gradient is None else late.step(gradient)
    late.model.w.data.fill_(5)
    late.step()
    assert late.model.w.tolist() == running.shared().w.tolist() == [-1, -1]


@pytest.mark.parametrize("old", ["dropped from its group", "left in its group"])
def test_a_load_that_assigns_is_only_an_offer_in_a_late_worker(team, old):
    (running,) = team(1, lambda: Flat(2), begun=False)
    running.step(1.0)
    (late,) = team(1, lambda: Flat(2), begun=False)
    late.model.load_state_dict({"w": torch.full((2,), 5.0)}, assign=True)
    if old == "left in its group":
        late.optimizer.add_param_group({"params": [late.model.w]})
    else:
        late.optimizer.param_groups[0]["params"] = [late.model.w]
    with pytest.warns(HogwildWarning, match="gave way"):
        late.step()
    assert late.model.w.tolist() == running.shared().w.tolist() == [-1, -1]
    late.step(1.0)
    assert running.shared().w.max() < -1


@pytest.mark.parametrize("begun", [False, True])
def test_publishing_a_load_replaces_everybodys_weights(team, begun):
    (running,) = team(1, with_frozen_layer)
    (ours,) = team(1, with_frozen_layer, begun=begun)
    running.step(1.0)
    LATE_CHANGES["load"](ours.model)
    ours.session.publish()
    running.step()
    assert [each.tolist() for each in running.model.parameters()] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("order", ["model first", "optimizer first"])
@pytest.mark.parametrize("steps", [0, 3], ids=["restarted", "running"])
def test_loading_both_and_publishing_rewinds_on_purpose(at, order, steps):
    model, twin = mlp(), mlp()
    theirs = torch.optim.Adam(twin.parameters())
    train(twin, theirs)
    with hogwild.Adam(other := mlp(), staleness="plain", **at) as earlier, hogwild.Adam(model, **at) as ours:
        train(other, earlier)
        train(model, ours, steps=range(steps))
        for each, source in [(model, twin), (ours, theirs)][:: 1 if order == "model first" else -1]:
            each.load_state_dict(source.state_dict())
        ours.publish()
        train(model, ours), train(twin, theirs)
    assert_same(model, twin)


@pytest.mark.parametrize("publishes", [False, True])
def test_a_restarted_workers_optimizer_state_gives_way_unless_it_is_published(via, publishes):
    with hogwild.Adam(Flat(2), **via) as first, hogwild.Adam(Flat(2), **via) as restarted:
        push(first)
        old = copy.deepcopy(first.state_dict())
        push(first)
        restarted.load_state_dict(old)  # it has not yet heard of any push
        assert first.state_dict()["state"][0]["step"] == 2
        if publishes:
            restarted.publish()
            assert_identical(first.state_dict()["state"], old["state"])
        else:
            with pytest.warns(HogwildWarning, match=r"state given to 'w' gave way.*publish\(\)"):
                push(restarted)
            assert first.state_dict()["state"][0]["step"] == 3


def test_a_pull_gives_up_a_load_with_its_buffers_and_says_so(team):
    (worker,) = team(1, lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), begun=False, lr=0.1)
    first = values(model := worker.model)
    train(model, worker.optimizer)
    trained = values(model)
    model.load_state_dict(first)
    with pytest.warns(HogwildWarning, match=r"pull\(\) replaced .*'0\.weight'.*publish\(\)"):
        worker.session.pull()
    assert_identical(values(model), trained)


def test_a_pull_keeps_a_load_into_a_target_network(team):
    (worker,) = team(1, lambda: nn.ModuleDict({"online": mlp(), "target": mlp()}), begun=False, lr=0.1)
    model = worker.model
    train(model.online, worker.optimizer)
    model.target.load_state_dict(model.online.state_dict())
    worker.session.pull()
    assert_identical(model.target(batch(0)), model.online(batch(0)))
