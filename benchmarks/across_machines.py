"""A whole job on four machines, beside DistributedDataParallel over gloo. Makes network namespaces, so needs root.

Each machine has a worker and a shard, behind its own shaped link. hogwild has its secret on, and gloo encrypts nothing.
Both send float32. Sleeps stand in for computing, a third of it in the forward pass and the rest layer by layer in the
backward pass, and together take as long as DDP's bytes need on the link.
"""

import argparse
import contextlib
import functools
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tasks
import torch
from common import duration, in_processes, print_table, serving
from hosts import Host, network
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy

import hogwild

MACHINES, MEGABITS, SLOWER = 4, 100, 5
BATCHES, BATCH, SEEDS = 2400, 32, range(3)
RATES, BUCKET_MEGABYTES = (0.0005, 0.001, 0.002, 0.004), (0.02, 0.05, 0.1, 0.3, 25)
BUDGETS = 1, 1.1, 1.2, 1.3, 1.5, 2  # hogwild's batches, over DDP's
TIMED_STEPS = 40


class Result(NamedTuple):
    seconds: float
    loss: float
    megabytes: float = 0.0  # through each link, both ways together


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Job:
    def __init__(self, folder: Path, hosts: list[Host]) -> None:
        (self._train, self._test), self._hosts, self._kept = tasks.fashion_examples(folder), hosts, list[Any]()
        self.parameters = sum(each.numel() for each in self.model(0).parameters())
        self.link_seconds = 2 * (MACHINES - 1) / MACHINES * 32 * self.parameters / (MEGABITS * 1e6)

    def model(self, seed: int, seconds: float = 0.0) -> nn.Module:
        torch.manual_seed(seed)
        layers = [nn.Linear(196, 128), *(nn.Linear(128, 128) for _ in range(5)), nn.Linear(128, 10)]
        if seconds:
            layers[0].register_forward_hook(lambda *_: time.sleep(seconds / 3))
            for layer in layers[:-1]:
                layer.weight.register_hook(lambda _: time.sleep(2 / 3 * seconds / (len(layers) - 1)))
        blocks = [Residual(nn.LayerNorm(128), nn.ReLU(), layer) for layer in layers[1:-1]]
        pooling = nn.Unflatten(1, (1, 28, 28)), nn.AvgPool2d(2), nn.Flatten()
        return nn.Sequential(*pooling, layers[0], *blocks, nn.LayerNorm(128), layers[-1])

    def loss(self, model: nn.Module, seed: int, numbers: Iterable[int]) -> Tensor:
        """Of these batches together. Every contender has the same ones."""
        draws = (torch.Generator().manual_seed(seed << 20 | number) for number in numbers)
        rows = torch.cat([torch.randint(len(self._train[1]), (BATCH,), generator=each) for each in draws])
        return cross_entropy(model(self._train[0][rows]), self._train[1][rows])

    @torch.no_grad()
    def test_loss(self, model: nn.Module) -> float:
        return cross_entropy(model(self._test[0]), self._test[1]).item()

    def alone(self, rate: float, seed: int, together: int) -> float:
        """One process, with so many batches in each step."""
        optimizer = torch.optim.Adam((model := self.model(seed)).parameters(), rate, fused=True)
        for first in range(0, BATCHES, together):
            optimizer.param_groups[0]["lr"] = rate * (1 - first / BATCHES)
            optimizer.zero_grad()
            self.loss(model, seed, range(first, first + together)).backward()
            optimizer.step()
        return self.test_loss(model)

    def _on_hosts(self, work: Any, is_uneven: bool, seed: int) -> Result:
        def run(rank: int, barrier: Any) -> Result:
            self._hosts[rank].enter()
            model = self.model(seed, self.link_seconds * (SLOWER if is_uneven and rank == MACHINES - 1 else 1))
            self.loss(model, seed, [0]).backward()  # the first is slow
            return work(model, rank, barrier)

        before = sum(host.bytes_moved() for host in self._hosts)
        results = in_processes(MACHINES, run)
        moved = sum(host.bytes_moved() for host in self._hosts) - before
        return Result(max(each.seconds for each in results), results[0].loss, moved / MACHINES / 1e6)

    def ddp(self, rate: float, bucket: float, seed: int, is_uneven: bool, steps: int) -> Result:
        def work(model: nn.Module, rank: int, barrier: Any) -> Result:
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
            distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=MACHINES)
            self._kept.append(wrapped := nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket))
            optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
            for _ in range(2):  # it makes its buckets after the first
                self.loss(wrapped, seed, [0]).backward()
            barrier.wait()
            began = time.monotonic()
            for first in range(0, steps * MACHINES, MACHINES):
                optimizer.param_groups[0]["lr"] = rate * (1 - first / BATCHES)
                optimizer.zero_grad()
                self.loss(wrapped, seed, [first + rank]).backward()
                optimizer.step()
            seconds = time.monotonic() - began
            barrier.wait()
            return Result(seconds, 0.0 if rank else self.test_loss(model))

        with tempfile.TemporaryDirectory() as folder:
            return self._on_hosts(work, is_uneven, seed)

    def hogwild(self, address: str, rate: float, seed: int, is_uneven: bool, batches: int, overlap: bool) -> Result:
        def work(model: nn.Module, rank: int, barrier: Any) -> Result:
            with hogwild.Adam(model, rate, address=address, name=name, transport="wire", overlap=overlap) as optimizer:
                barrier.wait()
                began = time.monotonic()
                for number in optimizer.share(range(batches)):
                    optimizer.param_groups[0]["lr"] = rate * (1 - number / batches)
                    optimizer.zero_grad()
                    self.loss(model, seed, [number]).backward()
                    optimizer.step()
                return Result(time.monotonic() - began, 0.0 if rank else self.test_loss(model))

        name = secrets.token_hex(4)
        return self._on_hosts(work, is_uneven, seed)

    def lone_step(self, address: str, overlap: bool, seconds: float) -> float:
        """Of one worker, whose only server is on another machine."""

        def work(*_: Any) -> float:
            self._hosts[1].enter()
            at, times = {"address": address, "name": secrets.token_hex(4), "transport": "wire"}, []
            with hogwild.Adam(model := self.model(0, seconds), overlap=overlap, **at) as optimizer:
                for number in range(TIMED_STEPS):
                    times.append(time.monotonic())
                    optimizer.zero_grad()
                    self.loss(model, 0, [number]).backward()
                    optimizer.step()
            return (times[-1] - times[5]) / (TIMED_STEPS - 6)

        return in_processes(1, work)[0]


