"""What each staleness policy does to a classifier with 16 workers, one of them ten times slower.

Workers sleep to stand in for a longer computation, so that 16 of them can run side by side on two cores.
An argument picks the cases whose names contain it.
"""

import functools
import itertools
import random
import sys
import time
import warnings
from statistics import mean
from typing import Any

import digits
import torch
from common import in_processes, print_table

import hogwild
from hogwild.worker.client.queries import status

GRADIENTS, SECONDS_A_BATCH, SEEDS = 800, 0.02, range(3)
RULES = {"SGD": {"lr": 0.05, "momentum": 0.9}, "Adam": {"lr": 0.003}}
CASES = [(1, "plain"), (16, "plain"), (16, "drop:8"), (16, "drop:32"), (16, "scale"), (16, "bound:2")]
CASES += [(16, "plain, no momentum"), (16, "scale, no momentum")]
NO_MOMENTUM = {"SGD": {"momentum": 0}, "Adam": {"betas": (0.0, 0.999)}}


def work(at: dict[str, str], rule: str, seed: int, policy: str, rank: int, barrier: Any) -> float:
    warnings.simplefilter("ignore")
    model = digits.classifier(128, seed)
    torch.manual_seed(100 * seed + rank)
    policy, _, changed = policy.partition(",")
    options = RULES[rule] | (NO_MOMENTUM[rule] if changed else {})
    with getattr(hogwild, rule)(model, staleness=policy, transport="wire", **options, **at) as optimizer:
        digits.backward(model)  # the first is slow
        barrier.wait()
        start = time.monotonic()
        while not optimizer.stopped:
            digits.backward(model)
            if barrier.parties > 1:
                time.sleep(SECONDS_A_BATCH * random.uniform(0.5, 1.5) * (10 if rank == 0 else 1))
            try:
                optimizer.step()
            except hogwild.RejectedError:  # it has diverged
                optimizer.stop()
            if optimizer.report_progress(counts={"gradients": 1}).counters["gradients"] >= GRADIENTS:
                optimizer.stop()
                break
        return time.monotonic() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    with hogwild.Server() as server:
        for count, policy in (case for case in CASES if "".join(sys.argv[1:]) in case[1]):
            scores, rates, dropped, staleness = {rule: [] for rule in RULES}, [], [], []
            for rule, seed in itertools.product(RULES, SEEDS):
                at = {"address": server.address, "name": f"{count} {policy} {rule} {seed}"}
                seconds = min(in_processes(count, functools.partial(work, at, rule, seed, policy)))
                hogwild.pull(model := digits.classifier(128, 0), **at)
                seen = status(server.address)["models"][at["name"]]
                scores[rule].append(f"{100 * digits.accuracy(model):.0f}")
                rates.append(seen["version"] / seconds)
                dropped.append(seen["dropped"] / (seen["dropped"] + seen["version"]))
                staleness.append(seen["staleness"]["sum"] / (seen["dropped"] + seen["version"]))
            name, rate = (f"`{policy}`", f"{mean(rates):.0f}") if count > 1 else ("one worker", "")
            rows.append(
                [
                    name,
                    *(", ".join(each) for each in scores.values()),
                    rate,
                    f"{mean(dropped):.0%}",
                    f"{mean(staleness):.1f}",
                ]
            )
    print_table(
        ["", *(f"{rule} accuracy, %" for rule in RULES), "pushes applied a second", "dropped", "mean staleness"], rows
    )
