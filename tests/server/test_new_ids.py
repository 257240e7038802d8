"""Rows for new ids that a worker asks for by datagram, through races, kills, pauses and bad datagrams."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from faults import kills, step_through
from support import assert_identical, process_state, wait_until
from tables import any_ids, rows_of, see, table_status
from variants import long

import hogwild
from hogwild._saved.export import state_dict
from hogwild._saved.reading import read_model
from hogwild.engine import new_ids
from hogwild.protocol.lookups import FREE_ID
from hogwild.worker.transports import direct


@pytest.fixture
def requests(monkeypatch):
    """The lookups that a worker which maps the arena has left to the server."""
    made, ask = [], direct._ask
    monkeypatch.setattr(direct, "_ask", lambda shard, lookups: made.extend(lookups) or ask(shard, lookups))
    return made


@pytest.mark.parametrize("transport", ["journaled", "direct"])
def test_new_ids_take_no_request_and_train_as_over_the_wire(at, transport, requests):
    names, results = any_ids(600), []
    for each in (transport, "wire"):
        torch.manual_seed(0)
        table = hogwild.KeyedEmbeddingBag(64, mode="sum")
        with hogwild.Adagrad(table, address=at["address"], name=at["name"] + each, transport=each) as optimizer:
            see(table, names[:1])
            requests.clear()
            for step in range(1, 12):
                optimizer.zero_grad()
                table(names[torch.randint(50 * step, (40, 4))]).sin().sum().backward()
                optimizer.step()
                table.delete(names[step : 4 * step])  # so that slots are used again too
            results.append(table.state_dict())
            assert not requests
    assert_identical(*results)


def test_ids_that_came_by_datagram_count_as_unknown(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(2), **at):
        see(table, torch.arange(100))
        see(table, torch.arange(300))
        assert table_status(at)["unknown"] == pytest.approx(300 / 400, abs=0.01)


def test_a_gradient_follows_an_id_that_has_moved_since_its_call(via):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(16, std=0), lr=1, **via) as optimizer:
        table(torch.tensor([1, 2, 3])).sum().backward()
        table.delete([1, 2])
        table.assign([8, 9], torch.zeros(2, 16))  # in their slots
        table.assign([1], torch.zeros(1, 16))
        optimizer.step()
        assert table.ids().tolist() == [1, 3, 8, 9]
        assert rows_of(table, table.ids())[:, 0].tolist() == [-1, -1, 0, 0]


@contextlib.contextmanager
def sender(server, optimizer):
    """Yields a function that sends a datagram in the optimizer's name, and waits for its answer."""
    shard = optimizer._replica.client.shards[0]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.bind(str(server.arena / "test"))
        own.settimeout(60)
        own.connect(str(server.arena / new_ids.SERVER_FILE))

        def send(ids, **changed):
            words = {"number": 7, "epoch": shard.epoch, "worker": shard.worker, "seq": shard.seq, "tensor": 0} | changed
            own.send(b"short")
            own.send(np.array([*words.values(), *ids], np.int64))
            assert own.recv(64) == np.int64(7).tobytes()

        yield send


def test_bad_and_late_datagrams_give_no_rows(serve):
    server, table = serve(), hogwild.KeyedEmbedding(2, max_rows=5)
    with hogwild.SGD(table, address=server.address) as optimizer, sender(server, optimizer) as send:
        see(table, torch.tensor([1]))
        for changed in ({"epoch": 1}, {"worker": -1}, {"seq": 0}, {"tensor": 1}, {"tensor": -1}):
            send([2], **changed)
        send([2, FREE_ID])
        send(range(2, 7))
        assert table.ids().tolist() == [1]
        send([1, 2, 2])
        assert table.ids().tolist() == [1, 2]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("options", [{"min_count": 2}, {"steps_to_live": 5}])
def test_a_datagram_does_not_get_round_a_tables_rules(serve, options):
    server, table = serve(), hogwild.KeyedEmbedding(2, **options)
    with hogwild.SGD(table, address=server.address) as optimizer, sender(server, optimizer) as send:
        see(table, torch.tensor([1, 1]))
        send([2, 2])
        assert table.ids().tolist() == [1]


def test_a_worker_outwaits_a_paused_server(serve, requests):
    server, table = serve(), hogwild.KeyedEmbedding(2, std=0)

    def pauses(took):
        took()
        os.kill(server.process.pid, signal.SIGSTOP)
        try:
            wait_until(lambda: process_state(server.process.pid) == "T")
            time.sleep(1)
        finally:
            os.kill(server.process.pid, signal.SIGCONT)
        took(), took()

    def step(number):
        optimizer.zero_grad()
        table(torch.tensor([number])).sum().backward()
        optimizer.step()

    with hogwild.SGD(table, lr=1, address=server.address) as optimizer:
        steps = step_through(pauses, step)
        assert_identical(table.state_dict(), {"ids": torch.arange(steps), "weight": -torch.ones(steps, 2)})
        requests.clear()
        table.delete([0])
        step(0)
        assert not requests


