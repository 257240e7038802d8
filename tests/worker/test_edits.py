"""Scripts that edit their own weights and buffers: alone against torch, and beside other workers."""

import contextlib
import copy

import pytest
import torch
from support import Flat, agrees_with_torch, assert_identical, assert_same, batch, mlp, push, shared_copy, train, values
from torch import nn
from torch.ao import quantization
from workers import ROUTES

import hogwild

LARGE = 160, 160  # over the 64 KiB from which a step compares checksums
HUGE = 1500, 1500  # over the 8 MiB of frozen tensors that every step compares whole


@contextlib.contextmanager
def two_workers(at, make):
    """Each has taken a step with gradients of zero."""
    ours, theirs = make(), make()
    with hogwild.SGD(ours, lr=1, staleness="plain", **at) as first, hogwild.SGD(theirs, lr=1, **at) as second:
        for optimizer in (first, second):
            push(optimizer, 0)
        yield ours, first, theirs, second


@pytest.mark.parametrize("way", ["data", "no_grad"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last, "gaps"])
def test_clipping_after_each_step(via, way, layout):
    def script(make):
        model = nn.Conv2d(20, 10, 10)
        if layout == "gaps":
            model.weight.data = torch.randn(10, 20, 10, 20)[..., ::2] / 100
        else:
            model.to(memory_format=layout)
        optimizer = make(model)
        clip = lambda model: [ROUTES[way](p, lambda w: w.clamp_(-0.01, 0.01)) for p in model.parameters()]  # noqa: E731
        train(model, optimizer, steps=range(11), inputs=lambda step: batch(step, (2, 20, 10, 10)), after=clip)
        return values(model)

    agrees_with_torch(script, via, lr=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.detach()[7, 9].fill_(1),
        lambda w: w.data.mul_(2),
        lambda w: w.data[0].fill_(1),
        lambda w: w.data[:, 123].fill_(1),
        lambda w: w.detach().numpy().fill(3),
        lambda w: setattr(w, "data", w.data.index_fill(0, torch.tensor(5), 1)),
        lambda w: setattr(w, "data", w.data.t()),
    ],
    ids=["one element", "all", "first row", "a column", "numpy", "new memory", "transposed"],
)
def test_a_late_edit_of_a_large_tensor(via, change):
    def script(make):
        model = Flat(600, 600)  # enough to be split over threads
        optimizer = make(model)
        for step in range(11):
            if step == 9:
                change(model.w)
            model.w.grad = batch(0, model.w.shape) if step in (0, 9) else torch.ones_like(model.w).contiguous()
            optimizer.step()
        return values(model)

    agrees_with_torch(script, via)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(9, 9), LARGE], ids=["small", "large"])
def test_an_edit_by_any_route_changes_only_its_own_elements(team, shape, route):
    ours, theirs = team(2, lambda: Flat(*shape))
    for quiet_steps, index in ((0, (0, 0)), (17, (7, 8)), (1, (-1, -1))):
        ours.step(times=quiet_steps)
        theirs.step(1.0, times=3)
        expected = ours.shared().w.detach()
        expected[index] = -1000  # further than the others have gone, in the same direction
        ROUTES[route](ours.model.w, lambda w, index=index: w[index].fill_(-1000))
        ours.step()
        assert_identical((ours.model.w.data, ours.shared().w.data), (expected, expected))


@pytest.mark.parametrize("route", ROUTES)
def test_an_edit_of_one_element_of_a_huge_frozen_tensor_is_never_lost(team, route):
    """Where torch does not count the edit, a save may come before the steps have found it."""
    ours, theirs = team(2, lambda: nn.Sequential(Flat(1), Flat(*HUGE).requires_grad_(False)))
    ROUTES[route](ours.model[1].w, lambda w: w[3, 5].fill_(7))
    ours.step()
    if route in ("no_grad", "detach"):
        assert ours.shared()[1].w[3, 5] == 7
    ROUTES["no_grad"](theirs.model[1].w, lambda w: w[9, 9].fill_(2))
    for worker in (theirs, ours, theirs):
        worker.step(1.0)
    ours.session.close()
    theirs.step(1.0)
    for model in (ours.model, theirs.shared()):
        assert (model[1].w[3, 5], model[1].w[9, 9], model[1].w.count_nonzero()) == (7, 2, 2)


@pytest.mark.parametrize("before", [lambda session: None, lambda session: session.pull()])
def test_closing_shares_an_edit_of_a_huge_frozen_tensor_that_no_step_has_found(team, before):
    ours, theirs = team(2, lambda: nn.Sequential(Flat(1), Flat(*HUGE).requires_grad_(False)))
    ours.step()
    ours.model[1].w.data[1100, 5] = 7
    ours.step()
    theirs.step(1.0)
    before(ours.session)
    ours.session.close()
    theirs.step(1.0)
    assert theirs.shared()[1].w[1100, 5] == 7


