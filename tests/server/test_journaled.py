"""Workers that apply their own pushes, killed and paused in the middle of one."""

import concurrent.futures
import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import exported
from faults import stop_in_a_block
from support import ROOT, Flat, RawClient, assert_identical, push, shared_copy, wait_until
from torch import nn

import hogwild
from hogwild.engine.calls import cache, cpu, loader
from hogwild.engine.calls.cache import Unit
from hogwild.protocol.messages import Checkpoint
from hogwild.worker.client.connection import ask

pytestmark = pytest.mark.slow


class Training:
    """Every kind of entry, with gradients that depend only on the version, so that any run can be repeated."""

    def __init__(self, **where):
        torch.manual_seed(0)
        table = nn.Embedding(4000, 64, sparse=True)
        self.model = nn.Sequential(Flat(1_700_003), Flat(70_001, dtype=torch.bfloat16), table, Flat(5), Flat(300_000))
        self.model.register_buffer("seen", torch.zeros(3))
        self.noise = torch.randn(1_700_003)
        options = {"amsgrad": True, "clip_norm": 100, "weight_decay": 0.1, "staleness": "plain"}
        self.optimizer = hogwild.Adam(self.model, **options, **where)

    def step(self, number=None):
        model, number = self.model, self.optimizer.version if number is None else number
        values = self.noise * (number % 5 - 1.5)
        model[0].w.grad, model[1].w.grad, model[4].w.grad = values, values[:70_001].bfloat16(), values[-300_000:]
        model[3].w.grad = values[:5] if number % 3 else None
        ids = torch.arange(number % 2, 4000, 2 + number % 7)
        rows = values[: 64 * len(ids)].view(-1, 64)
        model[2].weight.grad = torch.sparse_coo_tensor(ids[None], rows, (4000, 64), check_invariants=False)
        model.seen.fill_(number + 1)
        self.optimizer.step(lr=1e-3 / (1 + number))

    def outcome(self):
        self.optimizer.pull()
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.optimizer.version


def assert_as_if_undisturbed(training, at):
    outcome, calm = training.outcome(), Training(**at, transport="direct")
    with calm.optimizer, training.optimizer:
        for _ in range(outcome[2]):
            calm.step()
        assert_identical(outcome, calm.outcome())


def train_for_ever(address):
    torch.set_num_threads(2)
    training = Training(address=address)
    if not os.fork():  # as a loader's process, which outlives its parent for a while
        os.read(0, 1)
        os._exit(0)
    while True:
        training.step()
        print(training.optimizer.version, flush=True)


def count_for_ever(address):
    with hogwild.SGD(model := Flat(3_000_000), lr=1, address=address, staleness="plain") as optimizer:
        model.w.grad = -torch.ones(3_000_000)
        while True:
            optimizer.step()
            print(optimizer.version, model.w.min().item(), model.w.max().item(), flush=True)


def count_in_silence(address):
    with hogwild.SGD(model := Flat(17_000), lr=1, address=address, staleness="plain") as optimizer:
        model.w.grad = -torch.ones(17_000)
        print(flush=True)
        while True:
            optimizer.step()


@contextlib.contextmanager
def worker(function, server):
    """Paused in the middle of a push."""
    code = f"import test_journaled; test_journaled.{function.__name__}({server.address!r})"
    paths = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/tests/server"}
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True, env=os.environ | paths) as each:
        try:
            assert each.stdout.readline()
            assert stop_in_a_block(server, each.pid)
            yield each
        finally:
            each.kill()


def kill(process):
    process.kill()
    process.wait(30)


@pytest.mark.long
@pytest.mark.parametrize("then", ["a pull", "a push", "a push by the server", "a killed server", "a clean stop"])
def test_a_dead_workers_push_is_finished_before_anyone_goes_on(serve, at, then):
    server = serve()
    survivor = Training(address=server.address, transport="wire" if then == "a push by the server" else "auto")
    with worker(train_for_ever, server) as victim:
        begun = server.model()["version"] + 1
        if then == "a killed server":
            server.kill()
        kill(victim)
        if then == "a clean stop":
            assert server.stop() == 0
        if then in ("a killed server", "a clean stop"):
            server.start()
        if "push" in then:
            survivor.step(begun)
        assert survivor.outcome()[2] == begun + ("push" in then)
    assert server.model()["partial"] == 0
    assert_as_if_undisturbed(survivor, at)


@pytest.mark.long
def test_a_server_that_is_still_compiling_answers_while_a_dead_workers_push_waits(serve, tmp_path):
    server, model = serve(prefix=["env", f"NUMBA_CACHE_DIR={tmp_path}"]), Flat(3_000_000)
    # The server's compiling waits for as long as we hold this.
    place = tmp_path / "hogwild" / cache._places(Unit("push", "sgd", False, False), cpu.level())[0].name
    place.parent.mkdir()
    with place.with_suffix(".lock").open("w") as lock, concurrent.futures.ThreadPoolExecutor(2) as threads:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with hogwild.SGD(model, lr=1, address=server.address, timeout=2, staleness="plain") as survivor:
            with worker(count_for_ever, server) as victim:
                begun = server.model()["version"] + 1
                kill(victim)
            waiting = threads.submit(push, survivor, -1), threads.submit(ask, server.address, Checkpoint(), 2)
            assert not concurrent.futures.wait(waiting, 3).done
            assert server.model()["version"] == begun - 1
            fcntl.lockf(lock, fcntl.LOCK_UN)
            for each in waiting:
                each.result(120)
    assert model.w.unique().tolist() == [begun + 1]
    assert server.model()["partial"] == 0


