"""Compression and shards, with each server behind its own 200 Mbit/s link. Makes network namespaces, so needs root."""

import contextlib
import functools
import time
from statistics import mean
from typing import Any

import digits
import torch
from common import duration, in_processes, make_model, print_table, serving, time_steps
from hosts import Host, network

import hogwild

MEGABITS = 200


def train(host: Host, address: str, compress: str | None, seed: int, *_: Any) -> tuple[float, float]:
    host.enter()
    model, at = digits.classifier(256, seed), {"address": address, "name": f"{compress} {seed}"}
    with hogwild.Adam(model, transport="wire", compress=compress, **at) as optimizer:
        start = time.monotonic()
        for _ in range(400):
            digits.backward(model)
            optimizer.step()
        seconds = (time.monotonic() - start) / 400
        optimizer.pull()
    return seconds, digits.accuracy(model)


def push(host: Host, address: str, _: int, barrier: Any) -> float:
    host.enter()
    model = make_model("mid")
    with hogwild.Adam(model, address=address, name=address + str(barrier.parties), transport="wire") as optimizer:
        barrier.wait()
        return 1 / mean(time_steps(model, optimizer.step, 12)[2:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    with network(3) as (workers, *servers), contextlib.ExitStack() as stack:
        addresses = []
        for host in servers:
            host.limit(MEGABITS)
            addresses.append(
                stack.enter_context(serving("--bind", f"{host.ip}:5555", "--insecure", prefix=host.prefix))[0]
            )
        rows = []
        for compress in (None, "bfloat16", "int8"):
            before = servers[0].bytes_moved()
            runs = [
                in_processes(1, functools.partial(train, workers, addresses[0], compress, seed))[0] for seed in range(3)
            ]
            moved, scores = (servers[0].bytes_moved() - before) / 1200, ", ".join(f"{score:.1%}" for _, score in runs)
            rows.append(
                [compress or "float32", f"{moved:,.0f}", duration(mean(seconds for seconds, _ in runs)), scores]
            )
        print_table(["85k parameters", "bytes a step", "time a step", "final accuracy, 3 seeds"], rows)
        rows = []
        for count in (1, 4):
            one, two = (
                sum(in_processes(count, functools.partial(push, workers, ",".join(addresses[:n])))) for n in (1, 2)
            )
            rows.append([count, f"{one:.2f}", f"{two:.2f}", f"{two / one:.2f}×"])
        print_table(["workers, 1M parameters", "pushes a second, one shard", "two shards", "ratio"], rows)
