"""What a script changes after its last step, and then saves, closes or drops."""

import contextlib
import gc
import warnings

import pytest
import torch
from support import Flat, assert_identical, batch, model_status, push, shared_copy, train, values, wait_until
from torch import nn
from workers import Worker

import hogwild
from hogwild import HogwildWarning

SIZE = 30_000  # so that every shard has a part

CHANGES = {
    "edit": lambda model: model[0].w.data.fill_(5),
    "frozen": lambda model: model[1].w.data.fill_(5),
    "load": lambda model: model[0].load_state_dict({"w": torch.full((SIZE,), 5.0)}),
}


def make():
    return nn.Sequential(Flat(SIZE), Flat(SIZE).requires_grad_(False))


def change_and_close(worker, change):
    """Beside others. Returns its values."""
    CHANGES[change](worker.model)
    with pytest.warns(HogwildWarning, match=r"'0\.w'.*publish\(\)") if change == "load" else contextlib.nullcontext():
        worker.session.close()
    assert max(each.min() for each in worker.model.parameters()) > 0  # it stays in the worker
    return values(worker.model)


@pytest.mark.usefixtures("saving_server")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("then", ["checkpoint", "close"])
def test_a_lone_workers_last_change_is_shared(team, change, then):
    (worker,) = team(1, make)
    worker.step(1.0)
    CHANGES[change](worker.model)
    expected = values(worker.model)
    getattr(worker.session, then)()
    assert_identical((values(worker.model), values(worker.shared())), (expected, expected))


def test_a_checkpoint_has_the_load_that_came_just_before_it(team, exported):
    (worker,) = team(1, make)
    CHANGES["load"](worker.model)
    worker.session.checkpoint("best")
    worker.step(1.0)
    saved = exported(which="best")
    assert (saved["0.w"].unique().tolist(), worker.model[0].w.unique().tolist()) == ([5], [4])


def test_a_parameter_that_is_replaced_after_the_last_step_does_not_replace_the_one_that_others_train(team):
    theirs, ours = team(2, lambda: Flat(2))
    ours.model.w = nn.Parameter(torch.full((2,), 5.0))
    ours.optimizer.add_param_group({"params": [ours.model.w]})
    with pytest.warns(HogwildWarning, match=r"'w'.*publish\(\)"):
        ours.session.close()
    theirs.step(1.0)
    assert theirs.shared().w.tolist() == theirs.model.w.tolist()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pushes", ["before", "after"])
def test_a_last_change_never_rewinds_a_worker_that_trains_on(team, anywhere, change, pushes):
    theirs, ours = team(2, make, anywhere)
    if pushes == "before":
        theirs.step(1.0)
    change_and_close(ours, change)
    assert theirs.shared()[0].w.max() <= 0
    if pushes == "after":
        theirs.step(1.0)
    trained = values(theirs.model)
    theirs.session.close()
    assert trained["0.w"].max() < 0 and not trained["1.w"].any()
    assert_identical(values(theirs.shared()), trained)


@pytest.mark.parametrize("change", CHANGES)
def test_a_last_change_after_the_runs_last_step_is_shared_when_the_last_worker_leaves(team, anywhere, change):
    *idle, ours = team(3, make, anywhere)
    ours.step(1.0)
    before, expected = values(ours.shared()), change_and_close(ours, change)
    for worker in idle:
        assert_identical(values(ours.shared()), before)
        worker.session.close()
    assert_identical(values(ours.shared()), expected)


@pytest.mark.usefixtures("saving_server")
@pytest.mark.parametrize("then", ["publish", "checkpoint", "close"])
def test_what_the_last_worker_shares_is_not_undone_by_the_last_change_of_one_that_has_left(team, then):
    ours, theirs = team(2, make)
    theirs.step(1.0)
    change_and_close(theirs, "load")
    ours.session.pull()
    ours.model[0].load_state_dict({"w": torch.full((SIZE,), 9.0)})
    getattr(ours.session, then)()
    ours.session.close()
    assert ours.shared()[0].w.unique().tolist() == [9]