@pytest.mark.long
@pytest.mark.parametrize("meanwhile", ["its lease ends", "the server is killed", "the server is stopped", "a wipe"])
def test_a_paused_workers_push_is_applied_once(serve, shm, meanwhile):
    server = serve("--lease", 0.5)
    with worker(count_for_ever, server) as sleeper:
        begun = server.model()["version"] + 1
        if meanwhile == "its lease ends":
            wait_until(lambda: not server.model()["workers"])
        elif meanwhile == "the server is killed":
            server.kill()
            server.start()
        elif meanwhile == "a wipe":
            shutil.rmtree(next(shm.iterdir()))
            wait_until(lambda: server.log.count("ready at") == 2)
        else:
            assert server.stop() == 0
            assert exported(server.directory)["w"].eq(begun).all()
            server.start()
        assert server.model()["partial"] == 0
        sleeper.send_signal(signal.SIGCONT)
        for expected in range(2, begun + 5):
            assert list(map(float, sleeper.stdout.readline().split())) == [expected] * 3


@pytest.mark.parametrize("how", ["publish", "load"])
@pytest.mark.long
def test_replacing_the_weights_waits_for_a_push_that_is_under_way(gated, how):
    (gate, server), model = gated(time, "sleep"), Flat(3_000_000)  # a server sleeps only while it waits for one
    with hogwild.SGD(model, lr=0, address=server.address, staleness="plain") as optimizer:
        push(optimizer)
        with worker(count_for_ever, server) as other, RawClient(server.address, "default") as reader:
            version = server.model()["version"]
            model.load_state_dict({"w": torch.full((3_000_000,), 1e6)})
            optimizer.zero_grad()  # or its own push would race with the other's, and could lose some of that
            with gate.stuck_in(optimizer.publish if how == "publish" else optimizer.step):
                other.send_signal(signal.SIGCONT)
                wait_until(lambda: server.model()["version"] > version)
                assert np.unique(reader.weights()).tolist() == [version]
            kill(other)
        (value,) = shared_copy(model, {"address": server.address}).w.unique().tolist()
        assert value >= 1e6


@pytest.mark.long
@pytest.mark.skipif(not loader._sequence_at() or "-v" not in cpu.level(), reason="needs restartable sequences")
def test_a_paused_worker_never_writes_back_a_weight_from_before_the_pause(serve):
    server, model = serve(), Flat(17_000)
    optimizer = hogwild.SGD(model, lr=1, address=server.address, staleness="plain")
    with optimizer, worker(count_in_silence, server) as other:
        for _ in range(300):
            push(optimizer, -1000)
            least = model.w.min().item()
            other.send_signal(signal.SIGCONT)
            time.sleep(0.001)
            assert stop_in_a_block(server, other.pid)
            optimizer.pull()
            assert model.w.min() >= least


def test_a_closed_optimizer_maps_no_shared_memory(serve, shm):
    with hogwild.SGD(Flat(3), address=serve().address) as optimizer:
        push(optimizer)
        assert str(shm) in Path("/proc/self/maps").read_text()
    assert str(shm) not in Path("/proc/self/maps").read_text()


def test_no_step_returns_while_the_server_is_dead(serve):
    server, model = serve(), Flat(3)
    with hogwild.SGD(model, lr=1, address=server.address, timeout=1) as optimizer:
        push(optimizer)
        server.kill()
        with pytest.raises(hogwild.UnreachableError):
            push(optimizer)
        server.start()
        push(optimizer)
        assert (optimizer.transport, model.w.tolist()) == ("journaled", [-2] * 3)


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.long
def test_a_lock_file_that_was_tidied_away_has_auto_choose_shm(serve, shm, replaced):
    server = serve()
    (lock := next(shm.glob("*/lock"))).unlink()
    if replaced:
        lock.touch()
    with hogwild.SGD(model := Flat(1), lr=1, address=server.address) as optimizer:
        push(optimizer)
        assert (optimizer.transport, model.w.item()) == ("shm", -1)


def test_a_policy_that_needs_the_server_has_auto_choose_shm(at, recwarn):
    with hogwild.SGD(Flat(3), staleness="bound:2", **at) as first, hogwild.SGD(Flat(3), **at) as second:
        assert first.transport == second.transport == "shm"
        with pytest.raises(hogwild.MismatchError, match="journaled"):
            hogwild.SGD(Flat(3), transport="journaled", **at)
    assert not recwarn


def test_a_model_may_gain_tensors_groups_and_doubles(at):
    model = nn.ModuleList([Flat(3)])
    with hogwild.SGD(model, lr=1, **at) as optimizer:
        for number in range(40):
            push(optimizer)
            model.append(Flat(100 * number + 1, dtype=torch.float64 if number > 20 else torch.float32))
            optimizer.add_param_group({"params": model[-1].parameters()})
        assert optimizer.transport == "journaled"
    assert [part.w.unique().item() for part in shared_copy(model, at)] == list(range(-40, 1))
