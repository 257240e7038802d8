"""The steps that A3C needs to reach a task's target, by the number of workers and the staleness policy.

The workers are forked. Started afresh on a few cores, the first could solve the task before the last had joined.
"""

import argparse
import warnings
from statistics import mean
from typing import Any

import torch
from common import in_processes, print_table

import hogwild
from hogwild.worker.a3c.settings import resolve
from hogwild.worker.a3c.tally import SOLVED_NOTE
from hogwild.worker.a3c.training import work
from hogwild.worker.client.queries import status

CASES = [(workers, policy) for workers in (2, 16) for policy in ("plain", "auto")]


def steps_to_solve(**given: Any) -> tuple[int, bool]:
    """The steps made, and whether they reached the target."""
    settings = resolve(given)

    def train(rank: int, barrier: Any) -> None:
        warnings.simplefilter("ignore")
        barrier.wait()
        work(settings, server.address)

    with hogwild.Server() as server:
        in_processes(settings.workers, train)
        seen = status(server.address)["models"][settings.name]
    return seen["counters"]["steps"], bool(seen["notes"][SOLVED_NOTE])


def cell(runs: list[tuple[int, bool]]) -> str:
    steps, unsolved = [count / 1000 for count, _ in runs], sum(not solved for _, solved in runs)
    return f"{mean(steps):.0f} ({min(steps):.0f} to {max(steps):.0f})" + bool(unsolved) * f", {unsolved} unsolved"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process

    def measured(env: str, workers: int, policy: str) -> str:
        return cell([steps_to_solve(env=env, workers=workers, staleness=policy, seed=n) for n in range(args.seeds)])

    rows = ([env, *(measured(env, *case) for case in CASES)] for env in args.envs)
    print_table(["thousands of steps", *(f"{workers}, `{policy}`" for workers, policy in CASES)], rows)


if __name__ == "__main__":
    main()
