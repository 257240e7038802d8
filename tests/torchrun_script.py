"""Rank 0 finishes well before rank 1, whose pushes must still be served."""

import time

import torch

import hogwild

model = torch.nn.ParameterList([torch.zeros(1) for _ in range(hogwild.workers())])
optimizer = hogwild.SGD(model, lr=1, staleness="plain")
for _ in range(10 * (hogwild.rank() + 1)):
    model[hogwild.rank()].grad = torch.ones(1)
    optimizer.step()
    time.sleep(0.1 * hogwild.rank())