def test_a_loops_last_edit_of_a_frozen_tensor_is_shared_while_others_train_on(team):
    ours, theirs = team(2, lambda: nn.Sequential(Flat(1), Flat(3).requires_grad_(False)))
    for place in range(3):
        ours.step()
        ours.model[1].w.data[place] = 7
    theirs.step(1.0)
    ours.session.close()
    theirs.step(1.0)
    assert theirs.shared()[1].w.tolist() == [7] * 3


@pytest.mark.parametrize("place", [(0, 0), (3, 5), (1100, 7), (-1, -1)])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
def test_steps_alone_find_any_edit_of_huge_frozen_tensors(team, layout, place):
    """So it reaches the other workers and the server's own checkpoints, and outlasts a kill."""

    def build():
        model = nn.Sequential(Flat(1), Flat(*HUGE), Flat(*HUGE))
        for each in model[1:].requires_grad_(False):
            views = {"transposed": each.w.data.t(), "strided": torch.zeros(*HUGE, 2)[..., 0]}
            each.w.data = views.get(layout, each.w.data)
        return model

    (worker,) = team(1, build)
    worker.step(times=17)
    for each in worker.model[1:]:
        each.w.data[place] = 7
    worker.step(times=200)
    for each in worker.shared()[1:]:
        assert (each.w[place], each.w.count_nonzero()) == (7, 1)


@pytest.mark.parametrize(
    ("edit", "others", "merged"),
    [(3, 0, 3), (3, 1, 3), (3, 5, 5), (3, -1, 2), (3, -5, -2), (-3, -5, -5), (-3, -1, -3), (-3, 5, 2)],
)
def test_changes_in_one_direction_give_the_larger_and_opposite_ones_their_sum(team, edit, others, merged):
    ours, theirs = team(2, lambda: Flat(1))
    for worker, change in ((theirs, others), (ours, edit)):
        worker.model.w.data += change
        worker.step()
    assert ours.model.w.item() == ours.shared().w.item() == merged


def ramp():
    model = Flat(*LARGE)
    model.w.data = torch.linspace(-8, 8, model.w.numel()).view(LARGE)
    return model


@pytest.mark.parametrize(
    ("route", "change"),
    [("data", lambda w: w.clamp_(-1, 1)), ("no_grad", lambda w: w.mul_(0.5)), ("assigned", lambda w: w[::2].zero_())],
    ids=["clip", "halve", "prune"],
)
def test_the_same_edit_by_every_worker_counts_once(team, anywhere, change, route):
    workers = team(4, ramp, anywhere)
    for worker in workers:
        ROUTES[route](worker.model.w, change)
    for worker in workers:
        worker.step()
    change(expected := ramp().w.data)
    torch.testing.assert_close(workers[0].shared().w.data, expected)


@pytest.mark.parametrize("route", ["data", "no_grad", "assigned"])
def test_weight_decay_by_hand_keeps_the_others_progress(team, kind, route):
    """The oracle is one process. It makes every worker's steps, or under `LocalSteps` their average."""
    workers, expected = team(3, ramp), ramp().w.data
    for _ in range(30):
        for worker in workers:
            ROUTES[route](worker.model.w, lambda w: w.mul_(0.995))
            worker.step(-0.25)
        for _ in range(3 if kind == "optimizer" else 1):
            expected = 0.995 * expected + 0.25
    assert expected.mean() > 6
    torch.testing.assert_close(workers[0].shared().w.data, expected, rtol=0, atol=0.25)


