"""The kinds of model that people bring."""

import copy
import io
import threading

import pytest
import torch
from support import (
    Flat,
    assert_identical,
    assert_same,
    give_gradients,
    mlp,
    model_status,
    push,
    shared_copy,
    train_beside_torch,
)
from torch import nn

import hogwild


def squared_output(*shape, dtype=torch.float32):
    return lambda model, step: model(torch.randn(shape, dtype=dtype)).square().mean()


def test_workers_that_start_together_agree_and_a_late_one_adopts(via):
    models, optimizers = [mlp() for _ in range(6)], []
    candidates = [copy.deepcopy(model) for model in models]
    threads = [threading.Thread(target=lambda m=m: optimizers.append(hogwild.SGD(m, **via))) for m in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(optimizers) == 6
    (winner,) = [each for each in candidates if torch.equal(each[0].weight, models[0][0].weight)]
    for model in models:
        assert_identical(model.state_dict(), winner.state_dict())
    push(optimizers[0])
    optimizers[1].pull()
    late = mlp()
    with hogwild.SGD(late, **via) as optimizer:
        assert optimizer.version == 1
    torch.testing.assert_close(late[0].weight, winner[0].weight - 1e-3)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda at: hogwild.SGD(mlp(), **at), "rule is SGD here but Adam"),
        (lambda at: hogwild.AdamW(mlp(), **at), "rule is AdamW here but Adam"),
        (lambda at: hogwild.Adam(mlp(), amsgrad=True, **at), "max_exp_avg_sq"),
        (lambda at: hogwild.Adam(mlp(torch.float64), **at), "float64 .* here but parameter float32"),
        (lambda at: hogwild.Adam(mlp()[:1], **at), r"server's '2.weight' .* is not here"),
        (lambda at: hogwild.Adam(mlp().append(nn.PReLU()), **at), r"'3.weight' .* is not on the server"),
        (lambda at: hogwild.Adam(nn.Sequential(nn.Linear(37, 5)), **at), r"'0.weight' .*\[5, 37\] here .*\[37, 5\]"),
    ],
)
def test_a_different_model_or_rule_is_refused_with_the_difference(at, make, words):
    with hogwild.Adam(mlp(), **at):
        with pytest.raises(hogwild.MismatchError, match=words):
            make(at)
        assert len(model_status(at)["workers"]) == 1


def test_pull_needs_every_tensor_unless_told_otherwise(at):
    model, fresh = nn.BatchNorm1d(3, track_running_stats=False), nn.BatchNorm1d(3)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        push(optimizer)
    with pytest.raises(hogwild.MismatchError, match="running_mean"):
        hogwild.pull(fresh, **at)
    assert fresh.bias.eq(0).all()
    assert hogwild.pull(fresh, strict=False, **at) == 1
    assert fresh.bias.eq(-1).all()
    with pytest.raises(hogwild.HogwildError, match="no model 'misspelt'"):
        hogwild.pull(fresh, address=at["address"], name="misspelt")


@pytest.mark.parametrize("bare", [False, True])
def test_groups_and_a_group_added_mid_run(via, bare):
    model = mlp().append(nn.Linear(3, 2))
    twin = copy.deepcopy(model)

    def groups(m):
        return [{"params": m[0].parameters(), "lr": 0.1}, {"params": m[2].parameters(), "amsgrad": True}]

    ours = hogwild.Adam(groups(model), **via) if bare else hogwild.Adam(model, groups=groups(model), **via)
    theirs = torch.optim.Adam(groups(twin))
    for step in range(20):
        if step == 10:
            ours.add_param_group({"params": model[3].parameters(), "lr": 0.05})
            theirs.add_param_group({"params": twin[3].parameters(), "lr": 0.05})
        give_gradients(model, twin)
        ours.step()
        theirs.step()
    assert_same(model, twin)
    assert_same(shared_copy(model, via), twin)

    late = mlp().append(nn.Linear(3, 2))
    with hogwild.Adam(groups(late), **via) if bare else hogwild.Adam(late, groups=groups(late), **via) as optimizer:
        optimizer.add_param_group({"params": late[3].parameters()})
        assert_same(late, twin)


