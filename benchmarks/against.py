"""This checkout's time over another's, for a bare step and for a whole job. Run it before and after a change.

A machine's speed drifts, so the two take turns in short bursts, and each figure is the median of the bursts' ratios.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import IO

import torch
from common import ROOT, duration, make_model, print_table, time_steps

import hogwild

STEPS_A_BURST = {"tiny": 200, "mid": 30, "large": 5}
WARM_UP_BURSTS = 3


def serve_bursts(size: str, threads: int) -> None:
    """Times a burst of steps for each line of input."""
    torch.set_num_threads(threads)
    with hogwild.Server() as server, hogwild.Adam(model := make_model(size), address=server.address) as optimizer:
        for _ in sys.stdin:
            print(median(time_steps(model, optimizer.step, STEPS_A_BURST[size])[1:]), flush=True)


@contextlib.contextmanager
def bursts_of(checkout: Path, size: str, threads: int) -> Iterator[tuple[IO[str], IO[str]]]:
    command = [sys.executable, __file__, str(checkout), "--serve", size, str(threads)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdin and process.stdout
        yield process.stdin, process.stdout


def step_times(checkouts: list[Path], size: str, threads: int, bursts: int) -> list[list[float]]:
    times: list[list[float]] = []
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(bursts_of(checkout, size, threads)) for checkout in checkouts]
        for _ in range(WARM_UP_BURSTS + bursts):
            times.append([])
            for requests, replies in pipes:
                time.sleep(0.02)  # until the other's threads have stopped spinning
                print(file=requests, flush=True)
                times[-1].append(float(replies.readline()))
    return times[WARM_UP_BURSTS:]


def job_times(checkout: Path, data: Path) -> tuple[float, float]:
    """The seconds of training, and of the whole command, for the job of whole_job.py."""
    with tempfile.TemporaryDirectory() as folder:
        script = [
            str(ROOT / "benchmarks/whole_job.py"),
            str(data),
            "--epochs=2",
            f"--into={folder}",
            "--transport=auto",
        ]
        command = [sys.executable, "-P", "-m", "hogwild", "run", "-n", "2", "--dir", f"{folder}/run", *script]
        began = time.monotonic()
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, check=True)
        seconds = time.monotonic() - began
        results = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return max(ended for ended, _, _ in results) - min(start for _, start, _ in results), seconds


def row(name: str, pairs: list[list[float]]) -> list[str]:
    ours, theirs = (median(column) for column in zip(*pairs, strict=True))
    return [name, duration(ours), duration(theirs), f"{median(a / b for a, b in pairs):.2f}×"]


def compare(other: Path, data: Path | None, sizes: list[str], rounds: int) -> None:
    checkouts, rows = [ROOT.resolve(), other.resolve()], []
    for size in sizes:
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            rows.append(row(f"a step, {size}, {threads} thread(s)", step_times(checkouts, size, threads, 2 * rounds)))
    if data:
        jobs = [[job_times(checkout, data) for checkout in checkouts] for _ in range(1 + rounds)][1:]
        for number, name in enumerate(("two workers, training", "two workers, the whole command")):
            rows.append(row(name, [[times[number] for times in pair] for pair in jobs]))
    print_table(["", "this checkout", "the other", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout of hogwild, as from `git worktree add`")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST, for the whole job")
    parser.add_argument("--sizes", nargs="*", default=list(STEPS_A_BURST), choices=list(STEPS_A_BURST))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_bursts(args.serve[0], int(args.serve[1]))
    else:
        compare(args.other, args.fashion, args.sizes, args.rounds)
