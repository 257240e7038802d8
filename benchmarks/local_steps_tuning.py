"""Chooses the settings for local_steps.py, by simulating each method in one process, on seeds that it does not use.

A run takes about half a minute. With --results the script can be stopped, and goes on from there.
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from common import print_table
from local_steps_task import EVERY, GRADIENTS, SLOWER, WORKERS, Learner, Settings, Text, held_out_loss, load, weights_of
from torch import Tensor

Method = Callable[..., Iterator[Tensor]]  # yields the shared weights after each round's worth of gradients
Ladders = dict[str, tuple[float, ...]]  # the values that each setting may take

SEEDS = (100, 101, 102)
ROUNDS = GRADIENTS // (WORKERS * EVERY)
SCORED = range(ROUNDS - 7, ROUNDS + 1)  # at a constant rate the loss jitters, so a score is the mean over these rounds
TRIALS = 12  # in a climb, at most
START = Settings(0.003)
# Momentum pays only with a lower outer rate, which a climb that changes one setting at a time would not find.
START_WITH_MOMENTUM = Settings(0.003, 0.7, 0.5)
RATES = (0.001, 0.0015, 0.002, 0.003, 0.004, 0.006, 0.008, 0.012, 0.016, 0.024)
OUTER: Ladders = {"outer_lr": (0.4, 0.7, 1.0, 1.4, 2.0, 2.8), "outer_momentum": (0.0, 0.3, 0.5, 0.7, 0.9)}


def learners(text: Text, settings: Settings, seed: int) -> list[Learner]:
    return [Learner(text, settings.lr, seed, rank) for rank in range(WORKERS)]


def change_in_a_round(learner: Learner, start: Tensor) -> Tensor:
    load(learner.model, start)
    for _ in range(EVERY):
        learner.optimizer.zero_grad()
        learner.model(learner.batch()).backward()
        learner.optimizer.step()
    return start - weights_of(learner.model)


def ddp(text: Text, settings: Settings, seed: int) -> Iterator[Tensor]:
    first, *_ = everyone = learners(text, settings, seed)
    while True:
        for _ in range(EVERY):
            first.optimizer.zero_grad()
            first.model(torch.cat([each.batch() for each in everyone])).backward()
            first.optimizer.step()
        yield weights_of(first.model)


def diloco(text: Text, settings: Settings, seed: int) -> Iterator[Tensor]:
    """With an outer rate of 1 and no momentum, this is LocalSGD."""
    everyone = learners(text, settings, seed)
    shared = weights_of(everyone[0].model)
    velocity = torch.zeros_like(shared)
    while True:
        change = torch.stack([change_in_a_round(each, shared) for each in everyone]).mean(0)
        velocity = settings.outer_momentum * velocity + change
        shared = shared - settings.outer_lr * (change + settings.outer_momentum * velocity)
        yield shared


def arrivals(slow: bool) -> Iterator[int]:
    for tick in itertools.count(1):
        yield from (rank for rank in range(WORKERS) if rank or not slow or tick % SLOWER == 0)


def ours(
    text: Text,
    settings: Settings,
    seed: int,
    slow: bool = False,
    kept: float = 0.25,
    lateness: float = 4,
) -> Iterator[Tensor]:
    """A worker keeps `kept` of what the server did not take of its change. One over `lateness` rounds old counts less.

    The outer momentum is Delayed Nesterov (Liu et al. 2024, arXiv 2401.09135), with c = 0.
    """
    everyone = learners(text, settings, seed)
    shared = weights_of(everyone[0].model)
    starts, seen = [shared] * WORKERS, [0] * WORKERS
    velocity, gathered = torch.zeros_like(shared), torch.zeros_like(shared)
    equivalents = WORKERS - 1 + 1 / SLOWER if slow else WORKERS  # of the fastest worker
    for version, rank in enumerate(arrivals(slow), 1):
        change = change_in_a_round(everyone[rank], starts[rank])
        weight = min(1 / equivalents, lateness / (version - seen[rank]))
        shared, gathered = shared - settings.outer_lr * weight * change, gathered + weight * change
        if version % round(equivalents) == 0:
            velocity, gathered = settings.outer_momentum * velocity + gathered, torch.zeros_like(shared)
            shared = shared - settings.outer_lr * settings.outer_momentum * velocity
        starts[rank], seen[rank] = shared - kept * (1 - weight) * change, version
        if version % WORKERS == 0:
            yield shared


class Scores:
    def __init__(self, text: Text, path: Path | None) -> None:
        self._text, self._path = text, path
        self._known: dict[str, float] = json.loads(path.read_text()) if path and path.exists() else {}

    def get(self, method: Method, settings: Settings, seed: int = SEEDS[0], **design: Any) -> float:
        key = " ".join(map(str, (method.__name__, *settings, seed, *sorted(design.items()))))
        if key not in self._known:
            rounds = zip(range(1, ROUNDS + 1), method(self._text, settings, seed, **design), strict=False)
            score = mean(held_out_loss(self._text, weights) for number, weights in rounds if number in SCORED)
            self._known[key] = math.inf if math.isnan(score) else score
            if self._path:
                self._path.write_text(json.dumps(self._known, indent=0))
        return self._known[key]


def neighbours(settings: Settings, ladders: Ladders) -> Iterator[Settings]:
    for name, ladder in ladders.items():
        rung = ladder.index(getattr(settings, name))
        yield from (settings._replace(**{name: ladder[to]}) for to in (rung + 1, rung - 1) if 0 <= to < len(ladder))


def climb(scores: Scores, method: Method, start: Settings, ladders: Ladders) -> dict[Settings, float]:
    """Tries the neighbours of the best settings so far, until none is better or the trials are spent."""
    tried = {start: scores.get(method, start)}
    while len(tried) < TRIALS:
        untried = [each for each in neighbours(min(tried, key=tried.__getitem__), ladders) if each not in tried]
        if not untried:
            break
        tried[untried[0]] = scores.get(method, untried[0])
    return tried


def print_settings(scores: Scores) -> None:
    inner: list[tuple[Settings, Ladders]] = [(START, {"lr": RATES})]
    both = [(start, OUTER | {"lr": RATES}) for start in (START, START_WITH_MOMENTUM)]
    methods: list[tuple[str, Method, list[tuple[Settings, Ladders]]]] = [
        ("DDP", ddp, inner),
        ("LocalSGD", diloco, inner),
        ("DiLoCo", diloco, both),
        ("LocalSteps", ours, both),
    ]
    for name, method, climbs in methods:
        tried = {at: loss for each in climbs for at, loss in climb(scores, method, *each).items()}
        ranked = sorted(tried.items(), key=lambda each: each[1])
        print_table([f"{name}: rate", "outer rate", "momentum", "loss"], ([*at, f"{loss:.3f}"] for at, loss in ranked))


def print_designs(scores: Scores) -> None:
    """LocalSteps' own constants, with its default outer step."""
    designs = [{"kept": kept} for kept in (0, 0.25, 0.5, 1)] + [{"slow": True, "lateness": late} for late in (2, 4)]
    rows = []
    for design in designs:
        losses = [scores.get(ours, START, seed, **design) for seed in SEEDS]
        label = ", ".join(f"{name}={value}" for name, value in design.items())
        rows.append([label, f"{mean(losses):.3f}", ", ".join(f"{loss:.3f}" for loss in losses)])
    print_table(["design", "loss", "by seed"], rows)


def main() -> None:
    parts = {"settings": print_settings, "designs": print_designs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each finished run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    scores = Scores(Text(args.text), args.results)
    for name in args.parts or parts:
        parts[name](scores)


if __name__ == "__main__":
    main()