def test_a_new_head_can_be_added_to_the_module(via):
    model = nn.Sequential(Flat(2))
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        model.append(Flat(3))
        optimizer.add_param_group({"params": model[1].parameters()})
        push(optimizer)
    assert [p.tolist() for p in shared_copy(model, via).parameters()] == [[-2, -2], [-1, -1, -1]]


def test_a_frozen_layer_has_no_state_until_someone_unfreezes_it(via):
    models = [mlp(), mlp()]
    for model in models:
        model[0].requires_grad_(False)
    first, second = (hogwild.AdamW(model, **via) for model in models)
    frozen = models[0][0].weight.clone()
    assert torch.equal(models[1][0].weight, frozen)
    give_gradients(models[0])
    first.step()
    assert torch.equal(models[0][0].weight, frozen)
    assert model_status(via)["bytes"] == 4 * (6 * 37 + 3 * 38 * 3)
    models[0].requires_grad_(True)
    for model, optimizer in ((models[0], first), (models[1], second)) * 2:
        give_gradients(model)
        optimizer.step()
    assert not torch.equal(models[1][0].weight, frozen)
    assert torch.equal(models[1][0].weight, models[0][0].weight)


def test_heads_that_some_steps_never_use(via):
    model = nn.ModuleList([nn.Linear(4, 2) for _ in range(3)])
    train_beside_torch(model, "AdamW", via, lambda m, step: m[step % 3 == 0](torch.randn(8, 4)).square().mean())


def test_a_head_that_only_another_worker_uses_is_still_refreshed(via):
    mine, theirs = (nn.Sequential(Flat(1), Flat(1)) for _ in range(2))
    with hogwild.SGD(mine, lr=1, staleness="plain", **via) as first, hogwild.SGD(theirs, lr=1, **via) as second:
        theirs[1].w.grad, mine[0].w.grad = torch.ones(1), torch.ones(1)
        second.step()
        first.step()
    assert [p.item() for p in mine.parameters()] == [-1, -1]


def test_tied_weights_are_updated_once_and_stay_tied(via):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    train_beside_torch(model, "Adam", via, lambda m, _: m(torch.randint(9, (5,))).square().mean())
    fresh = shared_copy(model, via)
    assert model[1].weight is model[0].weight
    assert fresh[1].weight is fresh[0].weight


@pytest.mark.every_transport
def test_batch_norm_statistics_and_integer_buffers_are_shared(via):
    def make():
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
        model.register_buffer("large", torch.tensor([2**62 + 1]))
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        model.register_buffer("flags", torch.tensor([True, False, True]))
        model.register_buffer("wide", torch.ones(1).expand(3))
        return model

    model = make()
    train_beside_torch(model, "SGD", via, lambda m, _: m(3 + torch.randn(16, 4)).square().mean(), lr=0.05)
    fresh = make()
    fresh.large.zero_()
    hogwild.pull(fresh, address=via["address"], name=via["name"])
    batch = torch.randn(5, 4)
    assert torch.equal(fresh.eval()(batch), model.eval()(batch))
    assert (fresh[1].num_batches_tracked.item(), fresh.large.item()) == (20, 2**62 + 1)


def test_a_buffer_goes_to_its_last_writer_and_a_reader_does_not_overwrite_it(via):
    models = [Flat(1), Flat(1)]
    for model in models:
        model.register_buffer("seen", torch.zeros(2))
    writer, reader = (hogwild.SGD(model, **via) for model in models)
    for value in (1.0, 2.0):
        models[0].seen = torch.full((2,), value)  # assigned, not edited in place
        push(writer)
        push(reader)
        assert models[1].seen.tolist() == [value, value]


