"""Whichever one operation of the server fails, every change happens whole or not at all, and nothing is lost."""

import functools
import itertools
import shutil

import pytest
import torch
from commands import exported
from failures import Failure
from gates import in_servers
from support import Flat, ServerProcess
from torch import nn
from variants import long

import hogwild
from hogwild.worker.client import queries

pytestmark = pytest.mark.filterwarnings("ignore:using the slower wire transport")


class Ledger:
    """Each push adds one to the dense weights, and to the rows that it names."""

    def __init__(self, address, name, transport):
        self.options = {"address": address, "name": name, "transport": transport, "lr": 1, "staleness": "plain"}
        self.model = nn.ModuleDict({"dense": Flat(300), "table": hogwild.KeyedEmbedding(2, std=0, max_rows=5000)})
        self.model["counted"] = hogwild.KeyedEmbedding(1, std=0, min_count=2)
        self.acknowledged, self.unknown, self.errors = [], [], []

    def retried(self, action):
        """Only one operation fails, so a second try must work."""
        try:
            return action()
        except hogwild.HogwildError as error:
            self.errors.append(str(error))
            return action()

    def step(self, rows):
        def look_up():
            self.optimizer.zero_grad()
            self.model["counted"](torch.arange(rows))
            (-self.model["table"](torch.arange(rows)).sum() - self.model["dense"].w.sum()).backward()
            if len(self.model["table"]) < rows:
                raise hogwild.LimitError("its new ids were turned away")

        def push():
            self.unknown.append(rows)
            self.optimizer.step()
            self.acknowledged.append(self.unknown.pop())

        self.retried(look_up)
        self.retried(push)

    def train(self):
        self.optimizer = self.retried(lambda: hogwild.SGD(self.model, **self.options))
        self.step(10)
        self.retried(lambda: self.optimizer.report(loss=1.0))
        self.step(700)  # which needs a larger index
        self.model["late"] = Flat(5).requires_grad_(False)
        self.model["late"].w.data.fill_(7)
        self.retried(self.optimizer.publish)
        self.retried(lambda: self.optimizer.checkpoint("best"))
        self.step(1400)
        self.optimizer.close()

    def check(self, saved):
        (count,) = saved["dense.w"].unique().tolist()
        assert count in (len(self.acknowledged), len(self.acknowledged) + len(self.unknown)), self.errors
        pushes = self.acknowledged + (self.unknown if count > len(self.acknowledged) else [])
        assert saved["table.ids"].tolist() == list(range(1400)), self.errors
        assert saved["table.weight"].tolist() == [[sum(row < rows for rows in pushes)] * 2 for row in range(1400)]
        assert len(saved["counted.ids"].unique()) == len(saved["counted.ids"])
        assert saved["late.w"].tolist() == [7] * 5
        assert not [text for text in self.errors if "the server failed" in text]


@pytest.fixture
def failure(tmp_path, shm):
    return Failure(tmp_path, tmp_path / "run", shm)


@pytest.mark.parametrize("stride", [13, 1])
@pytest.mark.parametrize("transport", ["journaled", "wire"])
@pytest.mark.long
def test_while_it_serves(serve, failure, tmp_path, transport, stride):
    with in_servers(failure.install):
        server = serve("--checkpoint-every", 0, directory=tmp_path / "run")
    errors = 0
    for number in itertools.count(1, stride):
        ledger = Ledger(server.address, name := f"model-{number}", transport)
        with failure.at(number) as happened:
            ledger.train()
        queries.checkpoint(server.address, 30)
        ledger.check(exported(server.directory, f"--name={name}"))
        assert exported(server.directory, f"--name={name}", "--checkpoint=best")["dense.w"].min() >= 2
        with failure.at(number):
            ledger.retried(functools.partial(queries.delete, server.address, name, 30))
        assert not (queries.status(server.address, 30)["models"] or list(server.arena.glob("*/table")))
        shutil.rmtree(server.directory / "checkpoints")
        errors += len(ledger.errors)
        if not happened:
            break
    assert number > 200 and errors > 100 // stride


@pytest.mark.parametrize("stride", [29, *long(1)])
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_while_it_starts_and_stops(serve, failure, tmp_path, ending, stride):
    server = serve(directory=tmp_path / "run", bind=f"ipc://{tmp_path}/s")  # over so many starts, a port may be taken
    (ledger := Ledger(server.address, "default", "wire")).train()
    for number in itertools.count(1, stride):
        getattr(server, ending)()
        failing = ServerProcess(directory=server.directory, bind=server.address)
        with failure.at(number) as happened, in_servers(failure.install):
            try:
                failing.start()
            except AssertionError:
                assert "Traceback" not in failing.log
            else:
                failing.stop() if ending == "stop" else failing.kill()
        failing.discard()
        queries.checkpoint(server.start().address, 30)
        ledger.check(exported(server.directory))
        assert not list(server.directory.rglob("*.damaged"))
        if not happened:
            break
    assert number > 20