@pytest.mark.usefixtures("saving_server")
@pytest.mark.parametrize("change", ["edit", "load", "new layer"])
@pytest.mark.parametrize("then", ["checkpoint", "close"])
def test_the_last_to_close_does_not_replace_the_training_since_its_last_step(team, change, then):
    ours, theirs = team(2, make)
    theirs.step(1.0, times=5)
    theirs.session.close()
    trained = values(ours.shared())
    if change == "new layer":
        ours.model[1].w.data.fill_(5)
        ours.model[0] = nn.Identity()
    else:
        CHANGES[change](ours.model)
    mine = values(ours.model)
    with pytest.warns(HogwildWarning, match=r"publish\(\)"):
        getattr(ours.session, then)()
        ours.session.close()
    assert_identical((values(ours.model), values(theirs.shared())), (mine, trained))


def test_the_last_to_close_still_shares_an_edit_that_leaves_that_training(team):
    ours, theirs = team(2, make)
    theirs.step(1.0, times=5)
    theirs.session.close()
    expected = values(ours.shared())
    ours.model[0].w.data[3] = expected["0.w"][3] = -100
    ours.session.close()
    assert_identical(values(ours.shared()), expected)


@pytest.mark.parametrize(("others_steps", "counts"), [(6, True), (30, False)])
def test_a_last_load_with_unsent_local_steps_counts_unless_others_went_far_on(at, others_steps, counts):
    models = Flat(3), Flat(3)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in models]
    ours, theirs = (hogwild.LocalSteps(*pair, every=4, **at) for pair in zip(models, optimizers, strict=True))
    for optimizer, steps in zip(optimizers, (6, others_steps), strict=True):
        for _ in range(steps):
            push(optimizer, -1)
    theirs.close()
    models[0].load_state_dict({"w": torch.full((3,), -7.0)})
    with contextlib.nullcontext() if counts else pytest.warns(HogwildWarning, match="publish"):
        ours.close()
    assert (shared_copy(models[0], at).w.tolist() == [-7] * 3) == counts


def test_closing_never_undoes_a_last_clip_in_the_model(team):
    ours, theirs = team(2, make)
    ours.step(-4.0)
    theirs.step(-4.0, times=5)
    for worker in (theirs, ours):
        worker.model[0].w.data.clamp_(max=1)
        with warnings.catch_warnings(action="ignore"):
            worker.session.close()
        assert worker.model[0].w.unique().tolist() == [1]


def test_a_run_whose_adapter_was_merged_refuses_a_worker_that_has_it_too(kind, at):
    worker = Worker(kind, make(), at)
    worker.step(-1.0)
    worker.model[1].w.data += worker.model[0].w.data
    worker.model[0] = nn.Identity()
    worker.session.close()
    with pytest.raises(hogwild.MismatchError, match=r"removed '0\.w' and changed '1\.w'"):
        Worker(kind, make(), at)


def test_a_sparse_table_that_was_swapped_out_and_back_is_refreshed_at_close(at):
    tables = [nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True) for _ in range(2)]
    optimizers = [hogwild.SGD(table, lr=1, staleness="plain", **at) for table in tables]
    for row, (table, optimizer) in enumerate(zip(tables, optimizers, strict=True)):
        (-table(torch.tensor([row]))).backward()
        optimizer.step()
        if not row:
            saved = values(table)
            table.weight.data.zero_()
            table.load_state_dict(saved)
    for optimizer in reversed(optimizers):
        optimizer.close()
    assert tables[0].weight.flatten().tolist() == [2, 2, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
def test_the_export_of_a_model_that_was_quantized_in_place_loads(exported, at):
    def quantized(model):
        return torch.ao.quantization.quantize_dynamic(model, inplace=True)

    with hogwild.SGD(model := nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3)), lr=0.1, **at) as optimizer:
        train(model, optimizer)
        quantized(model)
    other = quantized(nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3)))
    other.load_state_dict(exported())
    assert_identical(other(batch(0)), model(batch(0)))


