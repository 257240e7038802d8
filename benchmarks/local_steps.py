"""LocalSteps beside DistributedDataParallel and torchft's LocalSGD and DiLoCo, on the GPT of examples/gpt.py.

Each of four workers has a network namespace and a 50 Mbit/s link. The server, like torchft's lighthouse, has one such
link for all four. Steps are padded to a fixed time, and clocks and counters start once the workers are connected.
It needs root, and takes about 18 minutes on two cores. With --results it can be stopped, and goes on from there.
"""

import argparse
import json
import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from a3c_common import IMAGES, OURS, PEER, new_figure
from common import print_table
from local_steps_runs import MEGABITS, STEP_SECONDS, Point, Run, Setup, runner
from local_steps_task import EVERY, GRADIENTS, SLOWER, WORKERS, Settings, Text

# From local_steps_tuning.py.
TUNED = {
    "DDP": Settings(0.003),
    "LocalSGD": Settings(0.004),
    "DiLoCo": Settings(0.003, 0.7, 0.5),
    "LocalSteps": Settings(0.004),
}
RUN_ON = 1.5  # times the gradients, for LocalSteps in a race: it may need more than torchft to reach torchft's loss
COLOURS = {"DDP": "grey", "LocalSGD": "#b5482a", "DiLoCo": PEER, "LocalSteps": OURS}

Curve = list[Point]


def title(setup: Setup) -> str:
    name = f"torchft {setup.method}" if setup.method in ("LocalSGD", "DiLoCo") else setup.method
    notes = [setup.compress, setup.overlap and "overlap", setup.workers < WORKERS and "without the slow worker"]
    return ", ".join([name, *(note for note in notes if note)])


def at(curve: Curve, gradients: float) -> Point:
    counts, seconds, losses = zip(*curve, strict=True)
    return Point(gradients, float(np.interp(gradients, counts, seconds)), float(np.interp(gradients, counts, losses)))


def first_at(curve: Curve, goal: float) -> Point | None:
    for before, after in pairwise([curve[0], *curve]):
        if after.loss <= goal:
            short = (goal - after.loss) / (before.loss - after.loss) if before.loss > goal else 0
            return at(curve, after.gradients - short * (after.gradients - before.gradients))
    return None


def with_error(differences: list[float]) -> str:
    error = stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else math.nan
    return f"{mean(differences):+.3f} ± {error:.3f}"


class Results:
    def __init__(self, text: Text, path: Path | None, gradients: int, seeds: int) -> None:
        self._run, self._path, self.gradients, self.seeds = runner(text), path, gradients, range(seeds)
        self._known = json.loads(path.read_text()) if path and path.exists() else {}
        self.ddp, self.local_sgd, self.diloco, ours = (Setup(*each, gradients) for each in TUNED.items())
        self.float32 = replace(ours, in_turn=True)
        self.int8 = replace(self.float32, compress="int8")
        self.raced = replace(ours, compress="int8", overlap=True, gradients=round(RUN_ON * gradients))
        self.setups = [self.ddp, self.local_sgd, self.diloco, self.float32, self.int8, self.raced]

    def run(self, setup: Setup, seed: int = 0) -> Run:
        if (key := f"{setup} {seed}") not in self._known:
            self._known[key] = self._run(setup, seed)
            if self._path:
                self._path.write_text(json.dumps(self._known))
        curve, *rest = self._known[key]
        return Run([Point(*point) for point in curve], *rest)

    def curves(self, setup: Setup) -> list[Curve]:
        """One for each seed."""
        if setup.method == "LocalSteps":
            return [self.run(setup, seed).curve for seed in self.seeds]
        # A synchronous method's losses do not depend on its pace, nor its pace on the seed, so one timed run is enough.
        timed = self.run(setup).curve
        quick = replace(setup, slow=False, timed=False)
        others = (self.run(quick, seed).curve for seed in self.seeds[1:])
        return [timed, *([a._replace(loss=b.loss) for a, b in zip(timed, each, strict=True)] for each in others)]

    def mean_curve(self, setup: Setup) -> Curve:
        curves = self.curves(setup)
        points = ([at(curve, point.gradients) for curve in curves] for point in curves[0])
        return [Point(*map(mean, zip(*each, strict=True))) for each in points]

    def losses(self, setup: Setup) -> list[float]:
        return [at(curve, self.gradients).loss for curve in self.curves(setup)]

    @property
    def torchft(self) -> Setup:
        """The better of its two."""
        return min(self.local_sgd, self.diloco, key=lambda setup: mean(self.losses(setup)))

    @property
    def goal(self) -> float:
        return mean(self.losses(self.torchft))

    def races(self) -> dict[str, list[Setup]]:
        """The first of each is the one to beat."""
        slow = [replace(self.torchft, slow=True), replace(self.torchft, workers=WORKERS - 1)]
        return {
            "equal workers": [self.ddp, self.local_sgd, self.diloco, self.raced],
            f"one worker {SLOWER} times slower": [*slow, replace(self.raced, slow=True)],
        }


