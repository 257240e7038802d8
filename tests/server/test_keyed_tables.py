"""Keyed tables through restarts, kills, saves, shards and a lack of memory; large tables while they are drawn."""

import asyncio
import concurrent.futures
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from commands import cli, exported
from faults import kills, repaired_blocks, step_through, stop_in_a_block
from support import ROOT, RawClient, assert_identical, wait_until
from tables import any_ids, rows_of, see
from torch import nn
from variants import long

import hogwild
from hogwild._saved.export import export, state_dict
from hogwild._saved.reading import read_model
from hogwild._saved.reshard import reshard
from hogwild.engine import layout
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.protocol.lookups import shard_of
from hogwild.protocol.model import ModelSpec, NormalInit, TensorSpec
from hogwild.server import arrays
from hogwild.server.storage import checkpoint
from hogwild.server.tables.table_init import TableInit
from hogwild.worker.client.queries import status


def make():
    torch.manual_seed(0)
    users, tags = hogwild.KeyedEmbedding(5, min_count=2), hogwild.KeyedEmbeddingBag(70, mode="sum")
    return nn.ModuleDict({"users": users, "tags": tags, "fixed": hogwild.Embedding(900, 5)})


def train(address, steps):
    """Returns what an export should hold."""
    model, names = make(), any_ids(900).sort().values
    with hogwild.Adagrad(model, lr=0.1, row_wise=True, address=address) as optimizer:
        for step in steps:
            ids = torch.randint(900, (200,), generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            product = model.users(names[ids]) * model.fixed(ids)
            (product.sin().sum() + model.tags(names[ids, None]).sin().sum()).backward()
            optimizer.step()
        found = {"fixed.weight": rows_of(model.fixed, torch.arange(900))}
        for name in ("tags", "users"):
            rows = rows_of(model[name], names)
            found |= {f"{name}.ids": names[rows.ne(0).any(1)], f"{name}.weight": rows[rows.ne(0).any(1)]}
    return found


def test_restarts_restores_and_other_shards_change_nothing(serve, server, tmp_path):
    expected, first = train(server.address, range(8)), serve()
    train(first.address, range(2))
    first.kill()
    train(first.start().address, range(2, 4))
    assert first.stop() == 0
    reshard(first.directory, folders := [tmp_path / "a", tmp_path / "b"])
    shards = [serve(directory=folder) for folder in folders]
    train(address := ",".join(each.address for each in shards), range(4, 6))
    assert cli("checkpoint", "--address", address).returncode == 0
    shards[1].lose_memory()
    shards[1].start()
    assert_identical(train(address, range(6, 8)), expected)
    assert [each.stop() for each in shards] == [0, 0]
    assert_identical(exported(f"{folders[0]},{folders[1]}"), expected)
    export(f"{folders[0]},{folders[1]}", tmp_path / "model.pt")
    assert_identical(saved := torch.load(tmp_path / "model.pt"), expected)
    assert json.loads((checkpoint.existing(folders[0])[0] / "manifest.json").read_text())["format"] == 7
    again = hogwild.KeyedEmbedding.from_pretrained(saved["users.ids"], saved["users.weight"])
    with hogwild.SGD(again, address=server.address, name="again"):
        assert_identical(rows_of(again, saved["users.ids"]), saved["users.weight"])


def test_other_shards_keep_every_row_and_the_limit(serve, tmp_path):
    server, names = serve(), any_ids(600)
    with hogwild.SGD(table := hogwild.KeyedEmbedding(2, max_rows=300), address=server.address):
        see(table, names[:300])
        see(table, names[:100].repeat(3))
    server.stop()
    reshard(server.directory, folders := [tmp_path / "a", tmp_path / "b"])
    with hogwild.SGD(table, address=",".join(serve(directory=folder).address for folder in folders)):
        assert rows_of(table, names[:300]).ne(0).all()
        see(table, names[300:400])
        assert len(table) == 300 and rows_of(table, names[:100]).ne(0).all()


def test_a_save_of_a_growing_table_writes_only_what_is_new(serve):
    server, names = serve(), any_ids(21_000)
    with hogwild.Adagrad(table := hogwild.KeyedEmbedding(63), lr=1, address=server.address) as optimizer:
        for ids in (names[:10], names[:20_001], names[20_001:20_500], names[19_900:]):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
            optimizer.checkpoint()
        expected = rows_of(table, names)
    sizes = {path.name: path.stat().st_size for path in checkpoint.existing(server.directory)[0].iterdir()}
    assert sizes["model-0.changes-2.safetensors"] < sizes["model-0.base.safetensors"] / 15
    server.lose_memory()
    with hogwild.Adagrad(table, address=server.start().address):
        assert_identical(rows_of(table, names), expected)


def test_a_stored_checkpoint_of_format_3_resumes(serve, tmp_path):
    """It has two rows of -1, with sums of 9 and 4, and has seen the id 7 once."""
    server = serve(directory=shutil.copytree(ROOT / "tests/data/format-3", tmp_path / "stored"))
    table, ids = hogwild.KeyedEmbedding(2, max_rows=3, min_count=2), torch.tensor([-5, 1 << 62, 7])
    with hogwild.Adagrad(table, lr=1, row_wise=True, address=server.address) as optimizer:
        table(ids).backward(torch.tensor([[4.0, 4], [0, 0], [1, 1]]))
        optimizer.step()
        torch.testing.assert_close(rows_of(table, ids), torch.tensor([[-1.8] * 2, [-1] * 2, [-1] * 2]))


def test_where_an_id_lives_and_how_it_starts_never_change(at):
    assert shard_of(any_ids(8).numpy(), 3).tolist() == [0, 2, 1, 0, 0, 1, 2, 2]
    with hogwild.SGD(table := hogwild.KeyedEmbedding(2), **at):
        torch.testing.assert_close(
            see(table, any_ids(2)), torch.tensor([[0.387759, -1.239953], [2.091713, -1.493298]]), rtol=0, atol=1e-6
        )


def marks(ids):
    return (ids % 1021 + 1).float()[:, None]


def mark_rows(table, optimizer, ids):
    """So that each row is always a whole multiple of its own id's mark."""
    optimizer.zero_grad()
    rows = table(ids)
    rows.backward(-marks(ids).expand_as(rows))
    optimizer.step()
    return rows


def assert_marked(ids, rows):
    assert len(ids.unique()) == len(ids)
    assert (rows % marks(ids)).eq(0).all()


@pytest.mark.parametrize("width", [3, *long(64, 640)])
def test_reads_pushes_and_saves_that_race_evictions_never_mix_ids(serve, width):
    server, names, done = serve(), any_ids(3000), threading.Event()

    def work(transport):
        table = hogwild.KeyedEmbedding(width, std=0, max_rows=2000)
        at = {"address": server.address, "name": "default", "transport": transport}
        with hogwild.SGD(table, lr=1, staleness="plain", **at) as optimizer:
            while not done.is_set():
                ids = names[torch.randperm(3000)[:900]]
                assert_marked(ids, mark_rows(table, optimizer, ids))

    with concurrent.futures.ThreadPoolExecutor(3) as threads, RawClient(server.address) as client:
        workers = [threads.submit(work, each) for each in ("journaled", "direct", "wire")]
        try:
            wait_until(lambda: len(client.ask("status")["info"]["models"].get("default", {}).get("workers", ())) == 3)
            for _ in range(12):
                version = server.model()["version"]
                wait_until(lambda: server.model()["version"] > version + 5 or any(each.done() for each in workers))  # noqa: B023
                client.ask("checkpoint")
                saved = state_dict(read_model(server.directory))
                assert_marked(saved["ids"], saved["weight"])
        finally:
            done.set()
        for each in workers:
            each.result()
    assert saved["weight"].any() and server.model()["tables"]["weight"]["evictions"] > 5000


PUSHER = """
import sys, torch, hogwild
torch.set_num_threads(1)
table, ids = hogwild.KeyedEmbedding(512, std=0, max_rows=400), torch.arange(400)
with hogwild.Adagrad(table, lr=1, row_wise=True, address=sys.argv[1]) as optimizer:
    table(ids).sum().backward()
    while True:
        optimizer.step()
"""


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_a_push_that_is_paused_while_its_rows_are_evicted_lands_on_no_other(serve, ending):
    server, table, others = serve(), hogwild.KeyedEmbedding(512, std=0, max_rows=400), torch.arange(1000, 1400)
    with subprocess.Popen([sys.executable, "-c", PUSHER, server.address]) as pusher:
        try:
            wait_until(lambda: list(server.arena.glob("*/push-*")) and server.model()["version"])
            with hogwild.Adagrad(table, row_wise=True, address=server.address, transport="wire"):
                assert stop_in_a_block(server, pusher.pid)
                version = server.model()["version"]
                see(table, others)
                assert 1 <= rows_of(table, torch.arange(400)).ne(0).any(1).sum() <= 16  # those that it has pinned
                os.kill(pusher.pid, ending)
                wait_until(lambda: server.model()["version"] > version)
                assert not rows_of(table, others).any()
        finally:
            pusher.kill()


@pytest.mark.parametrize("width", [64, *long(700)])
def test_kills_of_the_server_lose_no_row_and_no_update(serve, server, width):
    """Each step brings new ids, and evicts once the table is full."""

    def stepper(table, optimizer):
        def step(number):
            ids = torch.cat([any_ids(2000), any_ids(30, seed=number + 1)])
            optimizer.zero_grad()
            table(ids.view(-1, 2)).sin().sum().backward()
            optimizer.step()

        return step

    killed, results = serve(), []
    for address in (killed.address, server.address):
        torch.manual_seed(0)
        table = hogwild.KeyedEmbeddingBag(width, max_rows=2200)
        with hogwild.Adagrad(table, row_wise=True, address=address, transport="shm", name=f"killed-{width}") as ours:
            if not results:
                steps = step_through(kills(killed, at_random=4, blocks=3), stepper(table, ours))
            else:
                list(map(stepper(table, ours), range(steps)))
            results.append((len(table), rows_of(table, any_ids(2000))))
    assert_identical(*results)
    assert repaired_blocks(killed) >= 3


@pytest.mark.parametrize("replacing", [0, 1])
def test_an_eviction_that_a_kill_cuts_short_is_undone_or_finished(serve, replacing):
    server, names = serve(), any_ids(11)
    with hogwild.SGD(table := hogwild.KeyedEmbedding(3, max_rows=10), address=server.address):
        before = see(table, names[:10])
        server.kill()
        header = Mapping(next(server.arena.glob("*/keyed-0-header"))).bytes.view(np.int64)
        header[[layout.VICTIM, layout.NEWCOMER, layout.REPLACING]] = 4, names[10], replacing
        server.start()
        rows = rows_of(table, names)
        before[3] *= 1 - replacing
        assert_identical(rows[:10], before)
        assert rows[10].ne(0).all() == bool(replacing)


@pytest.mark.parametrize("transport", ["journaled", "wire"])
def test_running_out_of_memory_loses_nothing(serve, transport):
    server, names = serve("--max-memory", "8M"), any_ids(40_000)
    model = nn.ModuleList([hogwild.KeyedEmbedding(64), hogwild.KeyedEmbedding(64)])
    model.forward = lambda ids: model[0](ids[:10]) + model[1](ids).mean(0)
    with hogwild.SGD(model, lr=1, address=server.address, transport=transport) as optimizer:
        before = see(model[1], names[:1000])
        assert model(names).isfinite().all()
        model[1](names[:2000]).sum().backward()
        optimizer.step()
        optimizer.report(loss=1.0)
        assert not model[1](names[20_000:]).any()
        assert_identical(rows_of(model[1], names[:1000]), before - 1)
        shown = cli("status", "--address", server.address).stdout
        assert re.search(r"new ids are being turned away.*table '1\.weight' needs .*--max-memory", shown, re.DOTALL)
        assert server.model()["tables"]["1.weight"]["turned_away"] > 50_000 and "turned away" in server.log


def test_known_ids_train_in_a_batch_whose_new_ones_are_turned_away(serve):
    server, names = serve("--max-memory", "8M"), any_ids(30_000)
    with hogwild.SGD(
        table := hogwild.KeyedEmbedding(64, std=0), lr=1, address=server.address, transport="wire"
    ) as ours:
        see(table, names[:100])
        table(names).sum().backward()
        ours.step()
        assert rows_of(table, names)[:, 0].tolist() == [-1] * 100 + [0] * 29_900


@pytest.mark.parametrize("transport", ["journaled", "wire"])
def test_a_table_trains_while_it_is_being_drawn(serve, transport):
    """Its server is killed, and started again with every row undrawn."""
    server, ids, some = serve(), torch.tensor([0, 17, 150_000, 299_999]), torch.arange(0, 300_000, 7)
    table = hogwild.Embedding(300_000, 64, padding_idx=150_001)
    with hogwild.Adagrad(table, lr=1, initial_accumulator_value=3, address=server.address, transport=transport) as ours:
        wait_until(lambda: not list(server.arena.glob("*/init-*")))
        expected, first = rows_of(table, some), rows_of(table, ids)
        server.kill()
        (folder,) = server.arena.glob("model-*")
        os.truncate(folder / "segment-1", 0)
        os.truncate(folder / "segment-1", 2 * 300_000 * 256)
        (folder / "init-0").write_bytes(bytes(300_000 // 16))
        Mapping(folder / "control").bytes.view(np.int64)[layout.INITIALIZING] = 1
        server.start()
        assert 0 <= status(server.address)["models"]["default"]["tables"]["weight"]["drawn"] <= 1
        table.weight.grad = torch.sparse_coo_tensor(
            ids[None], torch.ones(4, 64), table.weight.shape, check_invariants=True
        )
        ours.step()
        assert_identical(rows_of(table, ids), first - 0.5)
        hogwild.pull(whole := nn.Embedding(300_000, 64, _weight=torch.empty(300_000, 64)), server.address)
    expected[0] -= 0.5
    expected[-1] -= 0.5
    assert_identical(whole.weight.data[some], expected)
    assert not whole.weight[150_001].any()


def test_a_table_that_cannot_be_drawn_yet_is_saved_as_it_will_be(tmp_path):
    init = NormalInit(0.5, 7, zero_row=9, by_row=True)
    spec = ModelSpec("Adagrad", (TensorSpec("w", (300_001, 64), init=init),), ("row_sum",), 3.0)
    shared = SharedModel.create(allocator := Allocator(tmp_path), tmp_path / "model", "m", spec, 0)
    arrays.append(allocator, shared, spec, 0, np.zeros(0, np.uint8))
    table_init = TableInit(allocator, shared)
    table_init.init_rows_now(0, np.array([5, 70_000, 300_000]))
    shared.arrays[0, "weights"][[5 * 64, -1]] = shared.arrays[0, "row_sum"][70_000] = 100
    saved = {key: np.concatenate(list(table_init.chunks(key, values))) for key, values in shared.arrays.items()}
    assert table_init.fraction_done(0) < 0.001 and (shared.folder / "segment-1").stat().st_blocks < 10_000
    asyncio.run(table_init.wait(60))
    assert all(np.array_equal(values, shared.arrays[key]) for key, values in saved.items())


@pytest.mark.parametrize("count", [1, 2])
def test_a_push_with_no_room_for_its_copy_is_taken_by_all_shards_or_none(serve, count):
    address = ",".join(each.address for each in [serve("--max-memory", "6M"), serve()][:count])
    table, ids = hogwild.Embedding(16_000 * count, 64, std=0), torch.arange(16_000 * count)
    with hogwild.SGD(table, lr=1, address=address, transport="journaled") as optimizer:
        table(ids).sum().backward()
        with pytest.raises(hogwild.LimitError) if count == 1 else pytest.warns(UserWarning, match="slower wire"):
            optimizer.step()
        optimizer.zero_grad()
        table(ids[:1]).sum().backward()
        optimizer.step()
        assert rows_of(table, ids)[:, 0].tolist() == [-count] + [1 - count] * (len(ids) - 1)


def test_an_empty_keyed_table_is_exported(serve):
    with hogwild.SGD(hogwild.KeyedEmbedding(3), address=(server := serve()).address) as optimizer:
        optimizer.checkpoint()
    assert [each.shape for each in exported(server.directory).values()] == [(0,), (0, 3)]


def test_lookups_from_the_document_and_bad_ones(server):
    def look_up(kind, pooling, ids, offsets=(), values=(), tensor=0, **fields):
        payload = np.array([*ids, *offsets], "<i8").tobytes() + np.array(values, "<f4").tobytes()
        header = [tensor, kind, pooling, len(ids), len(offsets) if pooling else len(ids), False]
        client.seq += 1
        message = client.member | {"seq": client.seq, "table": b"", "lookups": [header]} | fields
        return client.ask("push" if kind == 2 else "pull", payload, **message)

    init, entry = {"std": 0.0, "seed": 0}, np.array([0, 0, 0, 0], "<i8").tobytes()
    tensors = [{"name": "k", "shape": [0, 2], "init": init, "keyed": {}}, {"name": "f", "shape": [3, 2], "init": init}]
    with RawClient(server.address) as client:
        client.ask("register", model="raw", spec={"rule": "SGD", "tensors": tensors})
        client.join()
        look_up(1, 0, [-5, 9])
        look_up(2, 1, [-5, 9, 9], [0, 2], [1, 2, 3, 4], table=entry, groups=[{"lr": 1.0}])
        assert np.frombuffer(look_up(0, 2, [-5, 9], [0])["payload"], "<f4").tolist() == [-2.5, -4]
        for code, reply in [
            ("malformed", look_up(0, 1, [1], [2])),
            ("malformed", look_up(0, 0, [1], values=[1, 2])),
            ("malformed", look_up(0, 0, [1], tensor=2)),
            ("malformed", look_up(1, 0, [1], worker=0)),
            ("malformed", look_up(2, 0, [1], values=[1, 2], groups=[{"lr": 1.0}])),
            ("rejected", look_up(0, 0, [3], tensor=1)),
            ("rejected", look_up(2, 0, [9], values=[1, np.inf], table=entry, groups=[{"lr": 1.0}])),
            ("limit", look_up(0, 0, [], lookups=[[0, 0, 0, 1 << 40, 1 << 40, False]])),
            ("limit", client.ask("topk", bytes(8), model="raw", tensor=0, queries=1, k=1 << 40)),
        ]:
            assert reply["code"] == code, reply
