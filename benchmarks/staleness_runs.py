"""One run of a task, on real processes: through a hogwild server, or under DistributedDataParallel."""

import multiprocessing
import os
import random
import secrets
import tempfile
import time
import warnings
from typing import Any, NamedTuple

import torch
from common import in_processes
from staleness_splits import DirichletSplit
from tasks import Task
from torch import distributed, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import hogwild
from hogwild.worker.client.queries import status

POINTS = 25  # on a curve
_STRAGGLING = 10  # times as long as the others
# Long enough that two slow cores keep up with all the workers, so that each one's gradient is a whole round stale.
_CORE_SECONDS_A_GRADIENT = {"digits": 0.003, "Fashion-MNIST": 0.005, "Shakespeare": 0.015}
_SPLIT_SECONDS = 0.01  # workers that are kept level mostly wait, so the cores keep up with shorter sleeps


class Run(NamedTuple):
    score: float  # NaN if a gradient stopped being finite
    seconds: float
    curve: list[tuple[float, float]]  # seconds and score
    staleness: float = 0.0


class Worker:
    """A model, and batches that take as long as they would on a machine of their own."""

    def __init__(self, task: Task, seed: int, rank: int, workers: int, sleeps: bool) -> None:
        torch.manual_seed(seed)
        is_split = isinstance(task, DirichletSplit)
        self.task = task = task.part(seed, rank, workers) if isinstance(task, DirichletSplit) else task
        self.model = task.model()
        torch.manual_seed(1000 * (seed + 1) + rank)
        random.seed(1000 * (seed + 1) + rank)
        is_slow = rank < workers // 4 if is_split else rank == 0 and workers > 4
        self._seconds = sleeps * batch_seconds(task, workers) * (_STRAGGLING if is_slow else 1)
        self._snapshots: list[tuple[float, torch.Tensor]] = []
        task.loss(self.model).backward()  # the first is slow

    def start(self, barrier: Any) -> None:
        barrier.wait()
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def backward(self, model: nn.Module) -> None:
        """It sleeps first, so that DDP's exchange, which is inside the backward pass, is not hidden in the sleep."""
        time.sleep(self._seconds * random.uniform(0.8, 1.2))
        model.zero_grad()
        self.task.loss(model).backward()

    def is_due(self, gradients: int) -> bool:
        return gradients * POINTS >= (len(self._snapshots) + 1) * self.task.gradients

    def snapshot(self) -> None:
        self._snapshots.append((self.seconds, parameters_to_vector(self.model.parameters()).detach()))

    def curve(self) -> list[tuple[float, float]]:
        """Scored after the run, so as not to slow it."""
        points = []
        for seconds, weights in self._snapshots:
            vector_to_parameters(weights, self.model.parameters())
            points.append((seconds, self.task.score(self.model)))
        return points


def batch_seconds(task: Task, workers: int) -> float:
    if isinstance(task, DirichletSplit):
        return _SPLIT_SECONDS
    return _CORE_SECONDS_A_GRADIENT[task.name] * workers if workers > 1 else 0.0


def asynchronous(task: Task, rule: str, seed: int, workers: int, policy: str, curve: bool = False) -> Run:
    taken = multiprocessing.get_context("fork").Value("q", 0)

    def take_a_turn() -> bool:
        with taken.get_lock():
            taken.value += 1
            return bool(taken.value <= task.gradients)

    def work(rank: int, barrier: Any) -> tuple[bool, float, list[tuple[float, float]]]:
        warnings.simplefilter("ignore")
        worker, finite = Worker(task, seed, rank, workers, sleeps=True), True
        with getattr(hogwild, rule)(worker.model, staleness=policy, **task.rules[rule], **at) as optimizer:
            worker.start(barrier)
            while finite:
                worker.backward(worker.model)
                if not take_a_turn():
                    break
                try:
                    optimizer.step()
                except hogwild.RejectedError:
                    finite, taken.value = False, task.gradients
                if curve and rank == 1 and worker.is_due(optimizer.version):
                    worker.snapshot()
            seconds = worker.seconds
            barrier.wait()
        return finite, seconds, worker.curve()

    with hogwild.Server() as server:
        at = {"address": server.address, "name": secrets.token_hex(4)}
        finite, seconds, curves = zip(*in_processes(workers, work), strict=True)
        hogwild.pull(model := task.model(), **at)
        seen = status(server.address)["models"][at["name"]]
    score = task.score(model) if all(finite) else float("nan")
    return Run(score, min(seconds), max(curves, key=len), seen["staleness"]["sum"] / seen["version"])


def synchronous(task: Task, rule: str, seed: int, workers: int, times: int, timed_rounds: int = 0) -> Run:
    """At `times` the learning rate. Sleeps do not change its result, so only `timed_rounds` have them, if any."""
    options, kept = task.rules[rule] | {"lr": times * task.rules[rule]["lr"]}, []

    def work(rank: int, barrier: Any) -> Run:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
        worker = Worker(task, seed, rank, workers, sleeps=timed_rounds > 0)
        model = nn.parallel.DistributedDataParallel(worker.model)
        optimizer = getattr(torch.optim, rule)(model.parameters(), **options)
        worker.start(barrier)
        for done in range(1, 1 + (timed_rounds or task.gradients // workers)):
            worker.backward(model)
            optimizer.step()
            if rank == 0 and worker.is_due(done * workers):
                worker.snapshot()
        seconds = worker.seconds
        kept.append(model)  # until the process ends: freeing it can deadlock with gloo's threads
        barrier.wait()
        return Run(task.score(worker.model) if rank == 0 else 0.0, seconds, worker.curve())

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process
    with tempfile.TemporaryDirectory() as folder:
        result: Run = in_processes(workers, work)[0]
    return result


def torch_optimizer(worker: Worker, rule: str, times: float) -> Any:
    options = worker.task.rules[rule]
    return getattr(torch.optim, rule)(worker.model.parameters(), **options | {"lr": times * options["lr"]})


def in_one_process(task: Task, rule: str, seed: int, count: int, times: int) -> Run:
    """DDP's steps on DDP's batches, which is a much quicker way to choose its rate. Only the rounding differs."""
    workers, generators = [], []
    for rank in range(count):
        workers.append(Worker(task, seed, rank, count, sleeps=False))
        generators.append(torch.get_rng_state())
    model, optimizer = workers[0].model, torch_optimizer(workers[0], rule, times)
    for _ in range(task.gradients // count):
        model.zero_grad()
        for rank, worker in enumerate(workers):
            torch.set_rng_state(generators[rank])
            (worker.task.loss(model) / count).backward()
            generators[rank] = torch.get_rng_state()
        optimizer.step()
    return Run(task.score(model), 0.0, [])
