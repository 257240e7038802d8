"""Accuracy with 64 workers, on a budget that is long enough for them, beside DDP at its best rate.

It takes about 40 minutes on two cores. With --results it can be stopped, and goes on from there.
"""

import argparse
from pathlib import Path

import staleness_runs as runs
import tasks
import torch
from common import print_table
from staleness import SEEDS, Case, Results, mean_score, shown, title

WORKERS, TIMES = 64, (1, 2, 4, 8)
GRADIENTS = {"digits": 12_800, "Fashion-MNIST": 24_000, "Shakespeare": 12_000}


def row(results: Results, case: Case) -> list[str]:
    def ddp(times: int, seeds: range = SEEDS) -> float:
        return mean_score([results.get(runs.in_one_process, case, seed, WORKERS, times) for seed in seeds])

    best = max(TIMES, key=lambda times: torch.tensor(case[0].sign * ddp(times, SEEDS[:1])).nan_to_num(-1e9).item())
    ours = mean_score(results.ours(case, WORKERS, "auto"))
    return [title(case), f"{case[0].gradients:,}", shown(case, ours), f"{shown(case, ddp(best))} at {best}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument(
        "--results", type=Path, help="a JSON file that keeps each finished run, for this benchmark alone"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [tasks.small_digits()]
    chosen += [tasks.fashion(args.fashion)] if args.fashion else []
    chosen += [tasks.Shakespeare(args.shakespeare)] if args.shakespeare else []
    for task in chosen:
        task.gradients = GRADIENTS[task.name]
    results = Results(args.results)
    rows = [row(results, (task, rule)) for task in chosen for rule in task.rules]
    print_table(["", "gradients", "`auto`", "DDP"], rows)


if __name__ == "__main__":
    main()