@pytest.mark.parametrize("order", [1, -1], ids=["in turn", "in reverse"])
def test_a_run_that_clips_after_every_step_ends_clipped(team, order):
    workers = team(4, make)
    for worker in workers * 5:
        worker.step(-1.0)
        worker.model[0].w.data.clamp_(max=2)
    for worker in workers[::order]:
        worker.session.close()
    assert 1 < workers[0].shared()[0].w.min() <= workers[0].shared()[0].w.max() <= 2


@pytest.mark.usefixtures("saving_server")
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_beside_others_leaves_a_change_for_the_next_step_and_says_so(team, change):
    _, ours = team(2, make)
    CHANGES[change](ours.model)
    with pytest.warns(HogwildWarning, match=r"\.w'.*publish\(\)"):
        ours.session.checkpoint()
    assert not any(each.any() for each in ours.shared().parameters())
    ours.step()
    assert max(each.min() for each in ours.shared().parameters()) == 5


@pytest.mark.usefixtures("saving_server")
def test_a_tag_that_would_name_other_weights_than_those_loaded_is_refused(team):
    _, ours = team(2, make)
    CHANGES["load"](ours.model)
    with pytest.raises(hogwild.HogwildError, match=r"'0\.w'.*publish\(\)"):
        ours.session.checkpoint("ema")
    ours.session.publish()
    ours.session.checkpoint("ema")


@pytest.mark.usefixtures("saving_server")
def test_a_checkpoint_in_a_loop_that_clips_says_nothing(team):
    for worker in (workers := team(2, make)) * 3:
        worker.step(-1.0)
        worker.model[0].w.data.clamp_(max=0.125)
    workers[0].session.checkpoint()
    assert workers[0].model[0].w.max() == 0.125


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_weights_loaded_at_the_end_outlast_an_open_window(via, bare, accumulate):
    model, best = (nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)) for _ in range(2))
    with hogwild.SGD(model.parameters() if bare else model, lr=0.1, accumulate=accumulate, **via) as optimizer:
        train(model, optimizer)
        model.load_state_dict(best.state_dict())
    assert_identical((values(model), values(shared_copy(model, via))), (values(best), values(best)))


@pytest.mark.parametrize("pulls", [False, True])
def test_statistics_from_forward_passes_after_the_last_step_are_kept(team, pulls):
    (worker,) = team(1, lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), lr=0.1)
    train(worker.model, worker.optimizer)
    worker.model(batch(7))
    expected = values(worker.model)
    if pulls:
        worker.session.pull()
    worker.session.close()
    assert_identical((values(worker.model), values(worker.shared())), (expected, expected))


def test_nothing_half_done_is_shared_after_an_exception(team):
    (worker,) = team(1, make)
    with pytest.raises(KeyError), worker.session:
        worker.step(1.0)
        CHANGES["edit"](worker.model)
        raise KeyError
    assert worker.shared()[0].w.eq(-1).all()


def test_a_dropped_worker_says_that_the_best_weights_which_it_restored_are_not_in_the_export(kind, at, team):
    (theirs,), ours = team(1, lambda: Flat(1)), Worker(kind, Flat(1), at)
    theirs.step(1.0)
    ours.step(1.0)
    trained = values(theirs.shared())
    ours.model.load_state_dict({"w": torch.tensor([5.0])})
    with pytest.warns(HogwildWarning, match=r"'w'.*publish\(\)"):
        del ours
        wait_until(lambda: (gc.collect(), len(model_status(at)["workers"]))[1] == 1)
    assert_identical(values(theirs.shared()), trained)


@pytest.mark.parametrize("by_the_loop", [False, True])
def test_a_worker_that_is_merely_dropped_shares_only_the_edits_that_its_loop_makes(kind, at, by_the_loop):
    worker = Worker(kind, Flat(1), at)
    for step in range(2):
        worker.step(1.0)
        if by_the_loop or step:
            worker.model.w.data.fill_(5)
    with contextlib.nullcontext() if by_the_loop else pytest.warns(HogwildWarning, match=r"'w'.*close\(\)"):
        del worker
        wait_until(lambda: (gc.collect(), model_status(at)["workers"])[1] == [])
    assert shared_copy(Flat(1), at).w.item() == (5 if by_the_loop else -2)