@pytest.mark.every_transport
def test_odd_shapes_and_layouts(via):
    model = nn.Module()
    model.scalar = nn.Parameter(torch.tensor(1.5))
    model.empty = nn.Parameter(torch.zeros(0, 3))
    model.narrow = nn.Parameter(torch.zeros(3, 0))
    model.transposed = nn.Parameter(torch.randn(3, 5).t())
    model.strided = nn.Parameter(torch.randn(10)[::2])
    model.double_ = nn.Parameter(torch.randn(3, dtype=torch.float64))
    model.codes = nn.Parameter(torch.arange(3, dtype=torch.int8), requires_grad=False)
    model.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    strides = [parameter.stride() for parameter in model.parameters()]

    def loss(m, _):
        weighted = sum((p * torch.randn(p.shape)).sum() for p in m.parameters() if p.requires_grad)
        return weighted + m.conv(torch.randn(2, 3, 4, 4)).square().mean()

    train_beside_torch(model, "Adam", via, loss)
    assert [parameter.stride() for parameter in model.parameters()] == strides


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_has_float32_masters(via, dtype):
    model = Flat(5, dtype=dtype)
    model.w.data.fill_(1)
    with hogwild.SGD(model, lr=2**-14, **via) as optimizer:
        for _ in range(512):  # each step is too small to change a half-precision 1
            push(optimizer)
    assert model.w.dtype == dtype
    assert model.w.tolist() == [1 - 2**-5] * 5


@pytest.mark.long
def test_thousands_of_tensors(via):
    model = nn.ParameterList([torch.randn(number % 7) for number in range(3000)])
    twin = copy.deepcopy(model)
    theirs = torch.optim.Adam(twin.parameters())
    with hogwild.Adam(model, **via) as ours:
        for _ in range(2):
            give_gradients(model, twin)
            ours.step()
            theirs.step()
    assert_same(model, twin)


def test_lstm(via):
    train_beside_torch(
        nn.LSTM(3, 5, 2), "RMSprop", via, lambda m, _: m(torch.randn(6, 2, 3))[0].square().mean(), eps=1e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")  # it must not look inside our hooks or step
def test_a_compiled_module_shares_with_a_plain_one(at):
    plain = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))
    twin = copy.deepcopy(plain)
    compiled = torch.compile(copy.deepcopy(plain), backend="aot_eager")
    theirs = torch.optim.SGD(twin.parameters(), lr=0.1)
    workers = [(model, hogwild.SGD(model, lr=0.1, staleness="plain", **at)) for model in (compiled, plain)]
    compiled_step = torch.compile(lambda: workers[0][1].step(), backend="eager")
    for step in range(6):
        model, ours = workers[step % 2]
        ours.step()  # with no gradients, to take the other's dense weights
        for each in (model, twin):
            each(torch.tensor([1, 2, 2])).square().sum().backward()
        compiled_step() if model is compiled else ours.step()
        theirs.step()
        model.zero_grad()
        twin.zero_grad()
    assert_same(plain, twin)


def test_a_copy_or_pickle_of_the_model_is_on_its_own(at):
    model = nn.Embedding(4, 2, sparse=True)
    with hogwild.SGD(model, **at):
        original, file = model.weight.clone(), io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        for clone in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            clone.load_state_dict({"weight": torch.ones(4, 2)})
            assert clone(torch.tensor([1])).tolist() == [[1, 1]]
        assert torch.equal(model.state_dict()["weight"], original)


@pytest.mark.parametrize(
    ("model", "words"),
    [(nn.LazyLinear(2), "'weight' has no values"), (nn.Linear(1, 1, dtype=torch.complex64), "'weight' .* complex64")],
)
def test_tensors_that_cannot_be_shared_are_named(at, model, words):
    with pytest.raises(ValueError, match=words):
        hogwild.SGD(model, **at)
