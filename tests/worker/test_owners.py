"""A table's rows go with its module, to a second optimizer or a copy, or an error says that they do not."""

import copy
import gc
import pickle

import pytest
import torch
from support import assert_identical
from tables import rows_of
from torch import nn

import hogwild
from hogwild.worker.tables import given, remote

IDS = torch.tensor([3, 5])


@pytest.fixture(params=["fixed", "keyed"])
def table(request):
    return hogwild.KeyedEmbedding(2, std=0) if request.param == "keyed" else hogwild.Embedding(9, 2, std=0)


def step(table, optimizer):
    optimizer.zero_grad()
    table(IDS).sum().backward()
    optimizer.step()


def learned(table):
    return rows_of(table, torch.tensor([3, 4, 5]))[:, 0].tolist()


@pytest.mark.parametrize("way", ["still open", "closed", "fresh", "copied", "pulled"])
def test_a_second_optimizer_goes_on_from_the_rows(at, table, way):
    untrained = copy.deepcopy(table)
    step(table, first := hogwild.SGD(table, lr=1, **at))
    if way == "closed":
        first.close()
    elif way == "pulled":
        hogwild.pull(table := untrained, **at)
    elif way == "copied":
        table = pickle.loads(pickle.dumps(table))
    with hogwild.Adagrad(
        table, lr=1, **at | ({"fresh": True} if way == "fresh" else {"name": at["name"] + "-2"})
    ) as second:
        step(table, second)
        assert learned(table) == [-2, 0, -2]
    first.close()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_table_that_is_frozen_for_a_second_optimizer_keeps_its_rows(at, table, fresh, grouped):
    model = nn.Sequential(table, nn.Linear(2, 1))
    with hogwild.SGD(model, lr=1, **at) as first:
        step(table, first)
        table.requires_grad_(False)
        options = at | ({"fresh": True} if fresh else {"name": at["name"] + "-2"})
        with hogwild.SGD(model, groups=[{"params": (model if grouped else model[1]).parameters()}], **options):
            assert learned(table) == [-1, 0, -1]


@pytest.mark.parametrize("private", [False, True])
def test_an_older_optimizers_rows_never_come_back(at, table, private):
    first = hogwild.SGD(table, lr=1, **at)
    step(table, first)
    with hogwild.SGD(table, lr=10, **{} if private else at | {"name": at["name"] + "-2"}) as second:
        step(table, second)
    del second
    gc.collect()
    assert learned(table) == [-11, 0, -11]
    step(table, first)
    with first, hogwild.SGD(table, **at | {"name": at["name"] + "-3"}):
        assert learned(table) == [-12, 0, -12]


def test_going_back_to_an_earlier_name_says_that_the_rows_go_back(at, table):
    for name in (at["name"], at["name"] + "-2"):
        with hogwild.SGD(table, lr=1, **at | {"name": name}) as optimizer:
            step(table, optimizer)
    with pytest.warns(hogwild.HogwildWarning, match="'weight' would go on from"), hogwild.SGD(table, **at):
        assert learned(table) == [-1, 0, -1]


def test_an_optimizer_that_never_trained_a_table_leaves_it_to_the_one_before(at, table):
    with hogwild.SGD(table, lr=1, **at) as first:
        step(table, first)
        hogwild.SGD(table, **at | {"name": at["name"] + "-2"}).close()
        step(table, first)
    with hogwild.SGD(table, **at | {"name": at["name"] + "-3"}):
        assert learned(table) == [-2, 0, -2]


def test_taking_over_a_table_that_was_only_read_takes_its_rows(at, table):
    model, other = nn.Sequential(table, nn.Linear(2, 1)), at | {"name": at["name"] + "-2"}
    with (
        hogwild.SGD(table, lr=1, **at) as first,
        hogwild.SGD(model, groups=[{"params": model[1].parameters()}], **other) as second,
    ):
        step(table, first)
        second.add_param_group({"params": table.parameters(), "lr": 1})
        step(table, second)
        assert learned(table) == [-2, 0, -2]


def test_a_load_that_lacks_a_tables_state_is_refused(at):
    table = hogwild.KeyedEmbedding(2, in_state_dict=False)
    with hogwild.Adagrad(table, **at) as first:
        unused = first.state_dict()
        step(table, first)
        first.load_state_dict(saved := copy.deepcopy(first.state_dict()))
    with pytest.warns(hogwild.HogwildWarning, match="go on from"):
        resumed = hogwild.Adagrad(table, **at)
    with resumed:
        resumed.load_state_dict(saved)
    with hogwild.Adagrad(table, **at | {"name": at["name"] + "-2"}) as second:
        second.load_state_dict(unused)
        for each in (saved, saved):
            with pytest.raises(hogwild.HogwildError, match="no optimizer state for 'weight'"):
                second.load_state_dict(each)
            step(table, second)


def test_a_private_servers_rows_come_back_when_its_optimizer_closes(table):
    for steps in (1, 2):
        with hogwild.SGD(table, lr=1) as optimizer:
            step(table, optimizer)
        assert learned(table) == learned(pickle.loads(pickle.dumps(table))) == [-steps, 0, -steps]
    assert sorted(table.topk(-torch.ones(2), 2)[1].tolist()) == [3, 5]


