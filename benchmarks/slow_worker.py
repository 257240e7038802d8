"""An epoch on eight workers, of which one is ten times slower: `share`, a fixed split, and DistributedDataParallel.

Sleeps stand in for compute, so that two cores can act as eight machines.
"""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from common import in_processes, make_model, print_table
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hogwild

WORKERS, BATCHES, BATCH = 8, 1600, 32
BATCH_SECONDS, SLOWER = 0.03, 10


def epoch(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Iterable[Any], rank: int, barrier: Any) -> float:
    model(torch.zeros(1, 4)).sum().backward()  # the first is slow
    barrier.wait()
    began = time.monotonic()
    for inputs, labels in loader:
        time.sleep(BATCH_SECONDS * (SLOWER if rank == 0 else 1))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    seconds = time.monotonic() - began
    barrier.wait()
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    inputs = torch.randn(BATCHES * BATCH, 4)
    data, kept = TensorDataset(inputs, (inputs.prod(1) > 0).long()), []
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process

    def own_part(rank: int) -> DataLoader[Any]:
        return DataLoader(data, BATCH, sampler=DistributedSampler(data, WORKERS, rank))

    def through_hogwild(shares: bool) -> Callable[[int, Any], float]:
        name = secrets.token_hex(4)

        def work(rank: int, barrier: Any) -> float:
            with hogwild.Adam(model := make_model("tiny"), address=server.address, name=name) as optimizer:
                loader = optimizer.share(DataLoader(data, BATCH, shuffle=True)) if shares else own_part(rank)
                return epoch(model, optimizer, loader, rank, barrier)

        return work

    def through_ddp(rank: int, barrier: Any) -> float:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
        kept.append(model := nn.parallel.DistributedDataParallel(make_model("tiny")))  # freeing it can deadlock
        return epoch(model, torch.optim.Adam(model.parameters()), own_part(rank), rank, barrier)

    with hogwild.Server() as server, tempfile.TemporaryDirectory() as folder:
        ways = {"`share`": through_hogwild(True), "hogwild, split by rank": through_hogwild(False), "DDP": through_ddp}
        seconds = {name: max(in_processes(WORKERS, work)) for name, work in ways.items()}
    rows = ([name, f"{each:.1f}", f"{each / seconds['`share`']:.1f}"] for name, each in seconds.items())
    print_table(["", "seconds", "over `share`"], rows)


if __name__ == "__main__":
    main()
