"""A model's lookups travel together, and those that are prefetched travel with the step before."""

import contextlib
import copy

import pytest
import torch
from support import assert_identical
from tables import rows_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hogwild
from hogwild.worker.client.connection import Connection


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([hogwild.EmbeddingBag(50, 4), hogwild.Embedding(50, 4)])
        self.tables += [hogwild.KeyedEmbeddingBag(4, min_count=2), hogwild.KeyedEmbedding(4)]
        self.head = nn.Linear(16, 1)

    def calls(self, ids):
        return [(table, ids if hasattr(table, "mode") else ids[:, 0]) for table in self.tables]

    def forward(self, ids):
        self.found = [table(named) for table, named in self.calls(ids)]
        return self.head(torch.cat(self.found, dim=self.found[0].dim() - 1))


def batch(step):
    return torch.randint(50, (6, 3), generator=torch.Generator().manual_seed(step))


@contextlib.contextmanager
def requests(monkeypatch):
    asked, call = [], Connection.call

    def noted(self, message, *args):
        asked.extend([type(message).__name__] if type(message).__name__ in ("Pull", "Push") else [])
        return call(self, message, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "call", noted)
        yield asked


def trained(at, monkeypatch, forward, ahead=0, **options):
    torch.manual_seed(0)
    with hogwild.Adagrad(model := Ranker(), lr=0.5, **at, **options) as optimizer:
        for step in range(6):
            with requests(monkeypatch) as asked:
                for table, ids in model.calls(batch(step + ahead)) if ahead else ():
                    table.prefetch(ids)
                optimizer.zero_grad()
                forward(model, batch(step)).square().sum().backward()
                optimizer.step()
        assert all(type(each) is torch.Tensor for each in model.found)
        model.eval()
        return asked, [model(batch(step)).detach() for step in range(6)]


def one_by_one(model, ids):
    return model.forward(ids)  # with no call of the module, there is nothing to wait for


def test_a_forward_pass_makes_one_request_and_prefetching_makes_none(via, monkeypatch):
    push = ["Push"] * (via["transport"] in ("wire", "shm"))
    asked, expected = trained(via, monkeypatch, one_by_one)
    assert asked == ["Pull"] * (4 if push else 1) + push  # a worker that maps the rows asks only for `min_count`
    asked, got = trained(via, monkeypatch, Ranker.__call__, fresh=True)
    assert asked == ["Pull", *push]
    assert_identical(got, expected)
    asked, got = trained(via, monkeypatch, one_by_one, ahead=1, fresh=True)
    assert asked == (push or ["Pull"])
    assert_close(got[:1], expected[:1], rtol=0, atol=1)  # `min_count` is reached a batch sooner


@pytest.mark.parametrize(
    "options", [{}, {"compress": "bfloat16"}, {"compress": "int8"}, {"staleness": "bound:1"}], ids=str
)
@pytest.mark.parametrize("count", [1, 3])
def test_prefetched_rows_have_the_step_before_in_them(at, shards, monkeypatch, options, count):
    monkeypatch.setattr(hogwild, "KeyedEmbeddingBag", lambda width, min_count: hogwild.EmbeddingBag(5000, width))
    at = at | {"address": ",".join(shards[:count]), "transport": "wire", "fresh": True} | options
    _, expected = trained(at, monkeypatch, Ranker.__call__)
    for ahead in (1, 2):
        asked, got = trained(at, monkeypatch, Ranker.__call__, ahead)
        assert asked == ["Push"] * count
        assert_identical(got, expected)


def test_a_prefetch_is_one_sighting_and_one_that_goes_unused_is_no_longer_sent(at, monkeypatch):
    table, ids = hogwild.KeyedEmbedding(2, min_count=2), torch.tensor([5])
    with hogwild.SGD(table, transport="wire", **at) as optimizer:
        table.prefetch(ids)
        table.prefetch(ids + 1)
        optimizer.step()
        optimizer.step()
        assert table(ids).eq(0).all() and table(ids).ne(0).all()
        for _ in range(3):
            optimizer.step()
        with requests(monkeypatch) as asked:
            assert table(ids + 1).eq(0).all()
        assert asked == ["Pull"]


class Odd(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = hogwild.Embedding(9, 3), hogwild.Embedding(9, 3), use

    def forward(self, ids):
        return self.use(self.first(ids), self.second(ids))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


USES = {
    "returned": lambda a, b: (a, b),
    "as lists": lambda a, b: torch.tensor([a.tolist(), b.tolist()]),
    "in place": lambda a, b: a.add_(b).relu_(),
    "by keyword": lambda a, b: torch.stack(tensors=[a, b]),
    "assigned": lambda a, b: (made := torch.zeros(2, 3), made.__setitem__(slice(None), b))[0],
    "copied": lambda a, b: copy.deepcopy(b.detach()),
    "through data": lambda a, b: b.data.T.clone(),
    "a function": lambda a, b: Doubled.apply(b),
    "traced": torch.jit.trace(torch.mul, (torch.ones(1), torch.ones(1))),
    "traced, in place": torch.jit.trace(lambda a, b: a.mul_(2).add_(b), (torch.ones(1), torch.ones(1))),
    "a parameter": lambda a, b: nn.Parameter(b, requires_grad=False).data + torch.as_tensor(a, dtype=torch.float64),
    "checkpointed": lambda a, b: checkpoint(torch.mul, a, b, use_reentrant=False),
    "compiled": lambda a, b: torch.compile(lambda a, b: a.sin() * b, backend="aot_eager")(a, b),
    "vmapped": lambda a, b: torch.vmap(torch.dot)(a, b),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_result_that_is_awaited_sends_for_it(at, use):
    model, ids = Odd(USES[use]), torch.tensor([1, 4])
    with hogwild.SGD(model, transport="wire", **at):
        results = []
        for forward in (model.__call__, model.forward):
            model.zero_grad()
            results += [result := forward(ids)]
            if getattr(result, "requires_grad", False):
                result.square().sum().backward()
                results += [[each.grad.to_dense() for each in model.parameters() if each.grad is not None]]
        assert_identical(results[: len(results) // 2], results[len(results) // 2 :])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_results_of_another_type_travel_together_too(at, monkeypatch, mode):
    model, ids = Odd(torch.add), torch.tensor([1, 4])
    with hogwild.SGD(model, transport="wire", **at), mode():
        expected = sum(rows_of(table, ids).double() for table in (model.first, model.second))
        with requests(monkeypatch) as asked:
            assert_identical(model.double()(ids), expected)
    assert asked == ["Pull"]
