"""What readers and automatic saves cost, and how fresh they are, for a table of 1,000,000 x 64 under Adagrad."""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import duration, print_table, serving

import hogwild
from hogwild.engine import layout
from hogwild.server.storage.catalog import Catalog
from hogwild.worker.client.queries import status

ROWS, COLUMNS = 1_000_000, 64
processes = multiprocessing.get_context("spawn")


def new_table(keyed: bool) -> Any:
    return hogwild.KeyedEmbedding(COLUMNS) if keyed else hogwild.Embedding(ROWS, COLUMNS)


def step(table: Any, optimizer: Any, ids: torch.Tensor) -> None:
    optimizer.zero_grad()
    table(ids).sum().backward()
    optimizer.step()


def trained(keyed: bool, address: str) -> tuple[Any, Any]:
    optimizer = hogwild.Adagrad(table := new_table(keyed), address=address)
    for ids in torch.arange(ROWS).split(100_000):
        step(table, optimizer, ids)
    return table, optimizer


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def freshness(keyed: bool, changes: int) -> list[str]:
    with serving("--bind", "127.0.0.1:*") as (address, _):
        table, optimizer = trained(keyed, address)
        with optimizer, hogwild.Reader(new_table(keyed), address) as reader:
            delays, sizes = [], []
            for _ in range(changes):
                time.sleep(random.random())
                before = loopback_bytes()
                step(table, optimizer, torch.randperm(ROWS)[:10_000])
                began = time.perf_counter()
                while reader.version < optimizer.version:
                    time.sleep(0.002)
                delays.append(time.perf_counter() - began)
                sizes.append(loopback_bytes() - before)
    return [f"{max(sizes) / 1e6:.2f} MB", *map(duration, np.percentile(delays, [50, 99]))]


def read(address: str, commands: Any) -> None:
    """Refreshes once a second while it is told to, so that the trials can take turns."""
    torch.set_num_threads(1)
    with hogwild.Reader(new_table(False), address, every=1e9) as reader:
        commands.send("ready")
        while commands.recv():
            reader.refresh()  # all that it has missed, before the trial
            commands.send("ready")
            pause = random.random()
            while not commands.poll(pause):
                reader.refresh()
                pause = 0.9
            commands.recv()


def push_rate(table: Any, optimizer: Any, hot_rows: int, seconds: float) -> tuple[float, float]:
    """Pushes a second, by the clock and by that less the time for which this thread waited for a core."""
    batches = torch.randint(ROWS, (hot_rows,))[torch.randint(hot_rows, (1000, 1000))]

    def waited() -> float:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9

    began, before, count = time.perf_counter(), waited(), 0
    while (took := time.perf_counter() - began) < seconds:
        step(table, optimizer, batches[count % len(batches)])
        count += 1
    return count / took, count / (took - waited() + before)


def slowdowns(trials: int) -> list[list[str]]:
    with serving("--bind", "127.0.0.1:*") as (address, _):
        table, optimizer = trained(False, address)
        pipes, theirs = zip(*(processes.Pipe() for _ in range(4)), strict=True)
        readers = [processes.Process(target=read, args=(address, each), daemon=True) for each in theirs]

        def tell(message: bool, waits: bool = False) -> None:
            for pipe in pipes:
                pipe.send(message)
            assert not waits or all(pipe.poll(300) and pipe.recv() for pipe in pipes)

        for reader, pipe in zip(readers, pipes, strict=True):
            reader.start()
            assert pipe.poll(300) and pipe.recv()
        rows = []
        for hot_rows in (10_000, 200_000):
            ratios = []
            for _ in range(trials):
                alone = push_rate(table, optimizer, hot_rows, 2)
                tell(True, waits=True)
                ratios.append(np.divide(push_rate(table, optimizer, hot_rows, 2), alone))
                tell(True)
                time.sleep(0.5)
            rows.append([f"{hot_rows:,}", *(f"{each:.3f}" for each in np.median(ratios, axis=0))])
        tell(False)
        optimizer.close()
    return rows


def marking(keyed: bool, ids_a_step: int) -> str:
    """A step's time, over that with this worker's marks turned off. The two take turns."""
    with serving("--bind", "127.0.0.1:*") as (address, _):
        table, optimizer = trained(keyed, address)
        with optimizer:
            descriptor = optimizer._session.client.shards[0].transport._slot.model.addresses[0]
            marks_at, seconds = descriptor[layout.MARKS_AT], list[float]()
            for turn in range(4000):
                ids, descriptor[layout.MARKS_AT] = torch.randint(ROWS, (ids_a_step,)), marks_at * (turn % 2)
                began = time.perf_counter()
                step(table, optimizer, ids)
                seconds.append(time.perf_counter() - began)
    return f"{statistics.median(seconds[1::2]) / statistics.median(seconds[::2]):.3f}"


def saves(rows_a_second: int, seconds: float) -> list[str]:
    """A lost machine costs the pushes since the newest checkpoint began."""
    with tempfile.TemporaryDirectory() as folder, serving("--bind", "127.0.0.1:*", "--dir", folder) as (address, _):
        table, optimizer = trained(False, address)
        with optimizer:
            for _ in range(2):  # a run's first two saves are whole
                began = time.perf_counter()
                optimizer.checkpoint()
                whole = time.perf_counter() - began
            catalog, pushed_at, losses, busy = Catalog(Path(folder)), {optimizer.version: time.perf_counter()}, [], []
            began = time.perf_counter()
            while time.perf_counter() - began < seconds:
                step(table, optimizer, torch.randint(ROWS, (rows_a_second // 100,)))
                pushed_at[optimizer.version] = now = time.perf_counter()
                losses += [now - pushed_at[each.version] for each in catalog.refresh().newest_models()]
                busy.append(Path(folder, "checkpoints", "unfinished").exists())
                time.sleep(max(began + len(busy) / 100 - time.perf_counter(), 0))
            assert not status(address)["servers"][0]["checkpoint_error"]
            files = {each.stat().st_ino: each.stat().st_size for each in Path(folder).rglob("*.safetensors")}
    figures = duration(statistics.mean(losses)), duration(max(losses)), f"{statistics.mean(busy):.1%}"
    return [f"{rows_a_second:,}", duration(whole), *figures, f"{sum(files.values()) / (8 * ROWS * COLUMNS):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["freshness", "slowdown", "marks", "saves"])
    parser.add_argument("--changes", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=150, help="of training beside automatic saves")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if "freshness" in args.parts:
        rows = [["keyed" if keyed else "fixed", *freshness(keyed, args.changes)] for keyed in (False, True)]
        print_table(["table", "most bytes", "median delay", "99th percentile"], rows)
    if "slowdown" in args.parts:
        print_table(["rows in use", "rate, over that with no reader", "less waits for a core"], slowdowns(9))
    if "marks" in args.parts:
        rows = [[f"{ids:,}", marking(False, ids), marking(True, ids)] for ids in (1000, 10_000)]
        print_table(["ids a step", "fixed", "keyed"], rows)
    if "saves" in args.parts:
        header = ["rows a second", "a whole save", "mean loss", "greatest loss", "time in saves", "disk, in models"]
        print_table(header, [saves(each, args.seconds) for each in (2000, 10_000, 30_000, 100_000, 500_000)])


if __name__ == "__main__":
    main()