def test_rows_that_cannot_be_taken_along_are_named(at, table, monkeypatch):
    monkeypatch.setattr(remote, "SMALL_BYTES", 8)
    monkeypatch.setattr(given, "available_memory", lambda: 8)
    with hogwild.SGD(table, lr=1, **at) as optimizer:
        step(table, optimizer)
    assert learned(table) == [-1, 0, -1]
    with hogwild.SGD(table, lr=1, **at):
        assert learned(table) == [-1, 0, -1]
    with pytest.raises(hogwild.HogwildError, match="'weight' is too large"):
        hogwild.SGD(table, fresh=True, **at)
    with hogwild.SGD(table, **at):
        assert learned(table) == [-1, 0, -1]


def test_a_load_that_has_no_rows_cannot_take_the_table_back(at):
    table = hogwild.KeyedEmbedding(2, in_state_dict=False)
    with hogwild.SGD(table, lr=1, **at) as optimizer:
        step(table, optimizer)
        table.load_state_dict(best := copy.deepcopy(table.state_dict()))
        step(table, optimizer)
        with hogwild.SGD(other := copy.deepcopy(table), **at | {"name": at["name"] + "-2"}) as theirs:
            step(table, optimizer)
            step(other, theirs)
        for saved in (best, other.state_dict()):
            with pytest.raises(RuntimeError, match="no rows for 'weight'"):
                table.load_state_dict(saved)
        table.load_state_dict(dict(best))
        with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
            hogwild.KeyedEmbedding(2).load_state_dict(dict(best))


def test_a_trained_table_that_is_added_to_an_optimizer_brings_its_rows(at, table):
    with (
        hogwild.SGD(table, lr=1, **at) as first,
        hogwild.SGD(nn.Linear(1, 1), lr=1, **at | {"name": at["name"] + "-2"}) as second,
    ):
        step(table, first)
        second.add_param_group({"params": table.parameters()})
        step(table, second)
        assert learned(table) == [-2, 0, -2]
        with pytest.raises(hogwild.HogwildError, match="a newer optimizer has 'weight'"):
            step(table, first)


@pytest.mark.parametrize("in_state_dict", [True, False])
def test_a_large_table_whose_model_is_replaced_keeps_its_rows_or_says_so(at, monkeypatch, in_state_dict):
    monkeypatch.setattr(remote, "SMALL_BYTES", 8)
    tables = [hogwild.Embedding(9, 2, std=0, in_state_dict=in_state_dict) for _ in range(2)]
    for rate, table in enumerate(tables, 1):
        with hogwild.SGD(table, lr=rate, fresh=True, **at) as optimizer:
            step(table, optimizer)
    if in_state_dict:
        assert learned(tables[0]) == [-1, 0, -1]
    else:
        with pytest.raises(hogwild.HogwildError, match=r"out of reach.*replaced"):
            learned(tables[0])


def test_a_large_table_keeps_its_rows_when_this_process_stops_its_server(table, monkeypatch):
    monkeypatch.setattr(remote, "SMALL_BYTES", 8)
    with hogwild.Server() as server, hogwild.SGD(table, lr=1, address=server.address) as optimizer:
        step(table, optimizer)
    assert learned(table) == [-1, 0, -1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_of_tied_tables_are_tied(duplicate):
    model = nn.ModuleList([hogwild.KeyedEmbedding(2), hogwild.KeyedEmbeddingBag(2)])
    model[1].weight = model[0].weight
    first, second = duplicate(model), duplicate(duplicate(model))
    assert first[0].weight is first[1].weight is not second[0].weight is second[1].weight
    assert second[1].weight.source.init == model[0].weight.source.init


def test_a_frozen_keyed_table_gains_and_loses_no_row(at):
    table = hogwild.KeyedEmbedding.from_pretrained(IDS, rows := torch.randn(2, 2), max_rows=2)
    with hogwild.SGD(table, **at):
        assert not table(IDS + 10).any()
        assert_identical(table(IDS), rows)


def test_freezing_before_the_backward_pass_and_clearing_the_state_work_as_in_torch(at, table):
    with hogwild.Adagrad(table, lr=1, **at) as optimizer:
        result = table(IDS)
        table.requires_grad_(False)
        result.sum().backward()
        assert table.requires_grad_(True).weight.grad is None
        for _ in range(2):
            step(table, optimizer)
            optimizer.state.clear()
        assert learned(table) == [-2, 0, -2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_would_miss_the_rows_is_refused(at, table):
    with hogwild.SGD(table, **at):
        for text, misuse in {
            "`data =`": lambda: setattr(table.weight, "data", torch.zeros(table.weight.shape)),
            "from_pretrained": lambda: setattr(table, "weight", nn.Parameter(torch.zeros(9, 2))),
            "traced": lambda: torch.jit.trace(table, IDS),
            "inside vmap": lambda: torch.vmap(table)(IDS),
            "torch.func": lambda: torch.func.grad(lambda x: (table(IDS) * x).sum())(torch.ones(())),
        }.items():
            with pytest.raises(hogwild.HogwildError, match=text):
                misuse()
        for ids in (torch.nested.nested_tensor([IDS, IDS[:1]], layout=torch.jagged), IDS.to_sparse()):
            with pytest.raises(TypeError, match="not a nested or sparse one"):
                table(ids)
