"""Kills, pauses and lost messages."""

import contextlib
import itertools
import random
import secrets
import signal
import subprocess
import sys
import threading
import time

import msgpack
import numpy as np
import pytest
import torch
import zmq
from faults import kills, pause_server_in_a_block, repaired_blocks, step_through
from support import ROOT, Flat, RawClient, assert_identical, free_port, push, resident_bytes, shared_copy, wait_until
from torch import nn
from variants import long

import hogwild
from hogwild.engine.model import SharedModel
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow

journalled = pytest.mark.parametrize("transport", ["wire", "shm"])
everywhere = pytest.mark.parametrize("transport", ["wire", *long("shm", "direct"), "journaled"])


@pytest.mark.long
@journalled
def test_a_hundred_kills_lose_and_repeat_nothing(serve, transport):
    server, model = serve(), Flat(4_000_000)
    with hogwild.SGD(model, lr=1, address=server.address, transport=transport) as optimizer:
        model.w.grad = torch.ones_like(model.w)
        steps = step_through(kills(server, 100, blocks=3), lambda _: optimizer.step())
        assert optimizer.transport == transport
    assert model.w.eq(-steps).all()
    assert shared_copy(model, {"address": server.address}).w.eq(-steps).all()
    assert (optimizer.version, server.model()["partial"]) == (steps, 0)


@pytest.mark.long
@journalled
def test_kills_lose_and_repeat_nothing_with_a_secret(serve, transport, monkeypatch):
    monkeypatch.setenv("HOGWILD_SECRET", secrets.token_hex(32))
    server, model = serve(), Flat(1_000_000)
    with hogwild.SGD(model, lr=1, address=server.address, transport=transport) as optimizer:
        model.w.grad = torch.ones_like(model.w)
        steps = step_through(kills(server, 10, blocks=0), lambda _: optimizer.step())
    assert model.w.eq(-steps).all()
    assert optimizer.version == steps


@pytest.mark.parametrize(
    ("transport", "sparse", "count"),
    [("shm", True, 2), *long(*itertools.product(["wire", "shm"], [False, True], [15]))],
)
def test_adam_ends_bit_identical_to_an_undisturbed_run(serve, at, transport, sparse, count):
    server, noise = serve(), torch.randn(8000, 256)

    def start(**where):
        model = nn.Sequential(nn.Embedding(16_000 if sparse else 8000, 256, sparse=sparse), Flat(3))
        model[0].weight.data.zero_()
        optimizer = hogwild.Adam(model, amsgrad=True, weight_decay=0.1, transport=transport, **where)

        def step(number):
            ids = torch.arange(number % 2, 16_000, 2)[None]
            values = noise * (number % 7 - 3)
            rows = torch.sparse_coo_tensor(ids, values, (16_000, 256), is_coalesced=True, check_invariants=False)
            model[0].weight.grad = rows if sparse else values
            model[1].w.grad = values[0, :3] if number % 3 else None
            optimizer.step()
            optimizer.report_progress(counts={"steps": 1})

        return model, optimizer, step

    model, optimizer, step = start(address=server.address)
    steps = step_through(kills(server, count, blocks=min(count, 3)), step)
    calm_model, calm_optimizer, calm_step = start(**at)
    for number in range(steps):
        calm_step(number)
    assert_identical(model.state_dict(), calm_model.state_dict())
    assert_identical(optimizer.state_dict()["state"], calm_optimizer.state_dict()["state"])
    assert optimizer.version == server.model()["counters"]["steps"] == steps


@pytest.mark.long
def test_a_direct_worker_trains_through_kills_beside_a_journalled_one(serve):
    server, models = serve(), [nn.Sequential(Flat(2_000_000), Flat(2_000_000)) for _ in range(2)]
    at = {"address": server.address, "name": "default", "staleness": "plain"}
    optimizers = [hogwild.SGD(m, lr=1, transport=t, **at) for m, t in zip(models, ("shm", "direct"), strict=True)]
    for number, model in enumerate(models):
        model[number].w.grad = torch.ones(2_000_000)
    counts = []

    def faults(_):
        counts.append(step_through(kills(server, 15, blocks=2), lambda _: optimizers[0].step()))

    counts.append(step_through(faults, lambda _: optimizers[1].step()))
    assert [part.w.unique().tolist() for part in shared_copy(models[0], at)] == [[-counts[0]], [-counts[1]]]
    assert server.model()["version"] == sum(counts)