def test_new_ids_get_rows_where_there_can_be_no_socket(serve, shm, monkeypatch):
    (deep := shm / ("x" * 120)).mkdir()
    monkeypatch.setenv("HOGWILD_SHM_DIR", str(deep))
    with hogwild.SGD(table := hogwild.KeyedEmbedding(2), address=serve().address, transport="journaled"):
        assert see(table, torch.arange(3)).ne(0).all() and see(table, torch.arange(6)).ne(0).all()
        assert len(table) == 6


def test_rows_survive_kills_of_the_server_as_they_are_added(serve):
    server, table = serve(), hogwild.KeyedEmbedding(64, std=0)

    def step(number):
        optimizer.zero_grad()
        table(torch.arange(200) + 100 * number).sum().backward()
        optimizer.step()

    with hogwild.SGD(table, lr=1, address=server.address, transport="journaled") as optimizer:
        steps = step_through(kills(server, at_random=5, blocks=0), step)
        expected = torch.full((100 * steps + 100, 64), -2.0)
        expected[:100] = expected[-100:] = -1
        assert_identical(table.state_dict(), {"ids": torch.arange(len(expected)), "weight": expected})


# All workers meet the same new ids at about the same time. Each trains a table of its own as well, which no race
# touches, and writes its number of steps after each.
WORKER = """
import itertools, os, sys, torch, hogwild
torch.set_num_threads(1)
lane, steps = int(sys.argv[2]), os.open(sys.argv[3], os.O_WRONLY | os.O_CREAT)
model = torch.nn.ModuleList(hogwild.KeyedEmbedding(16, std=0) for _ in range(2))
with hogwild.SGD(model, lr=1, staleness="plain", address=sys.argv[1], name="default") as optimizer:
    for step in itertools.count():
        optimizer.zero_grad()
        common = torch.arange(40) + optimizer.version // 4 * 20
        model[0](common).backward(-(common % 101 + 1.0)[:, None].expand(-1, 16))
        model[1](torch.arange(30) + 30 * step + (lane << 32)).backward(torch.full((30, 16), -1.0 - lane))
        optimizer.step()
        os.pwrite(steps, (step + 1).to_bytes(8), 0)
"""


@pytest.mark.parametrize("count", [3, *long(6)])
def test_workers_that_are_killed_among_new_ids_leave_every_row_right(serve, tmp_path, count):
    server, chance, workers = serve(), random.Random(0), []
    model = torch.nn.ModuleList(hogwild.KeyedEmbedding(16, std=0) for _ in range(2))

    def steps(lane):
        return int.from_bytes(path.read_bytes()) if (path := tmp_path / f"steps-{lane}").exists() else 0

    def check(saved):
        common, own = saved["0.ids"], saved["1.ids"]
        assert len(common.unique()) == len(common) and len(own.unique()) == len(own)
        assert (saved["0.weight"] % (common % 101 + 1)[:, None]).eq(0).all()
        assert (saved["1.weight"].eq((own >> 32)[:, None] + 1) | saved["1.weight"].eq(0)).all()

    with hogwild.SGD(model, lr=1, staleness="plain", address=server.address, name="default") as optimizer:
        try:
            for lane in range(count):
                while len(workers) < min(lane + 3, count):
                    own = map(str, (server.address, len(workers), tmp_path / f"steps-{len(workers)}"))
                    workers.append(subprocess.Popen([sys.executable, "-c", WORKER, *own]))
                wait_until(lambda: all(steps(each) > 20 for each in range(lane, len(workers))), 120)  # noqa: B023
                optimizer.checkpoint()
                check(state_dict(read_model(server.directory)))
                time.sleep(chance.uniform(0, 0.01))
                assert workers[lane].poll() is None
                workers[lane].kill()
                workers[lane].wait(60)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait(60)
        optimizer.checkpoint()
        check(saved := state_dict(read_model(server.directory)))
        assert_identical(saved, dict(model.state_dict()))
    for lane in range(count):
        trained = saved["1.weight"][saved["1.ids"] >> 32 == lane].ne(0)
        assert trained.sum() in (16 * 30 * steps(lane), 16 * 30 * (steps(lane) + 1))
