"""Scripts that edit or load their own weights and buffers: alone against torch, and beside other workers."""

import contextlib
import copy
import warnings

import pytest
import torch
from support import Flat, agrees_with_torch, assert_identical, assert_same, batch, mlp, push, shared_copy, train
from torch import nn
from torch.ao import quantization

import hogwild

pytestmark = pytest.mark.filterwarnings("error:::hogwild")
LARGE = 400, 400  # more than any step reads whole
SETTLED = 9  # steps, after which a large tensor has no shadow


def values(model):
    return copy.deepcopy(dict(model.state_dict()))


@contextlib.contextmanager
def two_workers(at, make, steps=1, **options):
    """Each has taken some steps with gradients of zero."""
    ours, theirs = make(), make()
    with hogwild.SGD(ours, lr=1, **options, **at) as first, hogwild.SGD(theirs, lr=1, **options, **at) as second:
        for optimizer in (first, second) * steps:
            push(optimizer, 0)
        yield ours, first, theirs, second


def edit(parameter, way):
    """The tensor to edit it through."""
    return parameter.data if way == "data" else parameter.detach()


@pytest.mark.parametrize("way", ["data", "no_grad"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last, "gaps"])
def test_clipping_after_each_step(via, way, layout):
    def script(make):
        model = nn.Conv2d(40, 40, 10)
        if layout == "gaps":
            model.weight.data = torch.randn(40, 40, 10, 20)[..., ::2] / 100
        else:
            model.to(memory_format=layout)
        optimizer = make(model)
        clip = lambda model: [edit(p, way).clamp_(-0.01, 0.01) for p in model.parameters()]  # noqa: E731
        train(model, optimizer, steps=range(11), inputs=lambda step: batch(step, (2, 40, 10, 10)), after=clip)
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
        model = Flat(1024, 1024)
        optimizer = make(model)
        for step in range(SETTLED + 2):
            if step == SETTLED:
                change(model.w)
            model.w.grad = batch(0, model.w.shape) if step in (0, SETTLED) else torch.ones_like(model.w).contiguous()
            optimizer.step()
        return values(model)

    agrees_with_torch(script, via)


def test_a_repeated_edit_that_the_sample_misses_is_caught_and_named(at):
    model = Flat(*LARGE)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        with pytest.warns(UserWarning, match=r"\.data changed so few elements of 'w'"):
            for step in range(70):
                push(optimizer)
                if step > SETTLED:
                    model.w.data[7, 9] = 0
        push(optimizer)
        assert shared_copy(model, at).w[7, 9] == -1


@pytest.mark.parametrize("way", ["data", "no_grad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sharded", [False, True], ids=["one server", "shards"])
def test_repeated_edits_cost_other_workers_nothing_elsewhere(at, shards, sharded, dtype, way):
    at = at | ({"address": ",".join(shards)} if sharded else {})
    with two_workers(at, lambda: Flat(*LARGE, dtype=dtype)) as (ours, first, _, second):
        for step in range(12):
            push(second, 1 + 2**-7)  # whose sums a bfloat16 cannot hold
            edit(ours.w, way)[::150, 9] = step
            push(first, 0)
    expected = torch.full(LARGE, -12 * (1 + 2**-7))
    expected[::150, 9] = 11
    assert_identical(shared_copy(Flat(*LARGE), at).w.data, expected)


def test_a_first_edit_keeps_the_float32_masters_of_the_other_elements(at):
    model = Flat(*LARGE, dtype=torch.bfloat16)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        for _ in range(SETTLED):
            push(optimizer, 1 + 2**-7)
        model.w.detach()[0, 0] = 0
        push(optimizer, 0)
    assert shared_copy(Flat(*LARGE), at).w.unique().tolist() == [-SETTLED * (1 + 2**-7), 0]


@pytest.mark.parametrize("way", ["load", "data", "no_grad"])
def test_weights_swapped_out_for_a_long_evaluation_rewind_nobody(at, way):
    with two_workers(at, lambda: Flat(*LARGE), SETTLED) as (ours, first, _, second):
        for value in (5, 0):
            if way == "load":
                ours.load_state_dict({"w": torch.full(LARGE, value)})
            else:
                edit(ours.w, way).fill_(value)
            for _ in range(51):
                push(second)
        with pytest.warns(UserWarning, match="'w' changed in place") if way == "no_grad" else contextlib.nullcontext():
            push(first)
        assert ours.w.unique().tolist() == [-103]


def test_editing_everything_in_every_step_beside_others_is_named(at):
    with two_workers(at, lambda: Flat(4)) as (ours, first, _, second), pytest.warns(UserWarning, match="most of 'w'"):
        for _ in range(2):
            push(second)
            ours.w.data.add_(1)
            push(first)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({"0.w": torch.ones(2), "1.w": torch.ones(2)}),
        lambda model: model[0].load_state_dict({"w": torch.ones(2)}),
        lambda model: model[1].load_state_dict({"w": torch.ones(2)}),
        lambda model: model[0].w.data.fill_(1),
        lambda model: model[1].w.detach().fill_(1),
        lambda model: setattr(model[0].w, "data", torch.ones(2)),
    ],
)
@pytest.mark.parametrize("then", ["step", "pull", "close"])
def test_a_restarted_worker_rewinds_nobody(at, change, then):
    running, restarted = (nn.Sequential(Flat(2), Flat(2).requires_grad_(False)) for _ in range(2))
    with hogwild.SGD(running, lr=1, **at) as first, hogwild.SGD(restarted, lr=1, **at) as second:
        running[0].w.grad = torch.ones(2)
        first.step()
        with warnings.catch_warnings(record=True, action="always") as said:
            change(restarted)
            getattr(second, then)()
        assert then == "close" or any(".w'" in str(each.message) and "publish()" in str(each.message) for each in said)
        first.step()
        first.pull()
    assert [each.tolist() for each in running.parameters()] == [[-2, -2], [0, 0]]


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


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_loaded_weights_stay_through_close_and_are_not_shared(via, bare, accumulate):
    model, best = (nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)) for _ in range(2))
    with hogwild.SGD(model.parameters() if bare else model, lr=0.1, accumulate=accumulate, **via) as optimizer:
        train(model, optimizer)
        model.load_state_dict(best.state_dict())
        assert_identical(model(batch(0)), best(batch(0)))
    assert_identical(model.state_dict(), best.state_dict())
    hogwild.pull(model, via["address"], via["name"], strict=False)
    assert not torch.equal(model[0].weight, best[0].weight)


