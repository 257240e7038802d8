"""The bare kernels at 1M parameters, and a sparse step, beside torch's optimizers. Part of `make bench`."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import repeat

import torch
from bare import bare_kernel
from common import duration, make_model, print_table
from torch import nn

import hogwild

ROUNDS = 5
THREADS = sorted({1, len(os.sched_getaffinity(0))})


def race(theirs: Callable[[], list[float]], ours: Callable[[], list[float]]) -> list[str]:
    """Interleaved. Both sides have one thread, then all."""
    sides = [(side, threads) for threads in THREADS for side in (ours, theirs)]
    medians: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for (run, threads), found in zip(sides, medians, strict=True):
            torch.set_num_threads(threads)
            found.append(median(run()[10:]))
    times = list(map(median, medians))
    return [
        f"{duration(slow)} / {duration(fast)} = {slow / fast:.1f}×"
        for fast, slow in zip(times[::2], times[1::2], strict=True)
    ]


def dense(rule: str, folder: Path) -> list[str]:
    model = make_model("mid")
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = getattr(torch.optim, rule)(model.parameters())
    elements = sum(parameter.numel() for parameter in model.parameters())
    kernels = {threads: bare_kernel(rule, elements, folder, threads) for threads in THREADS}
    return race(
        lambda: repeat(optimizer.step, number=1, repeat=60),
        lambda: repeat(kernels[torch.get_num_threads()], number=1, repeat=60),
    )


def sparse(address: str) -> list[str]:
    def timed(table: nn.Embedding, optimizer: torch.optim.Optimizer) -> list[float]:
        seconds = []
        for _ in range(40):
            torch.manual_seed(steps[table])
            steps[table] += 1
            ids, upstream = torch.randint(1_000_000, (4096,)), torch.randn(4096, 64)
            optimizer.zero_grad()
            start = time.perf_counter()
            rows = table(ids)
            read = time.perf_counter() - start
            rows.backward(upstream)
            start = time.perf_counter()
            optimizer.step()
            seconds.append(read + time.perf_counter() - start)
        return seconds

    theirs, ours = (nn.Embedding(1_000_000, 64, sparse=True, _weight=torch.zeros(1_000_000, 64)) for _ in range(2))
    steps, reference = {theirs: 0, ours: 0}, torch.optim.SparseAdam(theirs.parameters())
    with hogwild.SparseAdam(ours, address=address, transport="direct") as optimizer:
        result = race(lambda: timed(theirs, reference), lambda: timed(ours, optimizer))
    torch.testing.assert_close(ours.weight, theirs.weight)
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, hogwild.Server() as server:
        rows = [
            [f"{rule} kernel, 1M parameters", *dense(rule, Path(folder))] for rule in ("Adam", "RMSprop", "Adagrad")
        ]
        rows.append(["`direct` SparseAdam: 4,096 rows of 1M × 64, read and updated", *sparse(server.address)])
    print_table(["torch's default / ours", *(f"{threads} thread(s) each" for threads in THREADS)], rows)
