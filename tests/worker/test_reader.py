"""`hogwild.Reader`, and `hogwild.pull` beside threads. The oracles are the trainer's own weights, and exports."""

import asyncio
import contextlib
import copy
import multiprocessing
import os
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import cli, error_line, exported, model_status, push, wait_until
from torch import nn

import hogwild
from hogwild.protocol import messages as m
from hogwild.worker.client import changes
from hogwild.worker.client.connection import Connection, ask

pytestmark = pytest.mark.filterwarnings("ignore:the training of .* would go on")
IDS = torch.arange(6) * 10**12


class Counts(nn.Module):
    """Each step adds one to the rows and to the dense weight, so they agree in any one version."""

    def __init__(self):
        super().__init__()
        self.rows, self.dense = hogwild.KeyedEmbedding(1, std=0.0), nn.Parameter(torch.zeros(1))

    def forward(self, ids=IDS):
        dense = self.dense.clone()
        time.sleep(0 if self.training else 0.001)
        return torch.cat([self.rows(ids)[:, 0], dense])


def count(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (-model().sum()).backward()
        optimizer.step()


def counted(steps, tag=None, **at):
    with hogwild.SGD(model := Counts(), lr=1.0, staleness="plain", **at) as optimizer:
        count(model, optimizer, steps)
        if tag:
            optimizer.checkpoint(tag)


def value_of(call):
    (value,) = set(call().tolist())
    return value


@contextlib.contextmanager
def in_threads(work, threads=3):
    def repeat():
        calls = 0
        while not (done.is_set() and calls):
            work()
            calls += 1

    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            done.set()
        for each in running:
            each.result(60)


class Everything(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.keyed = hogwild.KeyedEmbedding(4, max_rows=900, steps_to_live=20)
        self.fixed, self.small = hogwild.EmbeddingBag(5000, 4), hogwild.Embedding(50, 4)
        self.sparse = nn.Embedding(5000, 4, sparse=True, dtype=dtype)
        self.layers = nn.Sequential(nn.Linear(4, 3000), nn.BatchNorm1d(3000), nn.Linear(3000, 1)).to(dtype)
        self.frozen = nn.Parameter(torch.randn(3000, 4), requires_grad=False)

    def forward(self, ids):
        rows = self.keyed(ids << 30) + self.fixed(ids[:, None]) + self.small(ids % 50) + self.sparse(ids)
        return self.layers(rows.to(self.sparse.weight.dtype))


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    assert not [key for key in state if not torch.equal(state[key], expected[key].to(state[key].dtype))]


def state_of(reader):
    with reader.model() as model:
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("how", ["wire", "shm", "direct", "journaled", "shards", "small pages"])
def test_after_any_changes_it_has_the_servers_weights(how, at, shards, monkeypatch):
    at |= {"address": ",".join(shards)} if how == "shards" else {}
    monkeypatch.setattr(changes, "_PAGE_BYTES", 1000 if how == "small pages" else changes._PAGE_BYTES)
    draw, model = random.Random(0), Everything()
    optimizer = hogwild.SGD(model, lr=1e-4, transport="auto" if how in ("shards", "small pages") else how, **at)

    def step():
        optimizer.zero_grad()
        model(torch.randint(5000, (200,))).square().mean().backward()
        optimizer.step()

    actions = [
        step, step, step,
        lambda: model.keyed.delete(model.keyed.ids()[::7]),
        lambda: model.keyed.assign(torch.arange(5), torch.randn(5, 4)),
        lambda: model.fixed.assign(torch.tensor([3, 4999]), torch.randn(2, 4)),
        lambda: (model.frozen.data[draw.randrange(3000)].add_(1), step()),
        lambda: (model.layers[2].weight.data.clamp_(-0.01, 0.01), step()),
        lambda: (model.load_state_dict(Everything().state_dict()), optimizer.publish()),
    ]  # fmt: skip
    with optimizer, hogwild.Reader(Everything(), every=1000, **at) as reader:
        for action in actions + draw.choices(actions[:-1], k=20):
            action()
            model.keyed.ids()  # which removes the rows that have expired
            assert reader.refresh() == optimizer.version
            hogwild.pull(pulled := Everything(), **at)
            assert_same(state_of(reader), pulled.state_dict())
        ids, queries = torch.arange(0, 5000, 9), torch.randn(3, 4)
        torch.testing.assert_close(reader(ids), pulled.eval()(ids))
        with reader.model() as served:
            assert len(served.keyed) == len(pulled.keyed) and torch.equal(served.keyed.ids(), pulled.keyed.ids())
            torch.testing.assert_close(served.keyed.topk(queries, 5), pulled.keyed.topk(queries, 5))


@pytest.mark.parametrize("keyed", [False, True])
def test_a_refresh_moves_only_the_rows_that_changed(keyed, at, monkeypatch):
    def make():
        return hogwild.KeyedEmbedding(64) if keyed else hogwild.Embedding(50_000, 64)

    def step(ids):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()

    with hogwild.Adagrad(table := make(), **at) as optimizer:
        step(torch.arange(50_000))
        with hogwild.Reader(make(), every=1000, **at) as reader:
            step(ids := torch.randperm(50_000)[:1000])
            sizes, call = [], Connection.call
            monkeypatch.setattr(Connection, "call", lambda *a, **k: sizes.append((got := call(*a, **k)).size) or got)
            reader.refresh()
            reader.refresh()
            assert sizes == [1000 * (256 + 8 + 8 * keyed), 0]
            assert torch.equal(reader(ids), table(ids))


@pytest.mark.parametrize("transport", ["wire", "journaled"])
def test_while_a_worker_trains_each_call_sees_one_version(transport, at):
    def serve():
        with reader.model() as model:
            seen.add(value := value_of(model))
            assert value == reader.version

    seen = set()
    optimizer = hogwild.SGD(model := Counts(), lr=1.0, staleness="plain", transport=transport, **at)
    count(model, optimizer, 1)
    with optimizer, hogwild.Reader(Counts(), every=0.01, **at) as reader, in_threads(serve):
        wait_until(lambda: count(model, optimizer, 20) or len(seen) > 10)


def test_a_long_call_holds_up_the_refresh_but_not_other_calls(at):
    counted(1, **at)
    with hogwild.Reader(Counts(), every=0.01, **at) as reader, ThreadPoolExecutor() as pool:
        with reader.model() as model:
            pool.submit(counted, 1, **at).result(30)
            refresh = pool.submit(reader.refresh)
            assert [pool.submit(value_of, reader).result(30) for _ in range(100)] == [1] * 100
            assert value_of(model) == 1 and not refresh.done()
            with pytest.raises(hogwild.HogwildError, match="inside a call"):
                reader.refresh()
        assert refresh.result(30) == value_of(reader) == 2


def test_a_refresh_gets_in_between_two_long_calls_of_one_thread(at):
    counted(1, **at)
    with hogwild.Reader(Counts(), every=1000, **at) as reader, ThreadPoolExecutor() as pool:
        counted(1, **at)
        with reader.model():
            refresh = pool.submit(reader.refresh)
            wait_until(lambda: reader._follower.gate._writer)
        assert value_of(reader) == refresh.result(30) == 2


def test_coroutines_whose_blocks_overlap_get_refreshes_and_leave_the_grad_mode(at):
    async def handle(delay):
        await asyncio.sleep(delay)
        while True:
            async with reader.model() as model:
                before = value_of(model)
                await asyncio.sleep(0.02)
                assert not model.dense.requires_grad and value_of(reader) == before
            if before == 2:
                return

    async def main():
        handlers = asyncio.gather(handle(0), handle(0.01))
        await asyncio.to_thread(counted, 1, **at)
        await asyncio.wait_for(handlers, 60)

    counted(1, **at)
    with hogwild.Reader(served := Counts(), every=0.05, **at) as reader:
        asyncio.run(main())
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and served.dense.requires_grad


def test_a_generator_that_moves_to_another_thread_leaves_the_first_able_to_train(at):
    def answers():
        with reader.model() as model:
            for _ in range(2):
                yield (model.dense * 2).requires_grad

    counted(1, **at)
    with hogwild.Reader(Counts(), **at) as reader, ThreadPoolExecutor(1) as pool:
        first = next(stream := answers())
        assert [first, *pool.submit(list, stream).result(30)] == [False, False]
        counted(1, **at)
        assert reader.refresh() == 2


def test_a_result_that_is_a_view_of_the_weights_stays_as_it_was(at):
    class Views(Counts):
        def forward(self):
            return {"first": self.dense[:1]}

    counted(1, **at)
    with hogwild.Reader(Views(), **at) as reader:
        result = reader()
        counted(1, **at)
        assert (reader.refresh(), result["first"].item(), reader()["first"].item()) == (2, 1, 2)


def test_it_serves_a_part_of_the_model_only_if_it_is_told_to(at):
    def layers(count):
        return nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))

    with hogwild.SGD(model := layers(2), **at) as optimizer, hogwild.Reader(layers(2), every=1000, **at) as reader:
        with pytest.raises(hogwild.MismatchError, match=r"'1.weight' is not here.*strict=False"):
            hogwild.Reader(layers(1), **at)
        with hogwild.Reader(part := layers(1), strict=False, **at):
            assert torch.equal(part[0].weight, model[0].weight)
        optimizer.add_param_group({"params": model.append(nn.Linear(1, 1))[2].parameters()})
        push(optimizer)
        with pytest.raises(hogwild.MismatchError, match=r"'2.weight' is not here"):
            reader.refresh()
        assert reader.version == 0


