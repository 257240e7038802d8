"""How long a first start compiles, and how soon a killed server applies a push again. Part of `make bench`.

Given other checkouts, it only compares their `hogwild run` with this one's.
"""

import argparse
import compileall
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from common import ROOT, duration, make_model, print_table, serving

import hogwild

SCRIPT = """if True:
    import time, hogwild, torch
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    began = time.monotonic()
    with hogwild.Server() as server, hogwild.Adam(model, address=server.address, {}) as optimizer:
        optimizer.step()
        print(time.monotonic() - began)
"""
RUN_SCRIPT = """
import time, hogwild, torch
model = torch.nn.Linear(2, 1)
time.sleep({loading})
optimizer = {optimizer}(model.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()
print("stepped at", time.monotonic())
"""
RUNS = {
    "named": RUN_SCRIPT.format(loading=0, optimizer="hogwild.Adam"),
    "unnamed": RUN_SCRIPT.format(loading=0, optimizer="getattr(hogwild, 'Adam')"),
    "loading": RUN_SCRIPT.format(loading=5, optimizer="hogwild.Adam"),
}


def seconds_to_first_step(checkout: Path, script: Path, cache: Path) -> float:
    """From starting `hogwild run -n 2` until either worker has taken a step."""
    command = [sys.executable, "-P", "-m", "hogwild", "run", "-n", "2", "--dir", tempfile.mkdtemp(dir=script.parent)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": str(cache)}
    began = time.monotonic()
    run = subprocess.run([*command, script], env=environment, capture_output=True, text=True, check=True, timeout=300)
    return min(float(line.split()[-1]) for line in run.stdout.splitlines() if "stepped at" in line) - began


def cold_and_warm(checkout: Path, source: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(source)
        return [seconds_to_first_step(checkout, script, Path(folder, "cache")) for _ in range(2)]


def runs(script: str, checkouts: list[Path], rounds: int) -> Iterator[list[str]]:
    """The checkouts take turns, since a machine's speed drifts."""
    times = [[cold_and_warm(checkout, RUNS[script]) for checkout in checkouts] for _ in range(rounds)]
    for number, checkout in enumerate(checkouts):
        cold, warm = zip(*(each[number] for each in times), strict=True)
        ratio = median(each[0][0] / each[number][0] for each in times)
        spread = f"{duration(min(cold))} to {duration(max(cold))}"
        yield [script, checkout.name, duration(median(cold)), spread, f"{ratio:.2f}", duration(median(warm))]


def first_start(keywords: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", SCRIPT.format(keywords)], os.environ | {"NUMBA_CACHE_DIR": cache}
        runs = [subprocess.run(command, env=environment, capture_output=True, check=True) for _ in range(2)]
    return [f"`{keywords}`" if keywords else "none", *(duration(float(run.stdout)) for run in runs)]


def restart(label: str, table_rows: int) -> list[str]:
    model = torch.nn.Sequential(make_model("tiny"), hogwild.Embedding(table_rows, 1000, std=0))
    for parameter in model[0].parameters():
        parameter.grad = torch.ones_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        flags, seconds = ("--bind", f"ipc://{folder}/socket", "--dir", folder, "--scratch", folder), []
        for attempt in range(8):
            began = time.monotonic()
            with serving(*flags, "--checkpoint-every", 0) as (address, server):
                if not attempt:
                    optimizer = hogwild.Adam(model, address=address, transport="wire")
                optimizer.step()
                seconds.append(time.monotonic() - began)
                assert optimizer.version == attempt + 1
                optimizer.close() if attempt == 7 else server.kill()
    return [label, duration(median(seconds[1:])), duration(max(seconds[1:]))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", type=Path, nargs="*", help="other checkouts of hogwild, as from `git worktree add`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--script", choices=RUNS, help="only the one that names its optimizer, does not, or loads data")
    args = parser.parse_args()
    checkouts = [each.resolve() for each in (ROOT, *args.others)]
    for checkout, part in itertools.product(checkouts, ("hogwild", "engine", "protocol", "server", "worker")):
        compileall.compile_dir(checkout / part, quiet=1)  # as pip does
    print_table(
        ["script", "checkout", "nothing compiled, median", "range", "the first checkout's over this", "from then on"],
        (row for script in ([args.script] if args.script else RUNS) for row in runs(script, checkouts, args.rounds)),
    )
    if not args.others:
        cases = "", 'staleness="plain"', 'transport="wire"'
        print_table(["keywords", "to the first step, with nothing compiled", "from then on"], map(first_start, cases))
        print_table(
            ["parameters", "from the restart to the next step, median", "slowest"],
            [restart("17k", 1), restart("250M", 250_000)],
        )
