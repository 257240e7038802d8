"""Workers whose models are on a GPU."""

import pytest
import torch
from support import Flat, mlp, push, shared_copy, train_beside_torch
from torch import nn

import hogwild

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_cuda_worker(via):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda()
    train_beside_torch(model, "SGD", via, lambda m, _: m(torch.randint(50, (16,)).cuda()).square().mean(), lr=0.1)


def test_moving_to_cuda_after_the_optimizer_exists(via):
    model = Flat(3)
    with hogwild.SGD(model, lr=1, clip_norm=100, **via) as optimizer:
        push(optimizer)
        model.cuda()
        push(optimizer)
    assert model.w.is_cuda
    assert model.w.tolist() == shared_copy(Flat(3), via).w.tolist() == [-2] * 3


def test_adam_on_cuda_matches_torch(via):
    train_beside_torch(mlp().cuda(), "Adam", via, lambda m, _: m(torch.randn(8, 5).cuda()).square().mean())


def test_an_edit_on_the_gpu_is_shared_and_a_nan_is_refused(via):
    with hogwild.SGD(model := Flat(3).cuda(), lr=1, **via) as optimizer:
        push(optimizer)
        model.w.data[0] = 5
        push(optimizer)
        with pytest.raises(hogwild.RejectedError, match="'w'"):
            push(optimizer, torch.nan)
    assert shared_copy(Flat(3), via).w.tolist() == [4, -2, -2]