def test_it_outlasts_its_server_and_takes_a_rollback_or_a_fresh_start_whole(serve):
    server = serve()
    counted(3, "good", address=server.address)
    with hogwild.SGD(model := Counts(), lr=1.0, address=server.address) as optimizer:
        count(model, optimizer, 5)
        model.rows.assign([7], torch.ones(1, 1))
    with hogwild.Reader(Counts(), server.address, every=0.02) as reader, in_threads(lambda: value_of(reader)):
        server.stop()
        wait_until(lambda: reader.age > 0.3)
        assert (value_of(reader), reader.version) == (8, 8)
        assert cli("rollback", server.directory, "good").returncode == 0
        server.start()
        wait_until(lambda: value_of(reader) == 3)
        assert state_of(reader)["rows.ids"].tolist() == IDS.tolist()
        (listed,) = server.model()["readers"]
        assert listed["lag"] == 0 and "reader" in cli("status", "--address", server.address).stdout


def test_a_fresh_start_comes_whole(at):
    counted(3, **at)
    with hogwild.Reader(Counts(), every=1000, **at) as reader:
        counted(1, fresh=True, **at)
        assert reader.refresh() == value_of(reader) == 1
    wait_until(lambda: not model_status(at)["readers"])


def test_it_keeps_its_weights_while_a_shard_is_down_or_has_lost_pushes(serve):
    servers = [serve("--checkpoint-every", 0) for _ in range(2)]
    address = ",".join(each.address for each in servers)
    counted(2, "two", address=address)
    counted(3, address=address)
    with hogwild.Reader(Counts(), address, timeout=1) as reader:
        servers[1].lose_memory()
        with pytest.raises(hogwild.UnreachableError):
            reader.refresh()
        servers[1].start()
        with pytest.raises(hogwild.MismatchError, match="lacks pushes"):
            reader.refresh()
        assert value_of(reader) == 5
        reader.pin("two")
        assert value_of(reader) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pinned_reader_is_its_tags_export_and_follows_the_tag(dtype, serve):
    def step():
        optimizer.zero_grad()
        model(torch.randint(5000, (200,))).square().mean().backward()
        optimizer.step()

    server = serve()
    with hogwild.SGD(model := Everything(dtype), lr=1e-3, address=server.address) as optimizer:
        for tag in ("monday", "tuesday", None):
            step()
            optimizer.checkpoint(tag)
        with hogwild.Reader(Everything(), server.address, checkpoint="monday", every=0.05) as reader:
            assert_same(state_of(reader), exported(server.directory, "--checkpoint=monday"))
            with pytest.raises(hogwild.CheckpointError, match="has no checkpoint 'friday'"):
                reader.pin("friday")
            assert reader.refresh() == 1
            reader.pin("tuesday")
            assert reader.version == 2
            step()
            optimizer.checkpoint("tuesday")
            wait_until(lambda: reader.version == 4)
            assert_same(state_of(reader), exported(server.directory, "--checkpoint=tuesday"))
            step()
            reader.pin(None)
            assert reader.version == 5