@everywhere
def test_clean_stops_in_mid_run_lose_and_repeat_nothing(serve, transport):
    server, model = serve(), Flat(500_000)

    def stops(took):
        for number in (signal.SIGTERM, signal.SIGINT) * 2:
            took()
            assert server.stop(number) == 0
            server.start()
        took()

    with hogwild.SGD(model, lr=1, address=server.address, transport=transport) as optimizer:
        steps = step_through(stops, lambda _: push(optimizer))
    assert shared_copy(model, {"address": server.address}).w.eq(-steps).all()
    assert server.log.count("restored model") == 4


@contextlib.contextmanager
def lossy_relay(address):
    """Loses some requests and replies, and sends some requests twice."""
    context, done, faults = zmq.Context(), threading.Event(), {"request": 0, "reply": 0, "twice": 0}
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    port = front.bind_to_random_port("tcp://127.0.0.1")
    back.connect(address)

    def relay():
        chance, peer = random.Random(0), None
        while not done.is_set():
            for socket in zmq.select([front, back], [], [], 0.05)[0]:
                frames = socket.recv_multipart()
                peer = frames.pop(0) if socket is front else peer
                kind = msgpack.unpackb(frames[0])["type"]
                fault = chance.choice([None, None, None, "request", "twice"]) if kind in ("push", "report") else None
                fault = "reply" if kind in ("done", "progress") and chance.random() < 0.2 else fault
                if fault:
                    faults[fault] += 1
                for _ in range({None: 1, "twice": 2}.get(fault, 0)):
                    back.send_multipart(frames) if socket is front else front.send_multipart([peer, *frames])

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield f"127.0.0.1:{port}", faults
    finally:
        done.set()
        thread.join(30)
        context.destroy(0)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", *long("shm")])
def test_lost_and_duplicated_messages_change_nothing(at, transport):
    model = Flat(100_000)
    with lossy_relay(at["address"]) as (address, faults):
        with hogwild.SGD(model, lr=1, address=address, name=at["name"], transport=transport) as optimizer:
            for step in range(1, 16):
                push(optimizer, step)
                assert optimizer.report_progress(counts={"steps": 1}).counters == {"steps": step}
                assert model.w.eq(-step * (step + 1) / 2).all()
    assert min(faults.values()) > 0


@pytest.mark.parametrize("transport", ["wire", *long("shm", "direct", "journaled")])
def test_a_dead_server_is_an_error_not_a_hang_and_its_return_is_taken_up(serve, transport):
    server, model = serve(), Flat(3)
    with hogwild.SGD(model, lr=1, address=server.address, transport=transport, timeout=1) as optimizer:
        server.kill()
        with pytest.raises(hogwild.UnreachableError, match=server.address):
            wait_until(lambda: push(optimizer))
        server.start()
        push(optimizer)
        assert model.w.eq(-optimizer.version).all()


@everywhere
def test_a_silent_worker_is_let_go_and_returns_with_nothing_lost(serve, shm, transport):
    server, model = serve("--lease", 0.2), Flat(3)
    with hogwild.SGD(model, lr=1, address=server.address, transport=transport) as optimizer:
        push(optimizer)
        wait_until(lambda: not server.model()["workers"])
        assert transport == "journaled" or not [*shm.rglob("buffer-*"), *shm.rglob("journal-*")]
        push(optimizer)
    assert model.w.eq(-2).all()


@pytest.mark.long
def test_a_paused_server_expires_nobody(serve):
    server = serve("--lease", 2)
    with hogwild.SGD(Flat(3), address=server.address):
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        server.process.send_signal(signal.SIGCONT)
        assert len(server.model()["workers"]) == 1


def test_a_push_whose_worker_died_too_is_reported_as_partial(serve, shm):
    server, gradient = serve("--lease", 0.5), np.ones(8_000_000, np.float32)
    with RawClient(server.address) as client:
        client.register(len(gradient))
    first_weight = SharedModel.open(next(shm.glob("*/model-*"))).arrays[0, "weights"][:1]

    def cut_one_short():
        before, deadline = first_weight[0], time.monotonic() + 60
        with RawClient(server.address) as client:
            client.join().send_push(gradient)
            while first_weight[0] == before:
                assert time.monotonic() < deadline
            server.kill()
        return "open pushes: 1" in server.start().log

    wait_until(cut_one_short, 120)
    wait_until(lambda: server.model("raw")["partial"] == 1)
    assert "only partly applied" in server.log


