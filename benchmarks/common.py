"""The models, the clock and the table format that the benchmarks share."""

import contextlib
import importlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))  # for its network namespaces

LAYERS = {
    "tiny": [(4, 128), (128, 128), (128, 2)],  # 17k parameters in 6 tensors
    "mid": [(408, 408)] * 6,  # 1M in 12
    "large": [(559, 559)] * 80,  # 25M in 160
    "huge": [(1767, 1767)] * 80,  # 250M in 160
}


# 26M parameters in 161 tensors, with 159 buffers; and 82M in 76. A step's time does not depend on their values.
ARCHITECTURES = {
    "ResNet-50": lambda hub: hub.ResNetForImageClassification(hub.ResNetConfig(num_labels=1000)),
    "distilgpt2": lambda hub: hub.GPT2LMHeadModel(hub.GPT2Config(n_layer=6)),
}


def make_model(size: str) -> nn.Module:
    torch.manual_seed(0)
    if size in ARCHITECTURES:
        return ARCHITECTURES[size](importlib.import_module("transformers"))
    return nn.Sequential(*(nn.Linear(*layer) for layer in LAYERS[size]))


def time_steps(model: nn.Module, step: Callable[[], Any], count: int) -> list[float]:
    """Seconds for each call of `step`, with gradients in fresh tensors as autograd leaves them.

    Every buffer changes before each step, as BatchNorm's do.
    """
    torch.manual_seed(1)
    parameters, buffers = list(model.parameters()), list(model.buffers())
    noise, seconds = [torch.randn_like(parameter) for parameter in parameters], []
    for number in range(count):
        model.zero_grad()
        for parameter, values in zip(parameters, noise, strict=True):
            parameter.grad = values * (number % 5 - 1.5)
        for buffer in buffers:
            buffer.add_(1)
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.2f} s"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def memory(pid: int | str, field: str = "VmRSS") -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


@contextlib.contextmanager
def serving(*flags: object, prefix: Sequence[str] = ()) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    unsaved = [] if "--dir" in flags else ["--dir", scratch.name, "--scratch", scratch.name]
    command = [*prefix, sys.executable, "-m", "hogwild", "serve", *unsaved, *map(str, flags)]
    with scratch, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1], server
        finally:
            server.terminate()


def in_processes(count: int, work: Callable[[int, Any], Any]) -> list[Any]:
    """Forks `work(rank, barrier)`. The caller must not have used torch's threads, which a fork would hang on."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count, timeout=600), context.Queue()
    processes = [
        context.Process(target=lambda rank=rank: results.put((rank, work(rank, barrier))), daemon=True)
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    found = dict(results.get(timeout=900) for _ in processes)
    for process in processes:
        process.join()
    return [found[rank] for rank in range(count)]