def test_it_never_serves_weights_that_have_overflowed(at):
    with hogwild.SGD(model := Counts(), lr=1.0, **at) as optimizer:
        count(model, optimizer, 1)
        with hogwild.Reader(Counts(), every=1000, **at) as reader:
            optimizer.param_groups[0]["lr"] = 3e38
            count(model, optimizer, 2)
            with pytest.raises(hogwild.RejectedError, match="has overflowed"):
                reader.refresh()
            assert value_of(reader) == 1


def test_or_that_its_own_precision_cannot_hold(at):
    with hogwild.SGD(model := Counts(), lr=1e5, **at) as optimizer:
        count(model, optimizer, 1)
    with pytest.raises(hogwild.RejectedError, match="too large for float16"):
        hogwild.Reader(Counts().half(), **at)


def test_a_pin_to_a_number_outlasts_that_checkpoint(serve):
    server = serve("--keep", 1)
    with hogwild.SGD(model := Counts(), lr=1.0, address=server.address) as optimizer:
        count(model, optimizer, 1)
        optimizer.checkpoint()
        with hogwild.Reader(Counts(), server.address, checkpoint=1) as reader:
            count(model, optimizer, 1)
            optimizer.checkpoint()
            assert reader.refresh() == value_of(reader) == 1
        with pytest.raises(hogwild.CheckpointError, match="Newer saves replace"):
            hogwild.Reader(Counts(), server.address, checkpoint=1)


