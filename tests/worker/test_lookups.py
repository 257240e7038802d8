"""The ways that scripts read and edit a sparse table, and the rows that they must then see."""

import contextlib
import copy
import io

import pytest
import torch
from support import Flat, agrees_with_torch, assert_identical, push, shared_copy, train
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hogwild

pytestmark = pytest.mark.filterwarnings("error:::hogwild")
IDS = torch.tensor([1, 4, 4, 7])
LARGE = 5000, 40  # more than any step reads whole, after the first few


def ids(step):
    return torch.randint(20, (6,), generator=torch.Generator().manual_seed(step))


@contextlib.contextmanager
def two_workers(at, make):
    ours, theirs = make(), make()
    with hogwild.SGD(ours, lr=0.5, **at) as first, hogwild.SGD(theirs, lr=0.5, **at) as second:
        yield ours, first, theirs, lambda named=IDS: train(theirs, second, steps=[0], inputs=lambda _: named)


class Shifted(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input + 10)


class Positions(nn.Embedding):
    def forward(self, tokens):
        return super().forward(torch.arange(len(tokens)))


class Indexed(nn.Embedding):
    def forward(self, input):
        return torch.cat([self.weight])[input]


class Bag(nn.EmbeddingBag):
    def forward(self, input):
        return super().forward(input[None] + 3)


def shifted_by_a_hook(*args, **options):
    module = nn.Embedding(*args, **options)
    module.register_forward_pre_hook(lambda _, args: args[0] + 10)
    return module


@pytest.mark.parametrize("kind", [Shifted, Positions, Indexed, Bag, shifted_by_a_hook])
def test_a_subclass_reads_fresh_rows_whatever_it_does_with_its_input(at, kind):
    with two_workers(at, lambda: kind(20, 3, sparse=True)) as (ours, first, theirs, their_step):
        for _ in range(2):
            their_step()
            assert_identical(ours(IDS), theirs(IDS))
            train(ours, first, steps=[0], inputs=lambda _: IDS)


def test_training_on_rows_read_around_the_module_is_named_unless_it_pulls(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, first, _, their_step):
        for pulls in (True, True, False):
            their_step()
            first.zero_grad()
            if pulls:
                first.pull()
            functional.embedding(IDS, ours.weight, sparse=True).sum().backward()
            with contextlib.nullcontext() if pulls else pytest.warns(UserWarning, match=r"'weight'.*F\.embedding"):
                first.step()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("table", [lambda: nn.Embedding(20, 3, sparse=True), lambda: hogwild.Embedding(20, 3)])
def test_activation_checkpointing_recomputes_the_rows_that_it_read(at, table, reentrant):
    with two_workers(at, lambda: nn.Sequential(table(), nn.Tanh(), nn.Linear(3, 2))) as (
        ours,
        first,
        theirs,
        their_step,
    ):
        expected = torch.autograd.grad(2 * ours(IDS).square().sum(), list(ours.parameters()))
        loss = 0
        for _ in range(2):
            one = torch.ones((), requires_grad=True)
            loss += checkpoint(lambda one: one * ours(IDS), one, use_reentrant=reentrant).square().sum()
            their_step()
        loss.backward()
        torch.testing.assert_close([p.grad.to_dense() for p in ours.parameters()], [g.to_dense() for g in expected])
        first.zero_grad()
        first.step()
        assert_identical(ours(IDS), theirs(IDS))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_the_rows_that_others_changed(at, duplicate):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, _, theirs, their_step):
        their_step()
        assert_identical(duplicate(ours).weight, theirs.weight)


CONVERTERS = {
    "script": torch.jit.script,
    "script a copy": lambda model: torch.jit.script(copy.deepcopy(model)),
    "trace": lambda model: torch.jit.trace(model, ids(0)),
    "export": lambda model: torch.export.export(model, (ids(0),)).module(),
    "strict export": lambda model: torch.export.export(model, (ids(0),), strict=True).module(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_model_can_be_converted_in_mid_run(at, convert):
    def script(make):
        model = nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 2))
        train(model, optimizer := make(model), inputs=ids)
        output = CONVERTERS[convert](model)(ids(9))
        train(model, optimizer, inputs=ids)
        return output, dict(model.state_dict())

    agrees_with_torch(script, at)