def mean(results: Iterable[Result]) -> Result:
    return Result(*(sum(each) / len(each) for each in zip(*results, strict=True)))


def compare(job: Job, address: str, seeds: range) -> None:
    def best_rate(together: int) -> tuple[float, float]:
        return min((sum(job.alone(rate, seed, together) for seed in seeds) / len(seeds), rate) for rate in RATES)

    (_, our_rate), (goal, rate) = in_processes(2, lambda rank, _: best_rate(MACHINES if rank else 1))
    bucket = min(BUCKET_MEGABYTES, key=lambda each: job.ddp(rate, each, 0, False, TIMED_STEPS).seconds)
    print(f"DDP has a rate of {rate} and buckets of {bucket} MB. hogwild has one process's best rate, {our_rate}.\n")
    rows = []
    for is_uneven in (False, True):
        theirs = job.ddp(rate, bucket, 0, is_uneven, BATCHES // MACHINES)._replace(loss=goal)
        for budget in BUDGETS:
            batches = round(budget * BATCHES)
            ours = mean([job.hogwild(address, our_rate, seed, is_uneven, batches, overlap=True) for seed in seeds])
            print(batches, ours, file=sys.stderr)
            if ours.loss <= goal:
                break
        workers = f"one {SLOWER} times slower" if is_uneven else "equal"
        for name, count, (seconds, loss, megabytes) in (("DDP", BATCHES, theirs), ("hogwild", batches, ours)):
            sooner = f"{theirs.seconds / seconds:.2f}×"
            rows.append([workers, name, f"{count:,}", f"{loss:.4f}", f"{seconds:.1f}", sooner, f"{megabytes:,.0f}"])
    print_table(["workers", "", "batches", "test loss", "seconds", "sooner", "MB a link"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist", type=Path)
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["HOGWILD_SECRET"] = secrets.token_hex(32)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process
    with network(MACHINES) as hosts, contextlib.ExitStack() as stack:
        job, addresses = Job(args.fashion_mnist, hosts), []
        for host in hosts:
            host.limit(MEGABITS)
            addresses.append(stack.enter_context(serving("--bind", f"{host.ip}:5555", prefix=host.prefix))[0])
        print(f"{job.parameters:,} parameters, and {duration(job.link_seconds)} of computing a batch.\n")
        step = functools.partial(job.lone_step, addresses[0])
        link = step(False, 0)
        plain, overlapped = step(False, link), step(True, link)
        row = [duration(link), duration(plain), duration(overlapped), f"{overlapped / plain:.2f}"]
        print_table(["the link alone", "with as much computing", "with `overlap=True`", "ratio"], [row])
        compare(job, ",".join(addresses), range(args.seeds))


if __name__ == "__main__":
    main()