def forking_service(at):
    counted(1, **at)
    reader = hogwild.Reader(Counts(), every=0.01, **at)
    children = []
    for _ in range(3):
        if not (child := os.fork()):
            with contextlib.suppress(BaseException):
                wait_until(lambda: value_of(reader) == 3)
                reader.close()
                os._exit(0)
            os._exit(1)
        children.append(child)
    wait_until(lambda: len(model_status(at)["readers"]) == 4)
    counted(2, **at)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    assert reader.refresh() == value_of(reader) == 3


@pytest.mark.long
def test_it_goes_on_refreshing_in_forks(any_socket, serve):
    at = {"address": serve().address, "name": "default"}
    (process := multiprocessing.get_context("spawn").Process(target=forking_service, args=(at,))).start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_it_waits_for_the_model_and_refuses_misuse(at):
    with ThreadPoolExecutor() as pool:
        made = pool.submit(hogwild.Reader, served := Counts(), **at)
        with hogwild.SGD(model := Counts(), **at):
            reader = made.result(60)
            for used in (model, served):
                with pytest.raises(hogwild.HogwildError, match="a module of its own"):
                    hogwild.Reader(used, **at)
    with pytest.raises(hogwild.MismatchError, match="'weight'"):
        hogwild.Reader(nn.Linear(1, 1), **at)
    with pytest.raises(hogwild.CheckpointError, match="no folder"):
        reader.pin("best")
    with pytest.raises(ValueError, match="above 0"):
        hogwild.Reader(Counts(), every=0, **at)
    reader.close()
    with pytest.raises(hogwild.HogwildError, match="closed"):
        reader()


def test_a_read_only_secret_reads_and_does_nothing_else(serve, monkeypatch):
    assert "made from the server's" in error_line(cli("keygen", "--read-only"))
    monkeypatch.setenv("HOGWILD_SECRET", secret := secrets.token_hex(32))
    server = serve()
    counted(2, "two", address=server.address)
    monkeypatch.setenv("HOGWILD_SECRET", read_only := cli("keygen", "--read-only").stdout.strip())
    with hogwild.Reader(Counts(), server.address, checkpoint="two") as reader:
        hogwild.pull(pulled := Counts().eval(), server.address)
        assert value_of(reader) == value_of(pulled) == 2 and secret not in read_only
    name, writes = (
        {"model": "default"},
        [lambda: hogwild.SGD(Counts(), address=server.address), lambda: pulled.rows.delete(IDS)],
    )
    refused = m.Checkpoint(), m.Delete(**name), m.Report(**name, stop=True), m.Fetch(**name, arrays=(), worker=1)
    for write in (*writes, *(lambda each=each: ask(server.address, each, 30) for each in refused)):
        with pytest.raises(hogwild.AuthenticationError, match="read-only"):
            write()
    assert (server.model()["version"], server.model()["stopped"]) == (2, False)
    assert "cannot use a read-only secret" in error_line(cli("serve", "--dir", server.directory / "other"))
    monkeypatch.setenv("HOGWILD_SECRET", read_only[:-1])
    assert "not whole" in error_line(cli("status", "--address", server.address))


def test_pull_is_safe_beside_threads_that_call_the_model_or_its_tables(at):
    counted(2, **at)
    hogwild.pull(served := Counts().eval(), **at)
    with in_threads(lambda: value_of(served)), in_threads(lambda: served.rows.topk(torch.ones(1), 2), 1):
        for _ in range(30):
            hogwild.pull(served, **at)


def test_a_pulled_model_never_uses_its_weights_with_another_runs_rows(at):
    def serve():
        with contextlib.suppress(hogwild.HogwildError):
            seen.add(value_of(served))

    counted(3, **at)
    hogwild.pull(served := Counts().eval(), **at)
    counted(1, fresh=True, **at)
    with pytest.raises(hogwild.MismatchError, match=r"Call hogwild\.pull"):
        served()
    seen = set()
    with in_threads(serve):
        hogwild.pull(served, **at)
        wait_until(lambda: seen)
    assert seen == {1}
