"""Keeping workers level while their gradients differ. Threads stand for workers, and the test says who may step."""

import concurrent.futures
import math
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import Flat, RawClient, push, shared_copy, wait_until

import hogwild

SIZE = 256
FOREVER = "--patience", 6000  # so that nobody is given up on, however busy the machine


class Worker:
    """An optimizer in a thread of its own. Unless it `is_alike`, its gradients lean a way of their own."""

    def __init__(self, at, number, is_alike=False, every=0, **options):
        self.model, self.thread, self.steps = Flat(SIZE), concurrent.futures.ThreadPoolExecutor(1), 0
        self._generator = torch.Generator().manual_seed(number)
        self._own = (not is_alike) * 3 * torch.randn(SIZE, generator=self._generator)
        self.thread.submit(self._join, at, every, options).result(120)

    def _join(self, at, every, options):
        if every:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
            self.shared = hogwild.LocalSteps(self.model, self.optimizer, every, **options, **at)
        else:
            self.optimizer = self.shared = hogwild.SGD(self.model, lr=1e-3, **options, **at)

    def step(self):
        self.model.w.grad = self._own + torch.randn(SIZE, generator=self._generator)
        self.optimizer.step()
        self.steps += 1

    def start(self, steps):
        return self.thread.submit(lambda: [self.step() for _ in range(steps)])

    def run(self, steps):
        self.start(steps).result(60)


def stop(address):
    with RawClient(address) as client:
        client.ask("report", model="default", stop=True)


@pytest.fixture
def pair(serve):
    """Returns the first of some new servers, and two workers."""
    made, servers = [], []

    def pair(flags=FOREVER, shards=1, **options):
        servers.extend(serve(*flags) for _ in range(shards))
        at = {"address": ",".join(each.address for each in servers), "name": "default"}
        made.extend(Worker(at, number, **options) for number in range(2))
        return servers[0], *made

    yield pair
    stop(servers[0].address)  # in case one is still waiting
    for worker in made:
        worker.thread.submit(worker.shared.close).result(60)
        worker.thread.shutdown()


def is_level(server):
    return server.model()["staleness"]["level"]


def waiting(server):
    return [worker["pushes"] for worker in server.model()["workers"] if worker["waiting"]]


def together(*workers, steps, times):
    """They make so many steps side by side, so many times."""
    for _ in range(times):
        for future in [worker.start(steps) for worker in workers]:
            future.result(60)


def test_a_worker_whose_data_differ_keeps_the_other_level(via, pair):
    server, fast, slow = pair(transport=via["transport"])
    assert not is_level(server)
    together(fast, slow, steps=1, times=40)
    assert is_level(server)
    ahead = fast.start(5)
    for pushes in range(41, 45):
        wait_until(lambda: waiting(server) == [pushes])  # noqa: B023 (it is called at once)
        slow.run(1)
    ahead.result(60)


@pytest.mark.long
def test_with_shards_only_the_first_holds_replies(pair):
    server, fast, slow = pair(shards=2)
    together(fast, slow, steps=1, times=40)
    ahead = fast.start(2)
    wait_until(lambda: waiting(server) == [41])
    slow.run(1)
    ahead.result(60)


@pytest.mark.parametrize("why", ["like gradients", "plain", "it says so"])
def test_otherwise_nobody_waits(pair, why):
    server, fast, slow = pair(is_alike=why == "like gradients", staleness="plain" if why == "plain" else "auto")
    fast.shared.has_like_data = slow.shared.has_like_data = why == "it says so"
    together(fast, slow, steps=1, times=140)
    fast.run(50)
    assert not is_level(server)


def _one_direction(worker, version):
    return torch.ones(SIZE) * torch.randn((), generator=worker._generator)


def _two_elements(worker, version):
    return torch.randn(SIZE, generator=worker._generator) * (torch.arange(SIZE) < 2)


