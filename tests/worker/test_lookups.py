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

IDS = torch.tensor([1, 4, 4, 7])
LARGE = 5000, 40


def ids(step):
    return torch.randint(20, (6,), generator=torch.Generator().manual_seed(step))


@contextlib.contextmanager
def two_workers(at, make):
    ours, theirs = make(), make()
    with hogwild.SGD(ours, lr=0.5, staleness="plain", **at) as first, hogwild.SGD(theirs, lr=0.5, **at) as second:
        yield ours, first, theirs, lambda named=IDS: train(theirs, second, steps=[0], inputs=lambda _: named)


class Shifted(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input + 10)


class Positions(nn.Embedding):
    def forward(self, tokens):
        return super().forward(torch.arange(len(tokens)))


class Centred(nn.Embedding):
    def forward(self, input):
        return super().forward(input + 10) - torch.cat([self.weight.detach()]).mean(0)


class Bag(nn.EmbeddingBag):
    def forward(self, input):
        return super().forward(input[None] + 3)


def shifted_by_a_hook(*args, **options):
    module = nn.Embedding(*args, **options)
    module.register_forward_pre_hook(lambda _, args: args[0] + 10)
    return module


@pytest.mark.parametrize("kind", [Shifted, Positions, Centred, Bag, shifted_by_a_hook])
def test_a_subclass_reads_fresh_rows_whatever_it_does_with_its_input(at, kind):
    with two_workers(at, lambda: kind(20, 3, sparse=True)) as (ours, first, theirs, their_step):
        for _ in range(2):
            their_step()
            assert_identical(ours(IDS), theirs(IDS))
            train(ours, first, steps=[0], inputs=lambda _: IDS)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: functional.embedding(IDS, w, sparse=True), lambda w: w[IDS], lambda w: w.data, lambda w: w.T,
        lambda w: w.detach().numpy(), lambda w: w.tolist(), lambda w: torch.cat([w, w]), lambda w: w.norm(),
    ],
)  # fmt: skip
def test_rows_read_around_the_module_are_fresh(at, read):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, first, _, their_step):
        for _ in range(2):
            their_step()
            assert_identical(read(ours.weight), read(shared_copy(nn.Embedding(20, 3), at).weight))
            train(ours, first, steps=[0], inputs=lambda _: IDS + 10)


@pytest.mark.parametrize("end", ["close", "exception", "del"])
def test_however_an_optimizer_ends_its_table_has_the_rows_that_others_changed(at, end):
    optimizer = hogwild.SGD(ours := nn.Embedding(20, 3, sparse=True), lr=0.5, **at)
    train(ours, optimizer, inputs=lambda _: IDS + 10)
    with hogwild.SGD(theirs := nn.Embedding(20, 3, sparse=True), lr=0.5, **at) as second:
        train(theirs, second, inputs=lambda _: IDS)
    if end == "del":
        del optimizer
    else:
        with contextlib.suppress(KeyError), optimizer:
            if end == "exception":
                raise KeyError
    assert type(ours.weight) is nn.Parameter
    assert_identical(ours.weight, theirs.weight)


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
def test_a_converted_model_has_the_rows_that_others_changed(at, convert):
    def make():
        return nn.Sequential(nn.Embedding(20, 3, sparse=True))

    with two_workers(at, make) as (ours, _, theirs, their_step):
        their_step(every := torch.arange(20))
        converted = CONVERTERS[convert](ours)
        assert_identical(converted(every[-6:]), theirs(every[-6:]))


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


def test_an_edit_of_a_whole_table_is_made_to_the_newest_rows(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, first, _, their_step):
        for _ in range(5):
            their_step()
        train(ours, first, steps=[0], inputs=lambda _: IDS + 10)
        expected = 2 * shared_copy(nn.Embedding(20, 3), at).weight
        ours.weight.data.mul_(2)
        first.zero_grad()
        first.step()
        assert_identical(shared_copy(nn.Embedding(20, 3), at).weight, expected)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_moves_every_row_as_in_torch(via, nesterov):
    def script(make):
        train(model := nn.Embedding(20, 3, sparse=True), make(model), steps=range(6), inputs=ids)
        return dict(model.state_dict())

    agrees_with_torch(script, via, momentum=0.9, nesterov=nesterov)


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

    with hogwild.SGD(ours := make(), lr=1, staleness="plain", **at) as first, hogwild.SGD(make(), lr=1, **at) as second:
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


@pytest.mark.parametrize("rows", [5000, 60_000], ids=["compared whole", "over 8 MiB"])
@pytest.mark.parametrize("row", [101, 3333], ids=["in use", "never read"])
def test_a_rare_edit_of_one_element_of_a_table(at, rows, row):
    def script(make):
        optimizer = make(model := nn.Embedding(rows, 40, sparse=True))
        values = model.weight.detach().numpy()  # through which torch sees no edit
        for step in range(12):
            optimizer.zero_grad()
            model(torch.arange(100, 140)).sum().backward()
            values[row, -1] += step in (7, 10)
            optimizer.step()
        if isinstance(optimizer, hogwild.SGD):
            optimizer.close()
            return shared_copy(model, at | {"name": at["name"] + "-0"}).weight
        return model.weight

    agrees_with_torch(script, at)


@pytest.mark.slow
def test_vmap_reads_fresh_rows(at):
    with two_workers(at, lambda: nn.Embedding(20, 3, sparse=True)) as (ours, _, theirs, their_step):
        their_step()
        per_sample = torch.vmap(torch.func.grad(lambda scale, ids: (scale * ours(ids)).sum()), in_dims=(None, 0))
        assert_identical(per_sample(torch.ones(3), IDS), theirs(IDS))
