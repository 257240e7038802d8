"""What every transport must do alike. Most other tests take just one."""

import contextlib
import copy

import pytest
import torch
from support import Flat, assert_identical, assert_same, give_gradients, mlp, push, shared_copy, train, values
from tables import rows_of, see, torch_twin
from torch import nn
from torch.testing import assert_close

import hogwild

pytestmark = pytest.mark.every_transport

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SIZES = {"small": 37, "in lanes": 300_001}  # the second also takes two frames
every_size = pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("RMSprop", {"lr": 1e-3, "centered": True, "momentum": 0.5}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
    ],
)
def test_each_rule_is_torchs_on_small_and_large_tensors(via, rule, options):
    model = nn.Sequential(*map(Flat, SIZES.values()), Flat(5, dtype=torch.float64))
    twin = copy.deepcopy(model)
    theirs = getattr(torch.optim, rule)(twin.parameters(), **options)
    with getattr(hogwild, rule)(model, **options, **via) as ours:
        assert ours.transport == via["transport"]
        for _ in range(3):
            give_gradients(model, twin)
            ours.step()
            theirs.step()
        assert_same(model, twin)
        assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_type_gets_the_masters_rounded_and_that_is_no_edit(via, dtype):
    model = nn.Sequential(*(Flat(size, dtype=dtype) for size in SIZES.values()))
    with hogwild.SGD(model, lr=1 + 2**-12, **via) as optimizer:
        for _ in range(3):
            push(optimizer)
    for ours, master in zip(
        model.parameters(), shared_copy(copy.deepcopy(model).double(), via).parameters(), strict=True
    ):
        assert master.unique().tolist() == [-3 * (1 + 2**-12)]
        assert torch.equal(ours, master.to(dtype))


@pytest.mark.parametrize("rule", ["SGD", "Adagrad"])
def test_sparse_rows_and_lookups_are_torchs(via, rule):
    model = nn.ModuleList(
        [nn.Embedding(50, 4, sparse=True), hogwild.Embedding(50, 4), hogwild.KeyedEmbeddingBag(4), nn.Linear(4, 1)]
    )
    with getattr(hogwild, rule)(model, lr=0.1, **via) as ours:
        twin = nn.ModuleList(torch_twin(table, see(table, torch.arange(50))) for table in model[:3])
        theirs = getattr(torch.optim, rule)(twin.append(copy.deepcopy(model[3])).parameters(), lr=0.1)
        for _ in range(5):
            ids = torch.randint(50, (6, 3))
            for each, optimizer in ((model, ours), (twin, theirs)):
                optimizer.zero_grad()
                each[3](each[0](ids).sum(1) + each[1](ids).sum(1) + each[2](ids)).square().mean().backward()
                optimizer.step()
        for table, other in zip(model[:3], twin, strict=False):
            assert_close(rows_of(table, torch.arange(50)), other.weight.data)


@every_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_edits_are_found_and_merged_with_the_others_pushes(via, size, dtype):
    ours, theirs = Flat(size, dtype=dtype), Flat(size, dtype=dtype)
    with hogwild.SGD(ours, lr=1, staleness="plain", **via) as first, hogwild.SGD(theirs, lr=1, **via) as second:
        for optimizer in (first, first, second):
            push(optimizer, 0)
        push(second, 2)
        ours.w.data[[0, size // 2, -1]] = torch.tensor([-1.0, -5, 7], dtype=dtype)
        push(first, 1)
        push(second, 0)
    expected = torch.full((size,), -3.0, dtype=dtype)
    expected[[size // 2, -1]] = torch.tensor([-6.0, 4], dtype=dtype)
    assert_identical((ours.w.data, theirs.w.data), (expected, expected))


class Scaled(Flat):
    def forward(self, x):
        self.seen = self.w.detach().clone()
        return (self.w * x).sum()


@every_size
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_reply_has_the_true_weights_and_a_look_ahead_in_proportion_to_the_gradient(via, size, dtype):
    """Under SGD with a steady gradient, both are multiples of that."""
    models, gradient = [Scaled(size, dtype=dtype) for _ in range(3)], (torch.arange(size) % 7 + 1).to(dtype)
    with contextlib.ExitStack() as stack:
        optimizers = [stack.enter_context(hogwild.SGD(each, lr=0.01, momentum=0.9, **via)) for each in models]
        for model, optimizer in list(zip(models, optimizers, strict=True)) * 3:
            optimizer.zero_grad()
            model(gradient).backward()
            optimizer.step()
        model(gradient)
        assert_identical(model.w, shared_copy(Flat(size, dtype=dtype), via).w)
    true, ahead = (-each.double() / gradient for each in (model.w.data, model.seen))
    assert 0 < 1.3 * true.max() < ahead.min()
    assert ahead.max() < 1.03 * ahead.min()


@every_size
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_element_has_the_whole_push_refused(via, size, bad):
    model = nn.Sequential(Flat(size), Flat(size))
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        model[1].w.grad[-1] = bad
        with pytest.raises(hogwild.RejectedError, match=r"'1\.w'"):
            optimizer.step()
        push(optimizer)
    assert torch.cat(list(shared_copy(model, via).parameters())).eq(-2).all()


def test_local_steps_exchange_weights_and_buffers(via):
    model = nn.Sequential(nn.BatchNorm1d(5), mlp())
    twin = copy.deepcopy(model)
    train(twin, torch.optim.NAdam(twin.parameters()), steps=range(7))
    with hogwild.LocalSteps(model, optimizer := torch.optim.NAdam(model.parameters()), every=3, **via):
        train(model, optimizer, steps=range(7))
    assert_identical(values(shared_copy(model, via)), values(twin))
