"""A whole job on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): plain torch beside `hogwild run -n 2`. `make bench`.

A 784-256-128-10 network takes batches of 32 under Adam. The contenders take turns, and each ends at the same count
of batches. Training is timed from when the first process begins it until the last has finished.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import duration, print_table
from torch import Tensor, nn

import hogwild

BATCH, WORKERS = 32, 2
PEERS = {"one process, fused Adam, one thread": 1, "one process, fused Adam, two threads": 2}
# Dead units' moments decay into denormals, which slow torch's Adam. Our kernels flush them, and torch can be told to.
FLUSHING = {f"{name}, `set_flush_denormal`": threads for name, threads in PEERS.items()}
OURS = {"two workers, every default": "auto", "two workers, `shm`": "shm"}


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = torch.tensor(np.frombuffer(images, np.uint8, offset=16)).view(-1, 784)
    return pixels.div(255), torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def train(data: Path, epochs: int, transport: str, flush: bool, results: Path) -> None:
    """With no transport, this is the script that a newcomer had."""
    torch.set_flush_denormal(flush)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    images, labels = read(data, "train")
    optimizer = (
        hogwild.Adam(model, transport=transport) if transport else torch.optim.Adam(model.parameters(), fused=True)
    )
    began = time.monotonic()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH)[hogwild.rank() :: hogwild.workers()]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    ended = time.monotonic()
    images, labels = read(data, "t10k")
    accuracy = model(images).argmax(1).eq(labels).float().mean().item()
    (results / f"{hogwild.rank()}.json").write_text(json.dumps([ended, began, accuracy]))


def run(name: str, data: Path, epochs: int) -> tuple[float, float, float]:
    """The seconds of training and of the whole command, and the final accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        script = [__file__, str(data), f"--epochs={epochs}", f"--into={folder}", f"--transport={OURS.get(name, '')}"]
        launcher = ["-m", "hogwild", "run", "-n", str(WORKERS), "--dir", f"{folder}/run"] if name in OURS else []
        script += ["--flush"] * (name in FLUSHING)
        threads = {} if name in OURS else {"OMP_NUM_THREADS": str((PEERS | FLUSHING)[name])}
        began = time.monotonic()
        subprocess.run([sys.executable, *launcher, *script], env=os.environ | threads, capture_output=True, check=True)
        seconds = time.monotonic() - began
        results = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    ended, _, accuracy = max(results)
    return ended - min(began for _, began, _ in results), seconds, accuracy


def compare(data: Path, epochs: int, rounds: int) -> None:
    names = [*PEERS, *FLUSHING, *OURS]
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            runs[name].append(run(name, data, epochs))
    middles = {name: [median(column) for column in zip(*runs[name], strict=True)] for name in names}

    rows = [[name, *map(duration, middles[name][:2]), f"{middles[name][2]:.1%}"] for name in names]
    print_table(["", "training", "the whole command", "test accuracy"], rows)
    ours = middles[next(iter(OURS))]
    rows = [[peer, *(f"{middles[peer][n] / ours[n]:.2f}×" for n in range(2))] for peer in (*PEERS, *FLUSHING)]
    print_table(["its time over ours, with every default", "training", "the whole command"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of its four .gz files, as in Debian's dataset-fashion-mnist"
    )
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transport", help=argparse.SUPPRESS)
    parser.add_argument("--flush", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{args.data} does not hold Fashion-MNIST; install dataset-fashion-mnist, or set FASHION_MNIST")
    if args.into:
        train(args.data, args.epochs, args.transport, args.flush, args.into)
    else:
        compare(args.data, args.epochs, args.rounds)