@pytest.mark.long
@pytest.mark.usefixtures("any_socket")
@pytest.mark.parametrize(("transport", "files"), [("shm", "buffer-*"), ("journaled", "push-*")])
def test_a_killed_worker_is_noticed_and_its_buffer_freed(serve, shm, transport, files):
    server = serve()
    make = f"hogwild.SGD(torch.nn.Linear(1, 1), address=sys.argv[1], transport={transport!r})"
    script = f"import hogwild, sys, torch; o = {make}; input('\\n')"
    with subprocess.Popen([sys.executable, "-c", script, server.address], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        assert list(shm.rglob(files))
        worker.kill()
    wait_until(lambda: not server.model()["workers"], 20)  # well within its lease
    assert not [*shm.rglob(files), *shm.rglob("journal-*")]


@pytest.mark.long
def test_thousands_of_short_lived_workers_leave_the_server_no_larger(serve, shm):
    server = serve()

    def come_and_go(count):
        for number in range(count):
            with RawClient(server.address) as client:
                client.join().ask("attach", transport="shm", bytes=4000, seq=1, **client.member)
                client.push(np.ones(1000), 2)
                if number % 10 == 0:  # the rest vanish without a word
                    client.ask("leave", seq=3, **client.member)
            if number % 500 == 499:
                wait_until(lambda: not server.model("raw")["workers"])
        return sum(path.stat().st_size for path in shm.rglob("*")), resident_bytes(server.process.pid)

    with RawClient(server.address) as first:
        first.register(1000)
        first.ask("join", model="raw", token=1, staleness="plain")  # which the model then keeps
        first.join()
    shared_before, resident_before = come_and_go(2500)  # until every slot is taken, it may grow
    shared_after, resident_after = come_and_go(1500)
    assert shared_after == shared_before
    assert resident_after < resident_before + (8 << 20)
    assert server.model("raw")["version"] == 4000
    with RawClient(server.address) as returning:  # its place has been given away
        returning.member = first.member
        assert returning.push(np.ones(1000))["code"] == "expired"
        assert (returning.weights() == -4000).all()


def test_a_worker_whose_id_expired_rejoins_and_loses_nothing(at):
    model = Flat(3)
    with hogwild.SGD(model, lr=1, **at) as optimizer, RawClient(at["address"]) as client:
        link = optimizer._replica.client.shards[0]
        old = link.worker
        client.ask("leave", model=at["name"], worker=old, epoch=link.epoch, seq=link.seq + 1)
        push(optimizer)
        assert link.worker != old
    assert model.w.eq(-1).all()


def test_a_scripts_own_server_is_restarted(shm):
    model = Flat(3)
    with hogwild.Server() as server, hogwild.SGD(model, lr=1, address=server.address) as optimizer:
        push(optimizer)
        subprocess.run(["kill", "-9", str(status(server.address)["servers"][0]["pid"])], check=True, timeout=30)
        push(optimizer)
    assert model.w.eq(-2).all()
    assert not list(shm.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("chaos", ["chaos.py", "chaos_share.py"])
def test_every_element_matches_the_ledger_through_kills_pauses_and_signals(chaos):
    result = subprocess.run([sys.executable, ROOT / "tests" / chaos, "--kills=20"], capture_output=True, timeout=220)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.long
@journalled
def test_a_push_that_a_kill_cut_short_is_finished_after_a_clean_stop(serve, at, transport):
    server, noise = serve(), torch.randn(3_000_000)

    def start(**where):
        optimizer = hogwild.Adam(model := Flat(len(noise)), transport=transport, **where)

        def step(number):
            model.w.grad = noise * (number % 5 - 2)
            optimizer.step()

        return optimizer, step

    def faults(took):
        while repaired_blocks(server) < 3:
            took()
            pause_server_in_a_block(server)
            server.kill()
            address, server.address = server.address, f"127.0.0.1:{free_port()}"  # where no retry can reach it
            assert server.start().stop() == 0
            server.address = address
            server.start()

    (optimizer, step), (calm, calm_step) = start(address=server.address), start(**at)
    with optimizer, calm:
        for number in range(step_through(faults, step)):
            calm_step(number)
        assert_identical(optimizer.param_groups[0]["params"], calm.param_groups[0]["params"])
        assert_identical(optimizer.state_dict()["state"], calm.state_dict()["state"])
        assert (optimizer.version, server.model()["partial"]) == (calm.version, 0)