EDITS = {
    "a row": lambda w: w.data[ids(10)[0]].fill_(2),
    "a row not yet read": lambda w: w.data[333].fill_(2),
    "an element": lambda w: w.detach()[ids(10)[1], -1].fill_(2),
    "a column": lambda w: w.data[:, -1].zero_(),
    "new memory": lambda w: setattr(w, "data", functional.normalize(w.data)),
    "strided": lambda w: setattr(w, "data", w.data.t().contiguous().t().mul_(2)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_late_edit_of_a_large_table(via, edit):
    def script(make):
        optimizer = make(model := nn.Embedding(*LARGE, sparse=True))
        train(model, optimizer, steps=range(10), inputs=ids)
        for start in (10, 13):
            EDITS[edit](model.weight)
            train(model, optimizer, steps=range(start, start + 3), inputs=ids)
        if isinstance(optimizer, hogwild.SGD):
            optimizer.close()
            assert_identical(shared_copy(model, via | {"name": via["name"] + "-0"}).weight, model.weight)
        return model.weight

    agrees_with_torch(script, via)


@pytest.mark.parametrize("sparse", [False, True])
def test_max_norm(via, sparse):
    def script(make):
        optimizer = make(model := nn.Embedding(*LARGE, max_norm=1.0, sparse=sparse))
        train(model, optimizer, steps=range(11), inputs=ids, after=torch.no_grad()(lambda model: model(IDS + 100)))
        return dict(model.state_dict())

    agrees_with_torch(script, via, lr=5)


@pytest.mark.parametrize("sharded", [False, True], ids=["one server", "shards"])
def test_an_edit_of_a_table_leaves_alone_the_rows_that_are_stale_here(at, shards, sharded):
    at = at | ({"address": ",".join(shards)} if sharded else {})
    with two_workers(at, lambda: nn.Embedding(*LARGE, sparse=True)) as (ours, first, theirs, their_step):
        train(ours, first, steps=range(10), inputs=lambda _: IDS + 100)
        their_step()
        ours.weight.detach()[[3, 400]] = 9
        first.zero_grad()
        first.step()
        assert_identical(ours(IDS), theirs.weight[IDS])
        assert theirs(torch.tensor([3, 400])).eq(9).all()


def test_an_edit_of_a_whole_table_that_is_long_stale_is_named(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, first, _, their_step):
        for _ in range(101):
            their_step()
        train(ours, first, steps=[0], inputs=ids)
        ours.weight.data.mul_(2)
        with pytest.warns(UserWarning, match=r"most rows of 'weight'.*pull\(\)"):
            first.step()


def test_momentum_on_sparse_rows_is_named(at):
    with hogwild.SGD(model := nn.Embedding(20, 3, sparse=True), momentum=0.9, **at) as optimizer:
        with pytest.warns(UserWarning, match="only the rows of 'weight'"):
            train(model, optimizer, inputs=ids)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T, lambda w: w[0], lambda w: w.data.norm(), lambda w: w.detach().numpy(), nn.init.zeros_,
        lambda w: functional.linear(torch.ones(3), w), lambda w: functional.embedding(IDS, w), lambda w: w.tolist(),
        lambda w: torch.cat([w, w]),
    ],
)  # fmt: skip
def test_the_values_of_a_server_side_table_cannot_be_used(use):
    with pytest.raises(hogwild.HogwildError, match=r"weight of a hogwild\.Embedding.*Call the table"):
        use(hogwild.Embedding(20, 3).weight)


def test_a_server_side_table_can_be_counted_printed_frozen_and_clipped(at):
    model = nn.Sequential(hogwild.Embedding(20, 3), nn.Linear(3, 1))
    assert [(p.data.numel(), p.dtype) for p in model.parameters()] == [(n, torch.float32) for n in (60, 3, 1)]
    assert "[20, 3]" in f"{model[0].weight}"
    with hogwild.SGD(model, **at) as optimizer:
        model(IDS).sum().backward()
        model[0].weight.grad = model[0].weight.grad.coalesce() / 2
        optimizer.step()
        assert not model.requires_grad_(False)(IDS).requires_grad


def test_a_table_with_dense_gradients_costs_other_workers_nothing(at):
    def make():
        return nn.Sequential(nn.Embedding(*LARGE, sparse=True), Flat(400, 400))

    with hogwild.SGD(ours := make(), lr=1, **at) as first, hogwild.SGD(make(), lr=1, **at) as second:
        for optimizer in (first, second) * 12:
            push(optimizer)
        first.pull()
    assert ours[1].w.unique().tolist() == [-24]


def test_publishing_does_not_rewind_the_rows_that_are_stale_here(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, first, theirs, their_step):
        their_step()
        first.publish()
        assert_identical(ours.weight, theirs.weight)


@pytest.mark.parametrize("trick", ["normalises", "perturbs"])
def test_rows_edited_between_a_lookup_and_its_step(via, trick):
    def script(make):
        optimizer = make(model := nn.Embedding(*LARGE, sparse=True))
        train(model, optimizer, steps=range(10), inputs=ids)
        for step in range(10, 13):
            optimizer.zero_grad()
            model(named := ids(step)).square().sum().backward()
            rows = model.weight.data[named]
            model.weight.data[named] = functional.normalize(rows)
            if trick == "perturbs":
                model(named).square().sum().backward()
                model.weight.data[named] = rows
            optimizer.step()
        return dict(model.state_dict())

    agrees_with_torch(script, via)


def test_a_repeated_edit_of_one_row_that_the_sample_misses_is_caught_and_named(at):
    with hogwild.SGD(model := nn.Embedding(*LARGE, sparse=True), **at) as optimizer:
        with pytest.warns(UserWarning, match="so few elements of 'weight'"):
            for step in range(70):
                optimizer.zero_grad()
                model(torch.arange(100, 140)).sum().backward()
                model.weight.data[101, -1] += step > 10
                optimizer.step()


@pytest.mark.slow
def test_vmap_reads_fresh_rows(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, _, theirs, their_step):
        their_step()
        per_sample = torch.vmap(torch.func.grad(lambda scale, ids: (scale * ours(ids)).sum()), in_dims=(None, 0))
        assert_identical(per_sample(torch.ones(3), IDS), theirs(IDS))