def _oscillating(worker, version):
    return torch.full((SIZE,), math.cos(version * math.pi / 2)) + 0.1 * torch.randn(SIZE, generator=worker._generator)


@pytest.mark.parametrize(
    ("gradient", "every"), [(_one_direction, 0), (_two_elements, 0), (_oscillating, 0), (_two_elements, 25)]
)
def test_like_gradients_with_few_directions_do_not_pass_for_unlike(serve, gradient, every):
    server, steps = serve(), max(every, 1)
    workers = [Worker({"address": server.address, "name": "default"}, number, every=every) for number in range(2)]
    for version in range(160 if every else 3000):
        worker = workers[version % 2]
        worker.model.w.grad = gradient(worker, version)
        worker.thread.submit(lambda own=worker: [own.optimizer.step() for _ in range(steps)]).result(60)
        assert not worker.shared._session.client.shards[0].is_unlike
    for worker in workers:
        worker.thread.submit(worker.shared.close).result(60)


def test_a_worker_may_say_that_its_data_are_alike_and_take_that_back(pair):
    server, fast, slow = pair()
    together(fast, slow, steps=1, times=40)
    slow.shared.has_like_data = True
    together(fast, slow, steps=1, times=1)
    fast.run(20)
    slow.run(20)
    assert not is_level(server)
    slow.shared.has_like_data = False
    together(fast, slow, steps=1, times=40)
    assert is_level(server)


@pytest.mark.long
def test_the_waiting_ends_when_the_gradients_become_alike(pair):
    server, first, second = pair()
    together(first, second, steps=1, times=40)
    assert is_level(server)
    first._own = second._own = torch.zeros(SIZE)
    wait_until(lambda: together(first, second, steps=200, times=1) or not is_level(server))
    first.run(50)


def test_a_worker_that_is_far_ahead_goes_at_half_the_pace_of_the_slowest(pair):
    """If it stopped, the slowest would train alone."""
    server, fast, slow = pair()
    together(fast, slow, steps=1, times=40)
    fast.shared.has_like_data = True
    fast.run(20)
    fast.shared.has_like_data = False
    ahead = fast.start(5)
    wait_until(lambda: waiting(server))
    (before,) = waiting(server)
    for turn in range(1, 3):
        slow.run(2)
        wait_until(lambda: waiting(server) == [before + turn])  # noqa: B023 (it is called at once)
    slow.run(21)
    ahead.result(60)


def test_workers_that_take_turns_in_one_thread_never_wait(serve):
    server = serve(*FOREVER)
    optimizers = [hogwild.SGD(Flat(SIZE), lr=1e-3, address=server.address, name="default") for _ in range(2)]
    for turn in range(60):
        for _ in range(1 + 9 * (turn % 2)):
            push(optimizers[turn % 2], (-1) ** turn)
    assert not is_level(server)
    for optimizer in optimizers:
        optimizer.close()


@pytest.mark.parametrize("how", ["closed", "stopped", "disconnected"])
def test_a_worker_that_will_not_push_again_holds_nobody(pair, how):
    server, fast, slow = pair(transport="wire")
    together(fast, slow, steps=1, times=40)
    ahead = fast.start(50)
    wait_until(lambda: waiting(server))
    connection = slow.shared._session.client.shards[0].connection
    {"closed": slow.shared.close, "stopped": slow.shared.stop, "disconnected": connection.close}[how]()
    ahead.result(60)


OTHER_PROCESS = f"""
import sys, torch, hogwild
optimizer = hogwild.SGD([w := torch.nn.Parameter(torch.zeros({SIZE}))], lr=1e-3, address=sys.argv[1], name="default")
while True:
    w.grad = torch.ones({SIZE})
    optimizer.step()
"""


