"""Each worker's gradient norm, in status."""

import pytest
import torch
from support import Flat, model_status, push
from torch import nn

import hogwild


def norms(at):
    return [worker["gradient_norm"] for worker in model_status(at)["workers"]]


@pytest.mark.parametrize("staleness", ["auto", "plain", "scale", "drop:9"])
def test_each_worker_has_its_own(via, staleness):
    with (
        hogwild.SGD(Flat(10_000), staleness=staleness, **via) as first,
        hogwild.SGD(Flat(10_000), **via) as second,
    ):
        assert norms(via) == [None, None]
        push(first, 2)
        assert norms(via) == [pytest.approx(200), None]
        push(second, -0.5)
        assert norms(via) == pytest.approx([200, 50])
    with hogwild.SGD(Flat(10_000), **via):  # in a slot that has been used
        assert norms(via) == [None]


def test_it_follows_recent_pushes_and_counts_small_tensors(at):
    model = nn.Linear(300, 100)
    with hogwild.SGD(model, staleness="bound:1", **at) as optimizer:
        for scale in [100] * 10 + [1] * 110:
            model.weight.grad, model.bias.grad = scale * torch.randn(100, 300), scale * torch.full((100,), 50.0)
            optimizer.step()
        assert norms(at) == [pytest.approx((30_000 + 250_000) ** 0.5, rel=0.1)]


def test_it_is_taken_after_clipping(via):
    with hogwild.SGD(Flat(100), clip_norm=3, **via) as optimizer:
        push(optimizer, 7)
        assert norms(via) == [pytest.approx(3, rel=1e-4)]


@pytest.mark.parametrize(
    "kind", [hogwild.Embedding, lambda *shape: nn.Embedding(*shape, sparse=True)], ids=["ours", "torch's"]
)
def test_rows_count(via, kind):
    table = kind(50, 4)
    with hogwild.SGD(table, **via) as optimizer:
        table(torch.tensor([3, 9, 9])).sum().backward()
        optimizer.step()
        assert norms(via) == [pytest.approx((4 * 1 + 4 * 4) ** 0.5)]