@pytest.mark.parametrize("order", ["model first", "optimizer first"])
@pytest.mark.parametrize("steps", [0, 3], ids=["restarted", "running"])
def test_loading_both_and_publishing_rewinds_on_purpose(at, order, steps):
    model, twin = mlp(), mlp()
    theirs = torch.optim.Adam(twin.parameters())
    train(twin, theirs)
    with hogwild.Adam(other := mlp(), **at) as earlier, hogwild.Adam(model, **at) as ours:
        train(other, earlier)
        train(model, ours, steps=range(steps))
        with warnings.catch_warnings(action="error" if steps else "ignore"):
            for each, source in [(model, twin), (ours, theirs)][:: 1 if order == "model first" else -1]:
                each.load_state_dict(source.state_dict())
        ours.publish()
        train(model, ours), train(twin, theirs)
    assert_same(model, twin)


def test_a_load_that_gives_way_is_named_and_takes_its_buffers_with_it(at):
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    first = values(model)
    with hogwild.SGD(model, lr=0.1, **at) as optimizer:
        train(model, optimizer)
        trained = values(model)
        model.load_state_dict(first)
        with pytest.warns(UserWarning, match=r"'0\.weight'.*publish\(\)"):
            optimizer.pull()
    assert_identical(values(model), trained)


def test_pull_undoes_a_new_edit_by_name_but_keeps_a_habit(at):
    model = Flat(2)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        push(optimizer)
        model.w.data[0] = 5
        with pytest.warns(UserWarning, match=r"pull\(\) has undone the edits of 'w'"):
            optimizer.pull()
        model.w.data[0] = 7
        push(optimizer)
        model.w.data[1] = 9
        optimizer.pull()
    assert model.w.tolist() == [6, 9]


@pytest.mark.parametrize(("part", "alone", "shared"), [(0, True, True), (0, False, False), (1, True, False)])
def test_a_new_edit_after_the_last_step_is_shared_or_named(at, part, alone, shared):
    model, other = (nn.Sequential(Flat(1), Flat(1).requires_grad_(False)) for _ in range(2))
    with hogwild.SGD(other, **at) as second:
        with contextlib.nullcontext() if shared else pytest.warns(UserWarning, match=f"'{part}.w' changed after"):
            with hogwild.SGD(model, **at) as optimizer:
                optimizer.step()
                if not alone:
                    second.step()
                model[part].w.data.fill_(5)
    assert (model[part].w.item(), shared_copy(model, at)[part].w.item()) == (5, 5 * shared)


def test_nothing_half_done_is_shared_after_an_exception(at):
    model = Flat(1)
    with pytest.raises(KeyError), hogwild.SGD(model, lr=1, **at) as optimizer:
        push(optimizer)
        model.w.data.fill_(5)
        raise KeyError
    assert shared_copy(model, at).w.item() == -1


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


@pytest.mark.parametrize("then", ["pull", "close"])
def test_statistics_from_forward_passes_after_the_last_step_are_kept(at, then):
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    with hogwild.SGD(model, **at) as optimizer:
        train(model, optimizer)
        model(batch(7))
        expected = values(model)
        getattr(optimizer, then)()
        assert_identical((values(model), values(shared_copy(model, at))), (expected, expected))


def test_a_leftover_share_memory_is_named(at):
    with pytest.warns(UserWarning, match=r"'w' is in shared memory.*share_memory\(\)"):
        hogwild.SGD(Flat(1).share_memory(), **at).close()


def test_clipping_that_never_binds_costs_other_workers_nothing(at):
    with two_workers(at, lambda: Flat(*LARGE)) as (ours, first, _, second):
        for _ in range(12):
            push(second)
            ours.w.detach().clamp_(-99, 99)
            push(first, 0)
    assert ours.w.unique().tolist() == [-12]


def test_a_step_with_no_gradients_does_not_let_a_late_worker_rewind_the_rest(at):
    with hogwild.SGD(running := Flat(2), lr=1, **at) as first:
        push(first)
        with hogwild.SGD(late := Flat(2), **at) as second, pytest.warns(UserWarning, match="'w' gave way"):
            second.step()
            late.w.data.fill_(5)
            push(second, 0)
    assert shared_copy(running, at).w.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("alias", "words"),
    [
        (lambda m: setattr(m[1].w, "data", m[0].w.data), "same memory"),
        (lambda m: setattr(m[1].w, "data", m[0].w.data.t()), "same memory"),
        (lambda m: setattr(m, "before", m[0].w.detach()), "same memory"),
        (lambda m: m.share_memory(), "in shared memory"),
    ],
)
def test_memory_that_comes_to_be_shared_in_mid_run_is_named(at, alias, words):
    model = nn.Sequential(Flat(2, 2), Flat(2, 2))
    model.register_buffer("before", torch.zeros(2, 2))
    with hogwild.SGD(model, **at) as optimizer:
        push(optimizer, 0)
        alias(model)
        with pytest.warns(UserWarning, match=f"'0.w' .*{words}"):
            push(optimizer, 0)