@pytest.mark.long
@pytest.mark.parametrize(("number", "flags"), [(signal.SIGKILL, FOREVER), (signal.SIGSTOP, ("--patience", 5))])
def test_a_process_that_dies_or_hangs_holds_nobody_for_long(serve, number, flags):
    server = serve(*flags)
    worker = Worker({"address": server.address, "name": "default"}, 0)
    with subprocess.Popen([sys.executable, "-c", OTHER_PROCESS, server.address]) as other:
        try:
            wait_until(lambda: worker.run(1) or is_level(server))
            other.send_signal(number)
            worker.run(2000)  # more than it can be behind
        finally:
            other.kill()
            worker.shared.close()
            worker.thread.shutdown()


@pytest.mark.long
def test_a_worker_that_pauses_is_waited_for_once_and_again_when_it_returns(pair):
    server, fast, slow = pair(("--patience", 10))
    together(fast, slow, steps=1, times=40)
    fast.run(300)  # at 2 s a step, this would time out
    slow.run(1)
    fast.start(300)
    wait_until(lambda: slow.run(1) or waiting(server))


@pytest.mark.long
def test_workers_that_meet_at_a_barrier_after_unequal_steps_are_soon_left_alone(pair):
    _, many, few = pair(("--patience", 5))
    together(many, few, steps=1, times=40)
    barrier = threading.Barrier(2, timeout=60)

    def epochs(worker, steps):
        for _ in range(300):  # at 1 s an epoch, this would time out
            for _ in range(steps):
                worker.step()
            barrier.wait()

    for future in [many.thread.submit(epochs, many, 4), few.thread.submit(epochs, few, 1)]:
        future.result(100)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", "journaled"])
def test_the_waiting_goes_on_through_a_crash_of_the_server(pair, transport):
    server, fast, slow = pair(transport=transport)
    together(fast, slow, steps=1, times=40)
    ahead = fast.start(2)
    wait_until(lambda: waiting(server) == [41])
    server.kill()
    server.start()
    wait_until(lambda: waiting(server) == [41])
    slow.run(1)
    ahead.result(60)
    assert server.model()["version"] == 83


@pytest.mark.long
def test_a_restarted_server_does_not_wait_long_for_a_worker_that_never_returns(pair):
    server, fast, slow = pair(("--patience", 5))
    together(fast, slow, steps=1, times=40)
    server.kill()
    server.start()
    fast.run(300)


@pytest.mark.long
@pytest.mark.parametrize("options", [{"transport": "wire"}, {"transport": "journaled"}, {"compress": "int8"}], ids=str)
def test_local_steps_wait_after_a_round_and_go_on_from_the_average(pair, options):
    server, fast, slow = pair(every=25, **options)
    for _ in range(20):
        together(fast, slow, steps=25, times=1)
        if is_level(server):
            break
    together(fast, slow, steps=25, times=1)
    ahead = fast.start(25)
    wait_until(lambda: waiting(server))
    slow.run(25)
    ahead.result(60)
    shared = shared_copy(Flat(SIZE), {"address": server.address}).w
    for worker in (fast, slow):
        torch.testing.assert_close(worker.model.w, shared, rtol=0, atol=1e-3)


@pytest.mark.long
def test_local_steps_on_like_data_never_wait_whatever_their_momentum(pair):
    server, fast, slow = pair(every=2, is_alike=True)
    for worker in (fast, slow):
        worker.optimizer.param_groups[0]["momentum"] = 0.9
    together(fast, slow, steps=2, times=150)
    fast.run(50)
    assert not is_level(server)


def test_nobody_is_held_for_a_worker_that_waits_for_shared_batches(pair):
    """It waits for the other's first steps, which show how the script steps its scheduler."""
    server, first, second = pair()
    together(first, second, steps=1, times=40)
    first.run(1)
    assert is_level(server)
    begun = threading.Event()

    def train(worker):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(worker.optimizer, 0.99)
        for _ in worker.shared.share(range(6)):
            begun.set()
            worker.step()
            scheduler.step()

    ahead = first.thread.submit(train, first)
    assert begun.wait(60)
    second.thread.submit(train, second).result(60)
    ahead.result(60)
    assert server.model()["version"] == 87
