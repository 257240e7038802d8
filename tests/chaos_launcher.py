"""Kills, pauses and signals `hogwild run` itself, starts it again on its folder, and checks it against a ledger.

Each of two workers adds 1 a push to a tensor of its own, and a byte to its ledger once the push is acknowledged.
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from support import HOGWILD, exported, wait_until

import hogwild

WORKERS = 2


def work(folder):
    model = torch.nn.ParameterList(torch.zeros(1_000_000) for _ in range(WORKERS))
    optimizer = hogwild.SGD(model, lr=1, staleness="plain")
    with optimizer, open(folder / f"ledger-{hogwild.rank()}", "ab", 0) as ledger:
        model[hogwild.rank()].grad = torch.full((1_000_000,), -1.0)
        while True:
            optimizer.step()
            ledger.write(b".")


def run(folder, memory, rounds, chance):
    ledgers, unacknowledged = [folder / f"ledger-{rank}" for rank in range(WORKERS)], [0] * WORKERS
    for ledger in ledgers:
        ledger.touch()

    def wait_for_steps():
        for ledger in ledgers:
            before = ledger.stat().st_size
            wait_until(lambda: ledger.stat().st_size > before, 180)  # noqa: B023

    for number in range(rounds):
        command = [*HOGWILD, "run", "-n", str(WORKERS), "--dir", folder / "run", __file__, "--work", folder]
        launcher = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_for_steps()
            launcher.send_signal(signal.SIGSTOP)
            wait_for_steps()
            launcher.send_signal(signal.SIGCONT)
            time.sleep(chance.uniform(0, 0.1))
            launcher.send_signal([signal.SIGKILL, signal.SIGINT, signal.SIGTERM][number % 3])
            launcher.wait(120)
        finally:
            launcher.kill()
        wait_until(lambda: not os.listdir(memory))
        for rank, weights in enumerate(exported(folder / "run").values()):
            (applied,) = weights.unique().tolist()
            surplus = applied - ledgers[rank].stat().st_size
            assert surplus - unacknowledged[rank] in (0, 1), f"worker {rank}, round {number}: {surplus} too many"
            unacknowledged[rank] = surplus
    return sum(ledger.stat().st_size for ledger in ledgers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on that it ignores it
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ["HOGWILD_SHM_DIR"] = memory
        print(f"passed: {run(Path(folder), memory, args.rounds, random.Random(0))} pushes acknowledged")


if __name__ == "__main__":
    main()
