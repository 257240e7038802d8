"""One run of the example's GPT on real processes, each in a network namespace: LocalSteps, DDP or torchft."""

import contextlib
import dataclasses
import functools
import logging
import math
import multiprocessing
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from statistics import mean
from typing import Any, Literal, NamedTuple

import torch
import torchft
from common import in_processes, serving
from hosts import Host, network
from local_steps_task import EVERY, GPT, SLOWER, WORKERS, Learner, Settings, Text, held_out_loss, weights_of
from torch import Tensor, distributed, nn
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo, LocalSGD

import hogwild
from hogwild.worker.client.queries import status

MEGABITS = 50
# A step's forward and backward passes are padded to this, which two cores can keep up for four workers at once.
STEP_SECONDS = 0.012
_ROUNDS_A_SNAPSHOT = 2
_TIMEOUT = timedelta(seconds=60)


@dataclasses.dataclass(frozen=True)
class Setup:
    method: str  # "DDP", "LocalSGD", "DiLoCo" or "LocalSteps"
    settings: Settings
    gradients: int
    compress: Literal["int8"] | None = None
    overlap: bool = False
    slow: bool = False  # the last worker
    workers: int = WORKERS
    in_turn: bool = False  # the workers start a part of a round apart, so that they push in a fixed order
    timed: bool = True  # if not, with no padding and no shaping


class Point(NamedTuple):
    gradients: float  # that are in these weights
    seconds: float
    loss: float


class Run(NamedTuple):
    curve: list[Point]
    link_bytes: float  # for each of a worker's steps: in and out, on its own link
    network_bytes: float  # for each of a worker's steps: on all links, counting each byte once
    waiting: float  # the share of its time that the worker who waited most spent not computing, by our clock
    waited: float  # the same by `LocalSteps.waited`
    overran: float  # the share of steps that outlasted their padding, because the machine was busy


class _Worker(Learner):
    """Its steps take as long as they would on a machine of its own."""

    def __init__(self, text: Text, setup: Setup, seed: int, rank: int) -> None:
        super().__init__(text, setup.settings.lr, seed, rank)
        self.rank, self.steps, self.overruns, self.computing, self.waited = rank, 0, 0, 0.0, 0.0
        self._padded = setup.timed * STEP_SECONDS * (SLOWER if setup.slow and rank == setup.workers - 1 else 1)
        self._since = 0.0
        self.model(text.held_out[:8]).backward()  # the first is slow
        # The last gradient is held back, so DDP can send all the others meanwhile.
        self.model.characters.weight.register_hook(self._pad)
        self.optimizer.register_step_post_hook(self._stop_clock)  # before any hook that exchanges

    def start(self) -> None:
        self.optimizer.register_step_pre_hook(self._start_clock)  # after any hook that exchanges

    def step(self, model: nn.Module) -> None:
        self._start_clock()
        self.optimizer.zero_grad()
        model(self.batch()).backward()
        if model is self.model:  # DDP waits in the rest of its backward pass
            self._stop_clock()
        self.optimizer.step()
        self.steps += 1

    def _pad(self, _: Tensor) -> None:
        left = self._since + self._padded - time.monotonic()
        self.overruns += left < 0
        time.sleep(max(0, left))
        self._stop_clock()
        self._start_clock()

    def _start_clock(self, *_: Any) -> None:
        self._since = time.monotonic()

    def _stop_clock(self, *_: Any) -> None:
        self.computing += time.monotonic() - self._since


class _Snapshots:
    """In shared memory. They are scored after the run, so as not to slow it."""

    def __init__(self, text: Text, setup: Setup) -> None:
        self.count = math.ceil(setup.gradients / (_ROUNDS_A_SNAPSHOT * EVERY * setup.workers))
        self._text = text
        self._weights = weights_of(GPT(text.characters)).repeat(self.count, 1).share_memory_()
        self._when = torch.zeros(self.count, 2, dtype=torch.float64).share_memory_()

    def take(self, number: int, model: GPT, gradients: int) -> None:
        self._when[number] = torch.tensor([gradients, time.monotonic()], dtype=torch.float64)
        self._weights[number] = weights_of(model)

    def curve(self, started: float) -> list[Point]:
        def score(half: int, _: Any) -> list[float]:
            return [held_out_loss(self._text, weights) for weights in self._weights.tensor_split(2)[half]]

        first, second = in_processes(2, score)
        pairs = zip(self._when.tolist(), first + second, strict=True)
        return [Point(gradients, at - started, loss) for (gradients, at), loss in pairs]