@pytest.mark.parametrize("way", ["data", "no_grad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_repeated_edits_cost_other_workers_nothing_elsewhere(anywhere, dtype, way):
    with two_workers(anywhere, lambda: Flat(*LARGE, dtype=dtype)) as (ours, first, _, second):
        for step in range(1, 13):
            push(second, 1 + 2**-7)  # whose sums a bfloat16 cannot hold
            ROUTES[way](ours.w, lambda w, step=step: w[::50, 9].fill_(-4 * step))
            push(first, 0)
    expected = torch.full(LARGE, -12 * (1 + 2**-7))
    expected[::50, 9] = -48
    assert_identical(shared_copy(Flat(*LARGE), anywhere).w.data, expected)


def test_a_first_edit_keeps_the_float32_masters_of_the_other_elements(at):
    model = Flat(*LARGE, dtype=torch.bfloat16)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        for _ in range(9):
            push(optimizer, 1 + 2**-7)
        model.w.detach()[0, 0] = 0
        push(optimizer, 0)
    assert shared_copy(Flat(*LARGE), at).w.unique().tolist() == [-9 * (1 + 2**-7), 0]


@pytest.mark.parametrize("way", ["load", "data", "no_grad"])
def test_weights_swapped_out_for_a_long_evaluation_rewind_nobody(team, way):
    ours, theirs = team(2, lambda: Flat(*LARGE))
    for value in (5, 0):
        if way == "load":
            ours.model.load_state_dict({"w": torch.full(LARGE, value)})
        else:
            ROUTES[way](ours.model.w, lambda w, value=value: w.fill_(value))
        theirs.step(1.0, times=10)
    ours.step()
    assert theirs.shared().w.max() < -10
    assert_same(ours.model, theirs.model)


def test_editing_everything_in_every_step_keeps_the_others_progress(at):
    with two_workers(at, lambda: Flat(4)) as (ours, first, _, second):
        for _ in range(3):
            push(second, 5)
            ours.w.data.add_(1)
            push(first, 0)
    assert ours.w.tolist() == [-12] * 4


@pytest.mark.every_transport
def test_an_edit_to_nan_is_refused_by_name_and_training_goes_on(via):
    model = Flat(2)
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        model.w.data[0] = torch.nan
        with pytest.raises(hogwild.RejectedError, match="'w': an edit"):
            push(optimizer)
        push(optimizer)
    assert model.w.tolist() == [-2, -2]


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("way", ["load", "average", "copy"])
def test_a_target_network_follows_the_online_one_and_reaches_other_workers(via, frozen, way):
    def agent():
        return nn.ModuleDict({"online": mlp(), "target": mlp().requires_grad_(not frozen)})

    def script(make):
        optimizer = make(model := agent())
        for step in range(11):
            train(model.online, optimizer, steps=[step])
            if way == "load":
                model.target.load_state_dict(model.online.state_dict())
            elif way == "copy" and step < 6:
                model.target = copy.deepcopy(model.online).requires_grad_(False)
            for theirs, ours in zip(model.target.parameters(), model.online.parameters(), strict=True):
                theirs.data.lerp_(ours.data, 0.1 * (way == "average"))
        if isinstance(optimizer, hogwild.SGD):
            optimizer.close()
            assert_same(shared_copy(agent(), via | {"name": via["name"] + "-0"}), model)
        return values(model)

    agrees_with_torch(script, via)


@pytest.mark.parametrize("repeats", [1, 3])
def test_an_edit_of_a_frozen_tensor_reaches_the_next_step_of_another_worker(via, repeats):
    with two_workers(via, lambda: nn.Sequential(Flat(1), Flat(3).requires_grad_(False))) as (
        ours,
        first,
        theirs,
        second,
    ):
        first.zero_grad(), second.zero_grad()
        for value in range(1, 1 + repeats):
            ours[1].w[1] = value
            first.step()
            second.step()
            assert theirs[1].w.tolist() == [0, value, 0]


def test_pull_keeps_an_edit_on_top_of_the_shared_weights_for_the_next_step_to_share(team):
    ours, theirs = team(2, lambda: Flat(2))
    theirs.step(1.0)
    ours.model.w.data[0] = 5
    ours.session.pull()
    others = theirs.shared().w[1].item()
    assert others < 0
    assert (ours.model.w.tolist(), ours.shared().w.tolist()) == ([5 + others, others], [others, others])
    ours.step()
    assert ours.shared().w.tolist() == [5 + others, others]


@pytest.mark.parametrize("reader", [False, True])
def test_a_pull_that_changes_weights_stops_a_backward_pass_and_is_no_edit(via, reader):
    with two_workers(via, mlp) as (ours, first, theirs, second):
        pull = (lambda: hogwild.pull(ours, via["address"], via["name"])) if reader else first.pull
        loss = ours(batch(0)).sum()
        pull()
        loss.backward(retain_graph=True)
        push(second)
        pull()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        push(second)
        push(first, 0)
        assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantization_aware_training_and_its_reader(via):
    def prepared():
        model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model, inplace=True)

    def script(make):
        train(model := prepared(), optimizer := make(model))
        if isinstance(optimizer, hogwild.SGD):
            optimizer.close()
            model = shared_copy(prepared(), via | {"name": via["name"] + "-0"})
        return values(model), model(batch(9))

    agrees_with_torch(script, via)


BUFFERS = {
    "grows": lambda old: torch.cat([old, old]),
    "shrinks in place": lambda old: old.resize_(max(len(old) - 1, 0)).fill_(1),
    "grows in place": lambda old: old.resize_(100 * len(old)).fill_(1),
    "masks": lambda old: old.index_fill(0, torch.tensor(1), -torch.inf),
    "is infinite": lambda old: torch.full_like(old, torch.inf),
    "turns integer": lambda old: old.long() + 2**40,
    "is made in inference mode": torch.inference_mode()(lambda old: old + 1),
    "is strided in inference mode": torch.inference_mode()(lambda old: torch.stack([old + 1, old], 1)[:, 0]),
}


@pytest.mark.parametrize("change", BUFFERS)
def test_a_buffer_may_become_anything(via, change):
    def script(make):
        model = mlp()
        model.register_buffer("cache", torch.zeros(4))
        optimizer, reader = make(model), copy.deepcopy(model)
        train(model, optimizer, steps=range(2), after=lambda m: setattr(m, "cache", BUFFERS[change](m.cache)))
        train(model, optimizer)
        if isinstance(optimizer, hogwild.SGD):
            optimizer.pull()
            optimizer.close()
            assert_same(shared_copy(reader, via | {"name": via["name"] + "-0"}), model)
        return values(model)

    agrees_with_torch(script, via)


def test_an_integer_buffer_that_turns_float_is_not_cut(at):
    model = Flat(1)
    model.register_buffer("level", torch.tensor(0))
    reader = copy.deepcopy(model)
    with hogwild.SGD(model, **at) as optimizer:
        model.level = model.level + 0.5
        push(optimizer)
    assert model.level == shared_copy(reader, at).level == 0.5


def test_an_overflow_in_running_statistics_is_still_refused(via):
    model = nn.BatchNorm1d(2)
    with hogwild.SGD(model, **via) as optimizer:
        model(torch.tensor([[3e30, 0], [-3e30, 0]]))
        with pytest.raises(hogwild.RejectedError, match="'running_var'"):
            push(optimizer)
    assert model.running_var.tolist() == [1, 1]


def test_share_memory_is_refused_before_the_optimizer_is_made_and_allowed_after(at):
    with pytest.raises(hogwild.HogwildError, match=r"'w' is in shared memory.*share_memory\(\) after"):
        hogwild.SGD(Flat(1).share_memory(), **at)
    with hogwild.SGD(model := Flat(1), lr=1, **at) as optimizer:
        push(optimizer)
        model.share_memory()
        push(optimizer)
    assert model.w.is_shared()
    assert model.w.item() == shared_copy(Flat(1), at).w.item() == -2


def test_clipping_that_never_binds_costs_other_workers_nothing(at):
    with two_workers(at, lambda: Flat(*LARGE)) as (ours, first, _, second):
        for _ in range(12):
            push(second)
            ours.w.detach().clamp_(-99, 99)
            push(first, 0)
    assert ours.w.unique().tolist() == [-12]


@pytest.mark.parametrize(
    "alias",
    [
        lambda m: setattr(m[1].w, "data", m[0].w.data),
        lambda m: setattr(m[1].w, "data", m[0].w.data.t()),
        lambda m: setattr(m, "before", m[0].w.detach()),
    ],
)
def test_memory_that_two_tensors_come_to_share_in_mid_run_is_refused(at, alias):
    model = nn.Sequential(Flat(2, 2), Flat(2, 2))
    model.register_buffer("before", torch.zeros(2, 2))
    with hogwild.SGD(model, **at) as optimizer:
        push(optimizer, 0)
        alias(model)
        with pytest.raises(hogwild.HogwildError, match=r"'0\.w' .*same memory"):
            push(optimizer)
    assert optimizer.version == 1


@pytest.mark.parametrize("size", [1, 4], ids=["one element", "several"])
def test_a_buffer_takes_its_last_writers_value_in_just_the_elements_written(team, size):
    def make():
        model = Flat(1)
        model.register_buffer("seen", torch.zeros(size))
        return model

    ours, theirs = team(2, make)
    theirs.model.seen.fill_(9)
    theirs.step()
    ours.model.seen[0] = 2
    ours.step()
    assert ours.model.seen.tolist() == ours.shared().seen.tolist() == [2, 9, 9, 9][:size]


@pytest.mark.parametrize("rows", [slice(None), slice(0, 20)], ids=["all", "some rows"])
def test_weights_that_every_worker_draws_afresh_are_one_workers_draw(team, rows):
    """Merged element by element, they would lean away from the old ones."""
    torch.manual_seed(0)
    workers = team(4, lambda: nn.Linear(50, 50))
    draws = [worker.model.weight.data[rows].uniform_(-0.1, 0.1).clone() for worker in workers]
    for worker in workers:
        worker.step()
    torch.testing.assert_close(workers[0].shared().weight.data[rows], draws[-1])
