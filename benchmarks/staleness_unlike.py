"""Accuracy when workers hold unlike data and some are slow, beside DDP and beside synchronous averaging.

It takes about 40 minutes on two cores. With --results it can be stopped, and goes on from there.
"""

import argparse
import contextlib
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import staleness_runs as runs
import tasks
import torch
from common import in_processes, print_table
from staleness import MANY, SEEDS, TIMES, Case, Results, mean_score, shown
from staleness_runs import Run, Worker, torch_optimizer
from staleness_splits import DirichletSplit
from tasks import Task
from torch import distributed

import hogwild

EVERY, LOCAL_TIMES = 25, (0.5, 1, 2, 4)


def own_steps(task: Task, rule: str, seed: int, is_level: bool, local_times: float = 0) -> Run:
    """Each worker makes as many steps as under DDP. With `local_times`, they are local steps at that times the rate."""

    def work(rank: int, barrier: Any) -> float:
        warnings.simplefilter("ignore")
        worker = Worker(task, seed, rank, MANY, sleeps=True)
        if local_times:
            optimizer = torch_optimizer(worker, rule, local_times)
            shared = hogwild.LocalSteps(worker.model, optimizer, EVERY, **at)
        else:
            optimizer = shared = getattr(hogwild, rule)(worker.model, **task.rules[rule], **at)
        shared.has_like_data = not is_level
        with shared, contextlib.suppress(hogwild.RejectedError):
            worker.start(barrier)
            for _ in range(task.gradients // MANY):
                worker.backward(worker.model)
                optimizer.step()
        return worker.seconds

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process
    with hogwild.Server() as server:
        at = {"address": server.address, "name": secrets.token_hex(4)}
        seconds = max(in_processes(MANY, work))
        hogwild.pull(model := task.model(), **at)
    return Run(task.score(model), seconds, [])


def averaging(task: Task, rule: str, seed: int, times: float) -> Run:
    """Synchronous local SGD. Sleeps would not change its result."""

    def work(rank: int, barrier: Any) -> Run:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=MANY)
        worker = Worker(task, seed, rank, MANY, sleeps=False)
        optimizer = torch_optimizer(worker, rule, times)
        worker.start(barrier)
        for done in range(1, 1 + task.gradients // MANY):
            worker.backward(worker.model)
            optimizer.step()
            for parameter in worker.model.parameters() if done % EVERY == 0 else ():
                distributed.all_reduce(parameter.data.div_(MANY))
        barrier.wait()
        return Run(task.score(worker.model) if rank == 0 else 0.0, worker.seconds, [])

    torch.optim.SGD([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as folder:
        result: Run = in_processes(MANY, work)[0]
    return result


def column(results: Results, case: Case) -> dict[str, str]:
    def score(run: Callable[..., Run], *arguments: object) -> float:
        return mean_score([results.get(run, case, seed, *arguments) for seed in SEEDS])

    times = max(TIMES, key=lambda each: score(runs.in_one_process, MANY, each))
    local_times = max(LOCAL_TIMES, key=lambda each: score(averaging, each))
    return {
        "DDP": f"{shown(case, score(runs.synchronous, MANY, times))} at {times}×",
        "DDP's steps, in one process": f"{shown(case, score(runs.in_one_process, MANY, times))} at {times}×",
        "`auto`": shown(case, score(own_steps, True)),
        "`auto`, with one budget for all": shown(case, score(runs.asynchronous, MANY, "auto")),
        "`auto`, not kept level": shown(case, score(own_steps, False)),
        "synchronous averaging": f"{shown(case, score(averaging, local_times))} at {local_times}×",
        "`LocalSteps`": shown(case, score(own_steps, True, local_times)),
        "`LocalSteps`, not kept level": shown(case, score(own_steps, False, local_times)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each finished run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    task, results = DirichletSplit(tasks.fashion(args.fashion), 0.1), Results(args.results)
    columns = [column(results, (task, rule)) for rule in task.rules]
    print_table(["", *task.rules], [[row, *(each[row] for each in columns)] for row in columns[0]])


if __name__ == "__main__":
    main()