@contextlib.contextmanager
def _ddp(worker: _Worker, setup: Setup, hosts: list[Host]) -> Iterator[nn.Module]:
    distributed.init_process_group("gloo", f"tcp://{hosts[0].ip}:29500", rank=worker.rank, world_size=setup.workers)
    bucket = 0.1 if setup.timed else None  # megabytes: so that most gradients leave before the backward pass ends
    yield nn.parallel.DistributedDataParallel(worker.model, bucket_cap_mb=bucket, gradient_as_bucket_view=True)


@contextlib.contextmanager
def _torchft(worker: _Worker, setup: Setup, hosts: list[Host]) -> Iterator[nn.Module]:
    logging.getLogger("torchft.manager").setLevel(logging.ERROR)  # it warns that a CPU has no NCCL
    ip, group = hosts[worker.rank].ip, torchft.ProcessGroupGloo(_TIMEOUT)
    store = distributed.TCPStore(ip, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        worker.model.load_state_dict,
        worker.model.state_dict,
        min_replica_size=setup.workers,
        use_async_quorum=False,
        init_sync=False,  # the workers' first weights are equal
        checkpoint_transport=PGTransport(group, _TIMEOUT, torch.device("cpu")),
        lighthouse_addr=f"http://{hosts[-1].ip}:29510",
        replica_id=str(worker.rank),
        rank=0,
        world_size=1,
        hostname=ip,
        store_addr=ip,
        store_port=store.port,
    )
    manager.start_quorum()  # connects the workers, before the clock starts
    if setup.method == "LocalSGD":
        method = LocalSGD(manager, worker.model, worker.optimizer, EVERY)
    else:
        _, lr, momentum = setup.settings
        outer = torch.optim.SGD(worker.model.parameters(), lr, momentum, nesterov=momentum > 0)
        method = DiLoCo(manager, [worker.model], worker.optimizer, outer, EVERY, use_bucketization=True)
    with method:
        yield worker.model
    assert manager.current_step() == worker.steps // EVERY, "torchft discarded a round"
    manager.shutdown(wait=False)


