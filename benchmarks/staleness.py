"""Accuracy with many workers, beside one worker and beside DistributedDataParallel, and the time to reach it.

It takes up to two hours on two cores. With --results it can be stopped, and goes on from there.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import staleness_runs as runs
import tasks
import torch
from a3c_common import IMAGES, OURS, PEER, new_figure
from common import print_table
from staleness_runs import Run
from tasks import Task

SEEDS, MANY, TIMES = range(3), 16, (1, 2, 4, 8)
TIMED_ROUNDS = 20
ROWS = [(1, "auto"), (4, "auto"), (MANY, "auto"), (64, "auto"), (4, "plain"), (MANY, "plain")]
OTHER_POLICIES = ["scale", "drop:32", "bound:2"]  # on the first task only

Case = tuple[Task, str]  # with its rule


class Results:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._known: dict[str, Any] = json.loads(path.read_text()) if path and path.exists() else {}

    def get(self, run: Callable[..., Run], case: Case, *arguments: object) -> Run:
        key = " ".join(map(str, (run.__name__, case[0].name, case[1], *arguments)))
        if key not in self._known:
            self._known[key] = run(*case, *arguments)
            if self._path:
                self._path.write_text(json.dumps(self._known))
        return Run(*self._known[key])

    def ours(self, case: Case, workers: int, policy: str) -> list[Run]:
        curve = (workers, policy) == (MANY, "auto")
        return [self.get(runs.asynchronous, case, seed, workers, policy, curve) for seed in SEEDS]

    def ddp(self, case: Case, times: int) -> list[Run]:
        return [self.get(runs.synchronous, case, seed, MANY, times) for seed in SEEDS]

    def best_times(self, case: Case) -> int:
        def merit(times: int) -> float:
            return -math.inf if math.isnan(score := mean_score(self.ddp(case, times))) else case[0].sign * score

        return max(TIMES, key=merit)

    def ddp_seconds(self, case: Case) -> float:
        """For a whole run with the sleeps. Every round waits for the straggler, so a few tell the time of all."""
        timed = self.get(runs.synchronous, case, 0, MANY, 1, TIMED_ROUNDS)
        return timed.seconds / TIMED_ROUNDS * (case[0].gradients // MANY)


def mean_score(results: list[Run]) -> float:
    return mean(run.score for run in results)


def title(case: Case) -> str:
    return f"{case[0].name}, {case[1]}"


def shown(case: Case, score: float) -> str:
    return "diverged" if math.isnan(score) else f"{score:.1f}" if case[0].sign > 0 else f"{score:.3f}"


def print_scores(results: Results, cases: list[Case]) -> None:
    rows = []
    for workers, policy in ROWS:
        scores = (shown(case, mean_score(results.ours(case, workers, policy))) for case in cases)
        rows.append([f"{workers}, `{policy}`" if workers > 1 else "1", *scores])
    best = ((case, results.best_times(case)) for case in cases)
    rows.append([f"{MANY}, DDP", *(f"{shown(c, mean_score(results.ddp(c, times)))} at {times}×" for c, times in best)])
    print_table(["workers", *map(title, cases)], rows)


def print_policies(results: Results, cases: list[Case]) -> None:
    rows = []
    for policy in ["auto", "plain", *OTHER_POLICIES]:
        found = [results.ours(case, MANY, policy) for case in cases]
        scores = (shown(case, mean_score(each)) for case, each in zip(cases, found, strict=True))
        rows.append([f"`{policy}`", *scores, f"{mean(run.seconds for run in found[-1]):.1f}"])
    print_table(["policy", *map(title, cases), "seconds"], rows)


def mean_curve(results: list[Run]) -> list[tuple[float, float]]:
    points = zip(*(run.curve for run in results), strict=False)
    return [(mean(seconds for seconds, _ in each), mean(score for _, score in each)) for each in points]


def race(results: Results, cases: list[Case]) -> None:
    """To the best score that both mean curves reach."""
    figure, panels = new_figure(len(cases))
    rows = []
    for case, panel in zip(cases, panels, strict=True):
        sign, seconds = case[0].sign, results.ddp_seconds(case)
        ours, ddp = (
            mean_curve(results.ours(case, MANY, "auto")),
            mean_curve(results.ddp(case, results.best_times(case))),
        )
        ddp = [(seconds * number / runs.POINTS, score) for number, (_, score) in enumerate(ddp, 1)]
        goal = min(max(sign * score for _, score in curve) for curve in (ours, ddp))
        mine, theirs = (next(at for at, score in curve if sign * score >= goal) for curve in (ours, ddp))
        rows.append([title(case), shown(case, sign * goal), f"{mine:.1f}", f"{theirs:.1f}", f"{theirs / mine:.1f}"])
        for curve, colour, label in ((ours, OURS, 'staleness="auto"'), (ddp, PEER, "DDP, tuned")):
            panel.plot(*zip(*curve, strict=True), color=colour, label=label)
        panel.axhline(sign * goal, color="grey", linestyle="--", linewidth=1)
        panel.set(title=title(case), xlabel="seconds", ylabel=case[0].measure)
    panels[0].legend()
    figure.savefig(IMAGES / "staleness-time.png")
    print_table(["", "goal", "`auto`, s", "DDP, s", "ratio"], rows)


def plot_scores(results: Results, cases: list[Case]) -> None:
    figure, panels = new_figure(len(cases))
    for case, panel in zip(cases, panels, strict=True):
        for policy, colour in (("auto", OURS), ("plain", "grey")):
            counts = [1, *(workers for workers, each in ROWS[1:] if each == policy)]
            scores = [mean_score(results.ours(case, count, policy if count > 1 else "auto")) for count in counts]
            panel.plot(counts, scores, "o-", color=colour, label=policy)
        panel.plot(MANY, mean_score(results.ddp(case, results.best_times(case))), "x", color=PEER, label="DDP, tuned")
        panel.set_xscale("log", base=2)
        panel.set_xticks([1, 4, 16, 64], ["1", "4", "16", "64"])
        panel.set(title=title(case), xlabel="workers", ylabel=case[0].measure)
    panels[0].legend()
    figure.savefig(IMAGES / "staleness-workers.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each finished run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [tasks.small_digits()]
    chosen += [tasks.fashion(args.fashion)] if args.fashion else []
    chosen += [tasks.Shakespeare(args.shakespeare)] if args.shakespeare else []
    results, cases = Results(args.results), [(task, rule) for task in chosen for rule in task.rules]
    print_scores(results, cases)
    print_policies(results, [case for case in cases if case[0] is chosen[0]])
    plot_scores(results, cases)
    race(results, cases)


if __name__ == "__main__":
    main()
