"""Sparse gradients, and tables that live only on the servers."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Flat, assert_identical, assert_same, shared_copy, train_beside_torch
from torch import nn

import hogwild
from hogwild.worker.client.connection import Connection
from hogwild.worker.tables.rows import distinct_ids, sum_repeats


def rows(ids, values, shape):
    return torch.sparse_coo_tensor(torch.tensor([ids], dtype=torch.int64), values, shape, check_invariants=True)


def lookup_loss(model, step):
    return model(torch.randint(40, (4, 3))).square().mean()


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("rule", ["SGD", "Adagrad"])
def test_a_table_beside_dense_layers_matches_torch(via, table, rule):
    model = nn.Sequential(table(50, 4, sparse=True, padding_idx=0), nn.Linear(4, 1))
    train_beside_torch(model, rule, via, lookup_loss, lr=0.1)


def test_sparse_adam_matches_torch(via):
    train_beside_torch(nn.Embedding(50, 1500, sparse=True), "SparseAdam", via, lookup_loss, steps=100, eps=1e-4)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
    ],
)
def test_every_rule_is_the_dense_one_on_the_rows_named(via, rule, options):
    """The oracle takes a dense step, then puts back the weights and state of all other rows."""
    options = options | {"lr": 0.01, "weight_decay": 0.1}
    model = nn.Embedding(12, 3, sparse=True, dtype=torch.float64)
    twin, untouched = copy.deepcopy(model), model.weight[10:].clone()
    theirs = getattr(torch.optim, rule)(twin.parameters(), **options)
    with getattr(hogwild, rule)(model, **options, **via) as ours:
        for step in range(30):
            ids = torch.randint(10, ((step + 1) % 6,)).tolist()  # sometimes none, sometimes repeated
            model.weight.grad = rows(ids, torch.randn(len(ids), 3, dtype=torch.float64), (12, 3))
            twin.weight.grad = model.weight.grad.to_dense()
            others = [row for row in range(12) if row not in ids]
            arrays = {"weight": twin.weight.data, **theirs.state[twin.weight]}
            before = {name: array.clone() for name, array in arrays.items()}
            ours.step()
            theirs.step()
            for name, array in {"weight": twin.weight.data, **theirs.state[twin.weight]}.items():
                if name != "step":
                    array[others] = before[name][others] if name in before else 0.0
        assert_same(model, twin, rtol=0, atol=1e-12)
        assert torch.equal(model.weight[10:], untouched)


@given(
    st.lists(st.integers(0, 5) | st.integers(1020, 1030) | st.integers(0, 2**40 - 1), min_size=1, max_size=60),
    st.sampled_from([0, 1, 16, 41, 9000]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_sorting_and_summing_rows_matches_a_plain_loop(ids, width, dtype):
    values, expected = torch.randn(width, len(ids), dtype=dtype).T, {}
    for id_, row in zip(ids, values, strict=True):
        expected[id_] = expected.get(id_, 0) + row
    found, sums = sum_repeats(torch.tensor(ids), values)
    assert found.tolist() == distinct_ids(torch.tensor(ids)).tolist() == sorted(expected)
    assert_identical(sums, torch.stack([expected[id_] for id_ in sorted(expected)]))


@pytest.mark.parametrize("bad", [-1, 40])
def test_a_bad_id_is_the_modules_own_error(via, bad):
    model = nn.Embedding(40, 3, sparse=True)
    with hogwild.SGD(model, **via), pytest.raises(IndexError):
        model(torch.tensor([3, bad, 7]))


def test_direct_steps_with_changing_rows_and_rates_ask_the_server_once(at, monkeypatch):
    model, asked, call = nn.Embedding(40, 3, sparse=True), [], Connection.call
    with hogwild.SparseAdam(model, transport="direct", **at) as optimizer:
        monkeypatch.setattr(Connection, "call", lambda *args: asked.append(type(args[1]).__name__) or call(*args))
        for count in range(1, 30):
            optimizer.zero_grad()
            model(torch.arange(count)).sum().backward()
            optimizer.step(lr=1 / count)
    assert asked.count("Prepare") == 1


def test_repeated_rows_are_summed_before_clamping_and_accumulate(via):
    model = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    with hogwild.SGD(model, lr=1, clamp=(-2, 2), accumulate=2, **via) as optimizer:
        for ids in ([0, 0, 0, 1], [0, 0, 2, 2]):
            model.weight.grad = rows(ids, torch.ones(4, 1), (3, 1))
            optimizer.step()
        assert model.weight.flatten().tolist() == [-2, -0.5, -1]


@pytest.mark.every_transport
def test_a_forward_pass_and_state_dict_read_rows_that_only_others_changed(via):
    mine, theirs = (nn.Embedding(6, 2, sparse=True) for _ in range(2))
    with hogwild.SGD(mine, **via), hogwild.SGD(theirs, lr=1, **via) as optimizer:
        start = shared_copy(nn.Embedding(6, 2), via).weight
        theirs(torch.tensor([1, 4])).sum().backward()
        optimizer.step()
        assert torch.equal(mine(input=torch.tensor([4], dtype=torch.int32))[0], start[4] - 1)
        assert torch.equal(mine.state_dict()["weight"][1], start[1] - 1)
        with pytest.raises(IndexError):
            mine(torch.tensor([6]))
        optimizer.step()
    assert torch.equal(mine.weight[1], start[1] - 1 - 1)  # closing brings the rest up to date


def test_a_table_tied_to_a_dense_layer_is_read_whole(via):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 50, bias=False))
    model[1].weight = model[0].weight
    train_beside_torch(model, "SGD", via, lookup_loss, lr=0.01)


@pytest.mark.every_transport
def test_half_precision_table(via):
    model = nn.Embedding(4, 2, sparse=True, _weight=torch.zeros(4, 2, dtype=torch.bfloat16))
    with hogwild.SGD(model, lr=0.5, **via) as optimizer:
        model(torch.tensor([1, 1])).sum().backward()
        optimizer.step()
        assert model(torch.tensor([0, 1])).tolist() == [[0, 0], [-1, -1]]


def test_a_gradient_sparse_in_every_dimension(at):
    model = Flat(3, 2)
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        model.w.grad = torch.tensor([[0.0, 1], [0, 0], [2, 0]]).to_sparse()
        optimizer.step()
    assert model.w.tolist() == [[0, -1], [0, 0], [-2, 0]]


@pytest.mark.parametrize("listed", [False, True])
def test_a_table_given_as_bare_parameters_reads_rows_that_only_others_changed(at, listed):
    mine, theirs = (nn.Embedding(6, 2, sparse=True) for _ in range(2))
    with hogwild.SGD([mine.weight] if listed else mine.parameters(), **at), hogwild.SGD(theirs, lr=1, **at) as other:
        before = mine(ids := torch.tensor([1]))
        theirs(ids).sum().backward()
        other.step()
        assert_identical(mine(ids), before - 1)


def test_traffic_follows_the_rows_touched(at, monkeypatch):
    sizes, call = [], Connection.call

    def measured(self, message, *args):
        reply = call(self, message, *args)
        sizes.append(message.size + reply.size)
        return reply

    model = nn.Embedding(100_000, 16, sparse=True)
    with hogwild.Adam(model, transport="wire", **at) as optimizer, monkeypatch.context() as patch:
        patch.setattr(Connection, "call", measured)
        model(torch.arange(10)).sum().backward()
        optimizer.step()
    assert sizes == [10 * (8 + 64), 10 * (8 + 64 + 64)]


def test_two_optimizers_can_split_one_module(server):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1))
    twin, at = copy.deepcopy(model), {"address": server.address}
    ours = [
        hogwild.SparseAdam(model, groups=[{"params": model[0].parameters()}], name="split-table", **at),
        hogwild.Adam(model, groups=[{"params": model[1].parameters()}], name="split-dense", **at),
    ]
    theirs = [torch.optim.SparseAdam(twin[0].parameters()), torch.optim.Adam(twin[1].parameters())]
    for step in range(10):
        for each, optimizers in ((model, ours), (twin, theirs)):
            torch.manual_seed(step)
            each.zero_grad()
            lookup_loss(each, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        ours[step % 2].pull()
    assert_same(model, twin)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Embedding", {"padding_idx": 3}), ("EmbeddingBag", {"mode": "sum"}), ("EmbeddingBag", {"padding_idx": -47})],
)
def test_a_server_side_table_trains_as_torchs_does(via, kind, options):
    model = nn.Sequential(getattr(hogwild, kind)(50, 4, std=0.5, **options), nn.Linear(4, 1))
    twin = nn.Sequential(getattr(nn, kind)(50, 4, sparse=True, **options), nn.Linear(4, 1))
    with hogwild.Adagrad(model, lr=0.1, **via) as ours:
        twin = shared_copy(twin, via)
        assert 0.4 < twin[0].weight.std() < 0.6
        assert twin[0].weight[3].eq(0).all() == ("padding_idx" in options)
        theirs = torch.optim.Adagrad(twin.parameters(), lr=0.1)
        for step in range(20):
            for each, optimizer in ((model, ours), (twin, theirs)):
                torch.manual_seed(step)
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                (lookup_loss(each, step) + lookup_loss(each, step)).backward()
                optimizer.step()
    assert_same(shared_copy(twin, via), twin)


def test_a_server_side_table_takes_no_room_and_names_a_bad_id(at):
    model = nn.Sequential(hogwild.Embedding(1000, 8), nn.Linear(8, 1))
    with pytest.raises(hogwild.HogwildError, match="optimizer"):
        model(torch.tensor([1]))
    with hogwild.SGD(model, **at):
        for bad in (1000, -1):
            with pytest.raises(IndexError, match=f"id {bad} is out of range"):
                model(torch.tensor([5, bad]))
        assert model(torch.zeros(0, dtype=torch.int64)).shape == (0, 1)
        expected = model(torch.tensor([7]))
        reader = shared_copy(model, at)
    assert_identical(reader(torch.tensor([7])), expected)
    assert reader.double()(torch.tensor([7])).dtype == torch.float64
    assert list(reader.state_dict()) == ["0.weight", "1.weight", "1.bias"]
    assert reader[0].weight.untyped_storage().nbytes() == 4
