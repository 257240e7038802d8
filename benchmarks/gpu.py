"""Times a CUDA worker, and 1 to 16 CPU workers, beside torch alone. Part of `make test-gpu`."""

import argparse
import os
import time

import torch
from common import duration, print_table
from torch import nn

import hogwild

WIDTH, WARM_UP_STEPS = 1024, 20


def train(device: str, batch: int, transport: str | None, seconds: float, address: str | None = None) -> float:
    """Steps a second, each with its forward and backward passes. With no transport, under torch's fused Adam."""
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))).to(device)
    inputs = torch.randn(batch, WIDTH, device=device)
    if transport:
        optimizer = hogwild.Adam(model, lr=1e-5, address=address, name=transport, transport=transport)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def steps_in(seconds: float, least: int) -> float:
        began, steps = time.monotonic(), 0
        while steps < least or time.monotonic() - began < seconds:
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            optimizer.step()
            assert loss.isfinite()  # which also waits for the GPU
            steps += 1
        return steps / (time.monotonic() - began)

    steps_in(seconds / 4, WARM_UP_STEPS)
    rate = steps_in(seconds, 1)
    steps_in(seconds / 4, 1)  # so that slower starters are timed among all the others
    if isinstance(optimizer, hogwild.Adam):
        optimizer.close()
    return rate


def one_worker(device: str, seconds: float) -> None:
    alone = train(device, 512, None, seconds)
    with hogwild.Server() as server:
        rates = {name: train(device, 512, name, seconds, server.address) for name in ("auto", "direct", "wire")}
    rows = [[f"`{name}`", duration(1 / rate), f"{rate / alone:.2f}×"] for name, rate in rates.items()]
    print_table([f"one worker on {device}", "a step", "speed"], [["torch alone", duration(1 / alone), "1.00×"], *rows])


def many_workers(seconds: float) -> None:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    alone, cores = train("cpu", 64, None, seconds), len(os.sched_getaffinity(0))
    rates = {
        count: sum(hogwild.launch(train, "cpu", 64, "auto", seconds, workers=count))
        for count in (1, 2, 4, 8, 16)
        if count <= cores
    }
    rows = [[count, f"{rate:,.0f}", f"{rate / alone:.2f}×"] for count, rate in rates.items()]
    print_table([f"CPU workers, on {cores} cores", "steps a second", "over torch alone, on one thread"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    one_worker(args.device, args.seconds)
    many_workers(args.seconds)