def _keep_only_pythons_errors() -> None:
    """torchft's compiled part logs some thirty lines a round."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _Trial:
    """The workers, and one more process on the last host, which has the server and torchft's lighthouse."""

    def __init__(self, text: Text, hosts: list[Host], address: str, setup: Setup, seed: int) -> None:
        self._text, self._hosts, self._setup, self._seed = text, hosts, setup, seed
        self._at: dict[str, Any] = {"address": address, "name": secrets.token_hex(4)}
        self._snapshots = _Snapshots(text, setup)
        context = multiprocessing.get_context("fork")
        self._rounds, self._done = context.Semaphore(0), context.Event()

    def run(self) -> Run:
        *workers, moved = in_processes(self._setup.workers + 1, self._process)
        steps = sum(each["steps"] for each in workers)
        return Run(
            self._snapshots.curve(min(each["started"] for each in workers)),
            link_bytes=sum(moved[:-1]) / steps,
            network_bytes=sum(moved) / 2 / steps,
            waiting=max(each["waiting"] for each in workers),
            waited=max(each["waited"] for each in workers),
            overran=mean(each["overran"] for each in workers),
        )

    def _process(self, rank: int, barrier: Any) -> Any:
        self._hosts[rank if rank < self._setup.workers else -1].enter()
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        _keep_only_pythons_errors()
        if rank == self._setup.workers:
            return self._watch(barrier)
        self._worker = worker = _Worker(self._text, self._setup, self._seed, rank)
        barrier.wait()  # for the lighthouse
        if self._setup.method == "LocalSteps":
            _, outer_lr, outer_momentum = self._setup.settings
            with hogwild.LocalSteps(
                worker.model,
                worker.optimizer,
                every=EVERY,
                overlap=self._setup.overlap,
                compress=self._setup.compress,
                outer_lr=outer_lr,
                outer_momentum=outer_momentum,
                transport="wire",
                **self._at,
            ) as local:
                local.pull()  # connects, before the clock starts
                return self._timed(barrier, self._train_freely, lambda: local.waited)
        # The model is kept until the process ends: freeing DDP's can deadlock with gloo's threads.
        with (_ddp if self._setup.method == "DDP" else _torchft)(worker, self._setup, self._hosts) as self._model:
            return self._timed(barrier, self._train_together, float)

    def _timed(self, barrier: Any, train: Callable[[], None], waited: Callable[[], float]) -> dict[str, float]:
        worker = self._worker
        worker.start()
        barrier.wait()  # while the counters are read
        barrier.wait()
        time.sleep(self._setup.in_turn * worker.rank / self._setup.workers * EVERY * STEP_SECONDS)
        started, before = time.monotonic(), waited()
        train()
        seconds = time.monotonic() - started
        figures = {"waiting": 1 - worker.computing / seconds, "waited": (waited() - before) / seconds}
        barrier.wait()
        barrier.wait()
        return figures | {"started": started, "steps": worker.steps, "overran": worker.overruns / worker.steps}

    def _train_together(self) -> None:
        worker = self._worker
        for number in range(self._snapshots.count):
            for _ in range(_ROUNDS_A_SNAPSHOT * EVERY):
                worker.step(self._model)
            if worker.rank == 0:
                self._snapshots.take(number, worker.model, worker.steps * self._setup.workers)

    def _train_freely(self) -> None:
        worker = self._worker
        while not self._done.is_set():  # in whole rounds, so that every step's bytes are counted
            for number in range(1, EVERY + 1):
                if number == EVERY:
                    self._rounds.release()
                worker.step(worker.model)

    def _watch(self, barrier: Any) -> list[int]:
        """Returns the bytes that each host moved, in and out, while the workers trained."""
        if self._setup.method in ("LocalSGD", "DiLoCo"):
            self._lighthouse = LighthouseServer(f"{self._hosts[-1].ip}:29510", self._setup.workers)
        barrier.wait()
        barrier.wait()
        before = [host.bytes_moved() for host in self._hosts]
        barrier.wait()
        if self._setup.method == "LocalSteps":
            self._follow_the_server()
        barrier.wait()
        time.sleep(0.3 * self._setup.overlap)  # the last exchanges are still under way
        moved = [host.bytes_moved() - count for host, count in zip(self._hosts, before, strict=True)]
        barrier.wait()
        return moved

    def _follow_the_server(self) -> None:
        """Over its host's loopback, which is neither shaped nor counted."""
        model, pushes = GPT(self._text.characters), _ROUNDS_A_SNAPSHOT * self._setup.workers
        for number in range(self._snapshots.count):
            for _ in range(pushes):  # asking all the time would take a core
                assert self._rounds.acquire(timeout=_TIMEOUT.seconds)
            while status(self._at["address"])["models"][self._at["name"]]["version"] < (number + 1) * pushes:
                time.sleep(0.01)
            self._snapshots.take(number, model, EVERY * hogwild.pull(model, **self._at))
        self._done.set()


def _run(text: Text, setup: Setup, seed: int) -> Run:
    with network(setup.workers + 1) as hosts, contextlib.ExitStack() as stack:
        for host in hosts if setup.timed else ():
            host.limit(MEGABITS)
        address = ""
        if setup.method == "LocalSteps":
            flags = ("--bind", f"{hosts[-1].ip}:5555", "--insecure")
            address, _ = stack.enter_context(serving(*flags, prefix=hosts[-1].prefix))
            # A server loads or compiles its kernels at the first push that needs them.
            _Trial(text, hosts, address, dataclasses.replace(setup, gradients=1, workers=1, timed=False), seed).run()
        return _Trial(text, hosts, address, setup, seed).run()


def runner(text: Text) -> Callable[[Setup, int], Run]:
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer loads torch's compiler: once here, not in every process
    return functools.partial(_run, text)