def print_bytes(results: Results) -> None:
    """A worker's link carries what it sends and receives. The network's count has each byte once, whoever sent it."""
    ddp, rows = results.run(results.ddp), []
    for setup in results.setups:
        run = results.run(setup)
        link, network = f"{ddp.link_bytes / run.link_bytes:.1f}", f"{ddp.network_bytes / run.network_bytes:.1f}"
        rows.append([title(setup), f"{run.link_bytes:,.0f}", link, f"{run.network_bytes:,.0f}", network])
    print_table(["bytes a gradient", "on a worker's link", "times fewer", "in the whole network", "times fewer"], rows)


def print_losses(results: Results) -> None:
    rows, best = [], results.losses(results.torchft)
    for setup in results.setups:
        losses = results.losses(setup)
        gap = with_error([loss - theirs for loss, theirs in zip(losses, best, strict=True)])
        rows.append([title(setup), f"{mean(losses):.3f}", ", ".join(f"{loss:.3f}" for loss in losses), gap])
    header = [f"after {results.gradients:,} gradients", "held-out loss", "by seed"]
    print_table([*header, f"less {results.torchft.method}'s, ± standard error"], rows)


def print_int8(results: Results) -> None:
    """Runs with one seed share their first weights, batches and order of pushes, so that a seed's luck cancels."""
    pairs = list(zip(results.curves(results.int8), results.curves(results.float32), strict=True))
    spans = {"at the end": [1.0], "over the last quarter": list(np.linspace(0.75, 1, 9))}
    rows = []
    for name, shares in spans.items():
        counts = [share * results.gradients for share in shares]
        costs = [mean(at(int8, count).loss - at(float32, count).loss for count in counts) for int8, float32 in pairs]
        rows.append([name, with_error(costs), ", ".join(f"{cost:+.3f}" for cost in costs)])
    print_table(["int8's loss less float32's", "mean ± standard error", "by seed"], rows)


def print_races(results: Results) -> None:
    """To the loss that the better of torchft's two ends with, on the mean curve of the seeds."""
    for name, setups in results.races().items():
        curves = [results.mean_curve(setup) for setup in setups]
        reached = [first_at(curve, results.goal + 1e-9) for curve in curves]  # means in another order round otherwise
        rows = []
        for setup, curve, point in zip(setups, curves, reached, strict=True):
            if point is None:
                rows.append([title(setup), f"over {curve[-1].gradients:,.0f}", f"over {curve[-1].seconds:.1f}", ""])
            else:
                ratio = f"{reached[0].seconds / point.seconds:.2f}" if reached[0] else ""
                rows.append([title(setup), f"{point.gradients:,.0f}", f"{point.seconds:.1f}", ratio])
        print_table([f"to a loss of {results.goal:.3f}, {name}", "gradients", "seconds", "times as soon"], rows)


def print_waiting(results: Results) -> None:
    """Of the worker that waited most. Steps that overran show a machine too busy for the times to be trusted."""
    rows = []
    for setup in [*results.setups, replace(results.raced, compress=None, gradients=results.gradients // 2)]:
        run = results.run(setup)
        waited = f"{run.waited:.1%}" if setup.method == "LocalSteps" else ""
        rows.append([title(setup), f"{run.waiting:.1%}", waited, f"{run.overran:.1%}"])
    print_table(["share of a worker's time", "not computing", "`waited`", "steps that overran"], rows)


def plot(results: Results, path: Path) -> None:
    figure, panels = new_figure(2)
    figure.set_figwidth(10)
    for panel, (name, setups) in zip(panels, results.races().items(), strict=True):
        for setup in setups:
            _, seconds, losses = zip(*results.mean_curve(setup), strict=True)
            style = "-" if setup.workers == WORKERS else ":"
            panel.plot(seconds, losses, style, color=COLOURS[setup.method], label=title(setup))
        panel.axhline(results.goal, color="grey", linestyle="--", linewidth=1)
        panel.set(title=f"{MEGABITS} Mbit/s, {name}", xlabel="seconds", ylabel="held-out loss", xlim=(0, None))
        panel.legend()
    figure.savefig(path)


def main() -> None:
    parts = {
        "bytes": print_bytes,
        "loss": print_losses,
        "int8": print_int8,
        "time": print_races,
        "waiting": print_waiting,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each finished run")
    parser.add_argument("--gradients", type=int, default=GRADIENTS, help="in a run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    parser.add_argument("--image", type=Path, default=IMAGES / "local-steps.png", help="where `time` draws its plot")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    results = Results(Text(args.text), args.results, args.gradients, args.seeds)
    print(
        f"{WORKERS} workers, {EVERY} steps a round, {STEP_SECONDS * 1e3:g} ms a step, {MEGABITS} Mbit/s\n", flush=True
    )
    for name in args.parts or parts:
        parts[name](results)
        if name == "time":
            plot(results, args.image)


if __name__ == "__main__":
    main()
