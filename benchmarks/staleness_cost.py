"""The time of a forward pass, a backward pass and an Adam step under staleness="auto", as a multiple of "plain".

Four optimizers take turns, so that every push is stale and all of the policy is at work.
"""

import itertools
import time
from collections.abc import Callable
from statistics import median

import torch
from common import LAYERS, make_model, print_table
from torch import nn

import hogwild

STEPS = {"tiny": 200, "mid": 24, "table": 24, "hot table": 48}  # in a turn
TURNS, WORKERS, BATCH = 15, 4, 128
ROWS = {"table": 1_000_000, "hot table": 1000}  # of 64, read 4,096 at a time. All workers contend for the hot one's


def timer(size: str, **options: str) -> tuple[Callable[[], float], list[hogwild.Adam]]:
    """A function that gives the median time of one turn's steps, and the optimizers to close."""
    models = [
        nn.Sequential(hogwild.Embedding(ROWS[size], 64)) if size in ROWS else make_model(size) for _ in range(WORKERS)
    ]
    optimizers = [hogwild.Adam(model, **options) for model in models]
    turns = itertools.cycle(zip(models, optimizers, strict=True))

    def step(model: nn.Module, optimizer: hogwild.Adam) -> float:
        batch = torch.randint(ROWS[size], (4096,)) if size in ROWS else torch.randn(BATCH, LAYERS[size][0][0])
        start = time.perf_counter()
        model.zero_grad()
        (model(batch).flatten(1).sum(1) - torch.randn(len(batch))).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return lambda: median(step(*next(turns)) for _ in range(STEPS[size])), optimizers


def ratio(size: str, transport: str) -> float:
    with hogwild.Server() as server:
        at = {"address": server.address, "transport": transport}
        (auto, some), (plain, others) = (timer(size, name=each, staleness=each, **at) for each in ("auto", "plain"))
        for _ in range(10):
            auto(), plain()
        found = median(auto() / plain() for _ in range(TURNS))
        for optimizer in some + others:
            optimizer.close()
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = ([f"`{way}`", *(f"{ratio(size, way):.2f}" for size in STEPS)] for way in ("journaled", "wire"))
    print_table(["", *STEPS], rows)
