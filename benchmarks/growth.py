"""How the server holds up as clients, parameters, pushes, checkpoints and tables grow. Name parts to run only those."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from common import duration, in_processes, make_model, memory, print_table, serving, time_steps
from torch import nn

import hogwild
import hogwild.worker.optim.algorithms  # once, rather than in every fork
from hogwild.worker.client.queries import status

ANY_PORT = ("--bind", "127.0.0.1:0")
SECONDS, ROUNDS = 6, 3
_start = multiprocessing.RawValue("d")


def busy(optimizer: torch.optim.Optimizer, barrier: Any, seconds: float) -> list[tuple[float, float]]:
    """When each step ended, and how long it took."""
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    if barrier.wait() == 0:  # a barrier alone lets the first run while the last still queue to leave it
        _start.value = time.monotonic() + 0.01 * barrier.parties
    barrier.wait()
    time.sleep(max(_start.value - time.monotonic(), 0))
    steps, now, end = [], time.monotonic(), _start.value + seconds
    while now < end:
        optimizer.step()
        steps.append((after := time.monotonic(), after - now))
        now = after
    barrier.wait()
    return steps


def _cpu_seconds(pid: int | str) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def _clients_figures(transport: str, count: int) -> list[float]:
    with serving(*ANY_PORT) as (address, server):

        def work(_: int, barrier: Any) -> Any:
            warnings.filterwarnings("ignore", "other workers push")
            optimizer = hogwild.Adam(model := make_model("tiny"), address=address, transport=transport)
            time_steps(model, optimizer.step, 10)
            barrier.wait()
            before = np.array([_cpu_seconds(server.pid), _cpu_seconds("self")])
            return np.array(busy(optimizer, barrier, SECONDS)), [
                _cpu_seconds(server.pid),
                _cpu_seconds("self"),
            ] - before

        logs, cpu = zip(*in_processes(count, work), strict=True)
    pushes = sum(map(len, logs))
    server_cpu, client_cpu = cpu[0][0] / pushes, sum(own for _, own in cpu) / pushes
    latencies = [log[log[:, 0] <= _start.value + SECONDS, 1] for log in logs]
    counts, p99 = np.array(list(map(len, latencies))), np.percentile(np.concatenate(latencies), 99)
    return [counts.sum() / SECONDS, p99, counts.min() / counts.mean(), server_cpu, client_cpu]


def clients() -> None:
    """Each is a process with a real optimizer and the tiny model, sharing the cores with the server."""
    cases = [(transport, count) for transport in ("auto", "wire") for count in (1, 2, 8, 64, 256)]
    medians = np.median([[_clients_figures(*case) for case in cases] for _ in range(ROUNDS)], axis=0)
    figures = ["pushes a second", "p99 latency", "slowest client / mean", "server's CPU a push", "client's"]
    print_table(
        ["transport", "clients", *figures],
        [
            [f"`{transport}`", count, f"{rate:,.0f}", duration(p99), f"{fairness:.2f}", *map(duration, cpu)]
            for (transport, count), (rate, p99, fairness, *cpu) in zip(cases, medians, strict=True)
        ],
    )


def _size_row(transport: str, size: str) -> list[Any]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with serving(*ANY_PORT) as (address, server):
        model, idle = make_model(size), memory(server.pid, "RssAnon")
        count = sum(parameter.numel() for parameter in model.parameters())
        with hogwild.Adam(model, address=address, transport=transport) as optimizer:
            seconds = median(time_steps(model, optimizer.step, 8)[2:])
            arena = Path(status(address)["servers"][0]["shared_memory"])
            used = sum(path.stat().st_size for path in arena.rglob("*")) + memory(server.pid, "RssAnon") - idle
    return [f"`{transport}`", f"{count / 1e6:.0f}M", f"{seconds / count * 1e9:.2f} ns", f"{used / (4 * count):.1f}×"]


def parameters() -> None:
    cases = [(transport, size) for transport in ("auto", "direct", "shm", "wire") for size in ("large", "huge")]
    rows = [in_processes(1, lambda *_, case=case: _size_row(*case))[0] for case in cases]
    print_table(["transport", "parameters", "time a parameter", "server memory / model"], rows)


def endurance() -> None:
    with serving(*ANY_PORT) as (address, server):
        model, rows = make_model("tiny"), []
        with hogwild.Adam(model, address=address, transport="shm") as optimizer:
            for _ in range(4):
                seconds = time_steps(model, optimizer.step, 25_000)
                latencies = map(duration, np.percentile(seconds, [50, 99]))
                rows.append(
                    [
                        f"{optimizer.version:,}",
                        *latencies,
                        *(f"{memory(pid) / 2**20:.1f} MiB" for pid in (server.pid, "self")),
                    ]
                )
            print_table(["pushes", "median", "p99", "server", "worker"], rows)

            before = _server_seconds(server.pid)
            time.sleep(10)
            share = (_server_seconds(server.pid) - before) / 10
            print(f"Idle with a worker attached, the server uses {share:.2%} of a core.\n")


def races() -> None:
    """With gradients of 1 under SGD at rate 1, what the weights fall short of the version was lost."""
    rows = []
    for transport in ("auto", "direct", "shm", "wire"):
        rows.append([f"`{transport}`"])
        for size in ("tiny", "mid", "large"):
            with serving(*ANY_PORT) as (address, _):
                model = make_model(size).requires_grad_(False)
                for parameter in model.parameters():
                    parameter.zero_().requires_grad_()

                def work(
                    _: int, barrier: Any, model: nn.Module = model, at: tuple[str, str] = (address, transport)
                ) -> float:
                    optimizer = hogwild.SGD(model, lr=1, staleness="plain", address=at[0], transport=at[1])
                    busy(optimizer, barrier, 2)
                    optimizer.pull()
                    return (
                        1 + nn.utils.parameters_to_vector(model.parameters()).double().mean().item() / optimizer.version
                    )

                rows[-1].append(f"{in_processes(2, work)[0]:.3%}")
    print_table(["element updates lost", "tiny", "mid", "large"], rows)


def _server_seconds(pid: int) -> float:
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def _sweep(address: str, trials: int) -> None:
    for trial in range(trials):
        with hogwild.SGD(model := nn.Linear(250, 100, bias=False), address=address, name=str(trial)) as optimizer:
            time_steps(model, optimizer.step, 1)
            optimizer.checkpoint("best")


def _tags(address: str, tags: int) -> None:
    with hogwild.SGD(model := nn.Linear(250, 100, bias=False), address=address) as optimizer:
        for tag in range(tags):
            time_steps(model, optimizer.step, 1)
            optimizer.checkpoint(f"epoch-{tag}")


def _keyed(address: str, count: int) -> None:
    with hogwild.SGD(tables := nn.ModuleList(hogwild.KeyedEmbedding(4) for _ in range(count)), address=address):
        for rows, table in itertools.product((700, 1400, 2800, 5600), tables):
            table(torch.arange(rows))


def _cost(work: Callable[[str, int], None], count: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder, serving(*ANY_PORT, "--dir", folder) as (address, server):
        with hogwild.SGD(table := hogwild.KeyedEmbedding(1), address=address, name="to load the kernels"):
            table(torch.arange(700))
        before = _server_seconds(server.pid)
        work(address, count)
        sizes = {found.st_ino: found.st_size for found in map(Path.stat, Path(folder).glob("checkpoints/*/*"))}
        return np.array([_server_seconds(server.pid) - before, sum(sizes.values()) / 1e6])


def runs() -> None:
    """Each trial and tag has 100 kB of weights. Each keyed table grows to 5,600 rows."""
    rows = []
    for name, work, count in [("tagged trials", _sweep, 10), ("tags", _tags, 50), ("keyed tables", _keyed, 26)]:
        few, many = np.median([[_cost(work, each) for each in (count, 10 * count)] for _ in range(ROUNDS)], axis=0)
        disk = f"{few[1]:.1f} MB, {many[1]:.1f} MB" if many[1] else ""
        rows.append([f"{count} and {10 * count} {name}", f"{many[0] / few[0]:.1f}×", disk])
    print_table(["", "server's CPU, at ten times the size", "disk"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (clients, parameters, races, endurance, runs)}
    for name in sys.argv[1:] or parts:
        parts[name]()
