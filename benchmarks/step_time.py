"""The time of one Adam step, from gradients ready to new weights in the worker, beside the peers. `make bench`.

Contenders take turns, round after round, each in fresh processes so that none idles beside another. Each runs
with one torch thread and with all, and counts with whichever suits it.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from common import ARCHITECTURES, ROOT, duration, make_model, print_table, time_steps
from contenders import CONTENDERS

STEPS = {"tiny": 1000, "mid": 120, "large": 18, "ResNet-50": 18, "distilgpt2": 15}
WARM_UP_STEPS = 10  # or the first quarter, if that is more
COMPARISONS = [
    ("default", ("Ray actor", "torch RPC")),
    ("wire", ("torch RPC, TCP only",)),
    ("wire, secret on", ("torch RPC, TCP only",)),
    ("direct", ("shared tensors, fused Adam",)),
]
COMPARED = {name for ours, peers in COMPARISONS for name in (ours, *peers)}
THREADS = sorted({1, len(os.sched_getaffinity(0))})

Times = dict[tuple[str, str], list[float]]  # by contender and size, a median for each round


def sizes_for(name: str, sizes: list[str]) -> list[str]:
    """The real architectures take minutes, so they go only to the contenders whose ratios are given."""
    return [size for size in sizes if size not in ARCHITECTURES or name in COMPARED]


def measure(name: str, sizes: list[str], file: Path) -> None:
    results = {}
    with CONTENDERS[name]() as make:
        for size in sizes_for(name, sizes):
            for threads in THREADS:
                torch.set_num_threads(threads)
                model = make_model(size)
                seconds = time_steps(model, make(model), STEPS[size])[max(STEPS[size] // 4, WARM_UP_STEPS) :]
                sample = torch.cat([parameter.detach().flatten()[::97] for parameter in model.parameters()])
                results[size, threads] = median(seconds), sample
    file.write_bytes(pickle.dumps(results))


def run_rounds(names: list[str], sizes: list[str], rounds: int) -> tuple[Times, Times]:
    """The times with each contender's better thread count, and with one thread."""
    times: dict[tuple[str, str, int], list[float]] = {}
    expected: dict[str, torch.Tensor] = {}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            with tempfile.NamedTemporaryFile() as file:
                subprocess.run(
                    [sys.executable, __file__, "--only", name, "--sizes", *sizes, "--into", file.name], check=True
                )
                results = pickle.load(file)
            for (size, threads), (seconds, sample) in results.items():
                times.setdefault((name, size, threads), []).append(seconds)
                if not name.startswith("floor"):
                    torch.testing.assert_close(sample, expected.setdefault(size, sample), rtol=0, atol=2e-5)
            print(
                f"round {number + 1}, {name}:",
                *(f"{s}/{t} {duration(r[0])}," for (s, t), r in results.items()),
                file=sys.stderr,
            )
    cases = [(name, size) for name in names for size in sizes_for(name, sizes)]
    best = {case: min((times[*case, threads] for threads in THREADS), key=median) for case in cases}
    return best, {case: times[*case, 1] for case in cases}


def report_times(times: Times, names: list[str], sizes: list[str]) -> None:
    def cell(rounds: list[float] | None) -> str:
        if not rounds:
            return ""
        return f"{duration(median(rounds))} ±{(max(rounds) - min(rounds)) / 2 / median(rounds):.0%}"

    print_table(["", *sizes], ([name, *(cell(times.get((name, size))) for size in sizes)] for name in names))


def report_ratios(times: Times, names: list[str], sizes: list[str]) -> None:
    rows = []
    for ours, peers in COMPARISONS:
        if {ours, *peers} <= set(names):
            rows.append([f"`{ours}`", " or ".join(peers)])
            for size in sizes:
                ratio = min(median(times[peer, size]) for peer in peers) / median(times[ours, size])
                rows[-1].append(f"{ratio:.2f}×")
    print_table(["ours", "against", *sizes], rows)


def draw(times: Times, names: list[str], sizes: list[str], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    colours = [
        "#bbbbbb" if "floor" in n else "#d95f02" if n.startswith(("default", "shm", "wire", "direct")) else "#4c78a8"
        for n in names
    ]
    for axes, size in zip(figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0], sizes, strict=True):
        middles = [median(times[name, size]) for name in names]
        bars = axes.barh(names, middles, color=colours)
        axes.bar_label(bars, [duration(seconds) for seconds in middles], padding=3, fontsize=8)
        axes.set(title=size, xticks=[], xlim=(0, 1.3 * max(middles)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("One Adam step (shorter is better; hogwild in orange)")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    parser.add_argument("--sizes", nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.into:
        measure(args.only[0], args.sizes, args.into)
    else:
        times, one_thread = run_rounds(args.only, args.sizes, args.rounds)
        report_times(times, args.only, args.sizes)
        report_ratios(times, args.only, args.sizes)
        print("With one torch thread each, as when every core has a worker:\n")
        report_ratios(one_thread, args.only, args.sizes)
        print("Every contender ended with the same weights.")
        if args.only == list(CONTENDERS) and args.sizes == list(STEPS):
            draw(
                times, args.only, [size for size in STEPS if size not in ARCHITECTURES], ROOT / "docs/img/step-time.png"
            )
