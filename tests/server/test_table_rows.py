"""Looking after a table: listing, writing, deleting and expiring rows, and resuming with other tables and options."""

import concurrent.futures
import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from commands import exported
from support import RawClient, assert_identical, wait_until
from tables import any_ids, rows_of, see, table_status
from torch import nn
from torch.testing import assert_close

import hogwild
from hogwild._saved.export import state_dict
from hogwild._saved.reading import read_model
from hogwild._saved.reshard import reshard
from hogwild.engine import layout
from hogwild.engine.memory import Mapping
from hogwild.protocol.lookups import FREE_ID
from hogwild.server.tables import row_access
from hogwild.server.tables.slots import Slots


def step(table, optimizer, ids):
    optimizer.zero_grad()
    table(torch.as_tensor(ids)).sum().backward()
    optimizer.step()


def contents(table):
    saved = table.state_dict()
    return dict(zip(saved["ids"].tolist(), saved["weight"][:, 0].tolist(), strict=True))


@pytest.mark.parametrize("count", [1, 2])
def test_random_changes_through_kills_and_restores_agree_with_a_dict(serve, count):
    servers, names, chance = [serve() for _ in range(count)], any_ids(1500).tolist(), random.Random(count)
    table, weights, sums = hogwild.KeyedEmbedding(2, std=0), {}, {}
    with hogwild.Adagrad(table, lr=1, eps=0, address=",".join(each.address for each in servers)) as optimizer:
        for number in range(60):
            ids = chance.sample(names, chance.choice([0, 3, 400]))
            action = chance.choice(["step", "step", "assign", "delete"])
            if action == "step":
                step(table, optimizer, torch.tensor(ids, dtype=torch.int64))
                sums |= {each: sums.get(each, 0) + 1 for each in ids}
                weights |= {each: weights.get(each, 0) - sums[each] ** -0.5 for each in ids}
            elif action == "assign":
                table.assign(ids, torch.full((len(ids), 2), float(number)))
                weights |= dict.fromkeys(ids, number)
            else:
                table.delete(ids)
                weights, sums = ({k: v for k, v in each.items() if k not in ids} for each in (weights, sums))
            if number % 15 == 14:
                server = chance.choice(servers)
                server.kill() if number % 30 == 14 else server.stop()
                server.start()
            assert contents(table) == pytest.approx(weights, abs=1e-4)
        assert table.ids().tolist() == sorted(weights) and len(table) == len(weights)
        assert table.contains(names).tolist() == [each in weights for each in names]
        assert sorted(table.topk(torch.ones(2), 2000)[1].tolist()) == sorted(weights)
    assert [each.stop() for each in servers] == [0] * count
    folders = ",".join(str(each.directory) for each in servers)
    assert_identical(exported(folders), dict(table.state_dict()))
    reshard(folders, [target := servers[0].directory.with_name("resharded")])
    assert_identical(exported(target), dict(table.state_dict()))


@pytest.mark.parametrize("point", [(row_access, "write_keyed"), (Slots, "note_use")], ids=["before", "in the middle"])
def test_a_write_that_a_kill_cuts_short_is_made_once(gated, point):
    gate, server = gated(*point)
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0), lr=1, address=server.address) as optimizer:
        step(table, optimizer, [1, 2])
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            with gate.stuck_in(lambda: thread.submit(table.assign, [2, 3], torch.tensor([[7.0], [8]]))):
                server.kill()
            server.start()
        step(table, optimizer, [2])
        assert contents(table) == {1: -1, 2: 6, 3: 8}


def test_a_removal_that_a_kill_cuts_short_is_finished(serve):
    server = serve()
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1), address=server.address):
        see(table, torch.arange(5))
        server.kill()
        header = Mapping(next(server.arena.glob("*/keyed-0-header"))).bytes.view(np.int64)
        header[[layout.VICTIM, layout.NEWCOMER, layout.REPLACING, layout.HAS_FREE]] = 3, FREE_ID, 1, 1
        server.start()
        assert (len(table), table.ids().tolist()) == (4, [0, 1, 3, 4])


def test_reads_pushes_and_saves_that_race_deletions_never_mix_ids(serve):
    server, names, done = serve(), any_ids(2000), threading.Event()

    def marks(ids):
        return (ids % 1021 + 1).float()[:, None]

    def work(transport):
        table = hogwild.KeyedEmbedding(16, std=0)
        at = {"address": server.address, "name": "default", "transport": transport}
        with hogwild.SGD(table, lr=1, staleness="plain", **at) as optimizer:
            while not done.is_set():
                optimizer.zero_grad()
                rows = table(ids := names[torch.randperm(2000)[:900]])
                assert (rows % marks(ids)).eq(0).all()
                rows.backward(-marks(ids).expand_as(rows))
                optimizer.step()

    with concurrent.futures.ThreadPoolExecutor(3) as threads, RawClient(server.address) as client:
        workers = [threads.submit(work, each) for each in ("journaled", "direct", "wire")]
        try:
            wait_until(lambda: client.ask("status")["info"]["models"].get("default", {}).get("version"))
            hogwild.pull(table := hogwild.KeyedEmbedding(16), server.address)
            for _ in range(15):
                table.delete(names[torch.randperm(2000)[:700]])
                client.ask("checkpoint")
                for saved in (state_dict(read_model(server.directory)), table.state_dict()):
                    assert saved["ids"].diff().ne(0).all() and (saved["weight"] % marks(saved["ids"])).eq(0).all()
        finally:
            done.set()
        for each in workers:
            each.result()
    assert saved["weight"].any()


def test_a_deleted_id_leaves_no_trace_in_the_last_checkpoint(serve):
    server, (trained, waiting, kept) = serve(), any_ids(3, seed=1)
    with hogwild.Adam(table := hogwild.KeyedEmbedding(2, min_count=2), address=server.address) as optimizer:
        for _ in range(2):
            step(table, optimizer, torch.stack([trained, kept]))
        see(table, waiting[None])
        row = rows_of(table, trained[None])
        table.delete([trained, waiting])
    server.stop()
    content = b"".join(path.read_bytes() for path in server.directory.glob("checkpoints/*/*"))
    assert [each.numpy().tobytes() in content for each in (trained, waiting, row, kept)] == [False] * 3 + [True]


def test_assigning_to_a_full_table_evicts_the_least_used(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, max_rows=3), **at):
        see(table, torch.tensor([1, 1, 2, 3, 3]))
        table.assign([4], torch.ones(1, 1))
        assert table.ids().tolist() == [1, 3, 4]
        with pytest.raises(hogwild.LimitError, match="max_rows=3"):
            table.assign(range(4), torch.ones(4, 1))


@pytest.mark.parametrize("is_served", [True, False])
def test_a_fixed_table_is_written_and_bad_writes_change_nothing(at, is_served):
    fixed, keyed = hogwild.Embedding(4, 1, std=0), hogwild.KeyedEmbedding(1)
    with hogwild.SGD(nn.ModuleList([fixed, keyed]), **at) if is_served else contextlib.nullcontext():
        fixed.assign(torch.tensor([[3, 1, 3]]), torch.tensor([[[5.0], [6], [5]]]))
        keyed.assign([2**64 - 1, 5], torch.ones(2, 1))
        keyed.delete(torch.tensor([5], dtype=torch.uint64))
        for kind, text, misuse in [
            (IndexError, "id 4", lambda: fixed.assign([0, 4], torch.ones(2, 1))),
            (ValueError, "different rows for the id 1", lambda: keyed.assign([1, 1], torch.tensor([[1.0], [2]]))),
            (ValueError, "NaN", lambda: keyed.assign([1], torch.full((1, 1), torch.nan))),
            (ValueError, r"\[1, 1\]; got \[1, 2\]", lambda: keyed.assign([1], torch.ones(1, 2))),
            (TypeError, "float32", lambda: keyed.delete(torch.tensor([1.0]))),
            (TypeError, "assign", lambda: fixed.delete([1])),
        ]:
            with pytest.raises(kind, match=text):
                misuse()
        assert fixed(fixed.ids()).flatten().tolist() == [0, 6, 0, 5]
        assert (fixed.contains([-1, 3, 4]).tolist(), contents(keyed)) == ([False, True, False], {-1: 1})


@pytest.mark.parametrize("mode", ["mean", "max", "sum", None])
def test_padding_gets_no_row_and_trains_as_in_torch(via, mode):
    names = torch.tensor([2**63 + 5, 0, 2**64 - 1, 9], dtype=torch.uint64)
    kind, options = ("EmbeddingBag", {"mode": mode}) if mode else ("Embedding", {})
    table = getattr(hogwild, f"Keyed{kind}")(3, padding_idx=2**64 - 1, **options)
    places = torch.tensor([[0, 2, 1], [2, 2, 2], [3, 3, 2]])
    ids = names.view(torch.int64)[places].view(torch.uint64)
    weights = [
        {"per_sample_weights": torch.arange(9.0).view(3, 3).requires_grad_()} if mode == "sum" else {} for _ in "12"
    ]
    with hogwild.SGD(table, lr=0.1, **via) as ours:
        twin = getattr(nn, kind).from_pretrained(see(table, names), freeze=False, padding_idx=2, **options)
        for each, named, optimizer, more in zip(
            (table, twin), (ids, places), (ours, torch.optim.SGD(twin.parameters(), lr=0.1)), weights, strict=True
        ):
            each(named, **more).sin().sum().backward()
            optimizer.step()
        assert_close(rows_of(table, names), twin.weight.data)
        assert_close(*([each.grad for each in more.values()] for more in weights))
        assert table.contains(names).tolist() == [True, True, False, True]


def test_a_row_lives_for_its_steps_and_its_slot_is_used_again(via):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0, steps_to_live=10), lr=1, **via) as optimizer:
        for number in range(200):
            step(table, optimizer, torch.cat([torch.tensor([-1]), 100 * number + torch.arange(100)]))
            if number == 30:
                size = table_status(via)["bytes"]
        assert table_status(via)["bytes"] <= 1.1 * size
        assert table.ids().tolist() == [-1, *range(19_000, 20_000)]
        assert contents(table)[-1] == -200


def test_rows_expire_unasked_but_not_while_their_table_is_frozen_nor_by_a_load(at):
    model = nn.ModuleList([table := hogwild.KeyedEmbedding(1, steps_to_live=3), dense := nn.Linear(1, 1)])
    with hogwild.Adam(model, **at) as optimizer:
        step(table, optimizer, [1, 2])
        for _ in range(9):
            step(dense, optimizer, [1.0])
        saved = optimizer.state_dict()
        saved["state"][0]["step"] += 1000
        optimizer.load_state_dict(saved)
        step(table, optimizer, [1])
        assert len(table) == 2
        for _ in range(5):
            step(table, optimizer, [1])
        wait_until(lambda: table_status(at, "0.weight")["rows"] == 1)


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_resumes_with_more_tensors_and_other_options_and_keeps_its_state(serve, count):
    servers, ids = [serve() for _ in range(count)], any_ids(40).sort().values
    at = {"address": ",".join(each.address for each in servers), "lr": 1, "eps": 0, "name": "default"}

    def resumed(**options):
        for each in servers:
            each.stop()
            each.start()
        tables = {"cities": hogwild.KeyedEmbedding(1), "users": hogwild.KeyedEmbedding(1, std=0, **options)}
        return hogwild.Adagrad(model := nn.ModuleDict(tables | {"head": nn.Linear(1, 1)}), **at), model["users"]

    with hogwild.Adagrad(
        nn.ModuleDict({"users": (table := hogwild.KeyedEmbedding(1, std=0, min_count=2))}), **at
    ) as first:
        step(table, first, ids.repeat(2))
    optimizer, table = resumed(max_rows=40, steps_to_live=50)
    with optimizer:
        step(table, optimizer, ids[:8])
        assert list(contents(table).values()) == pytest.approx([-1 - 5**-0.5] * 8 + [-1] * 32)
    optimizer, table = resumed(max_rows=20)
    with optimizer:
        assert len(table) == 20 and table.contains(ids[:8]).all()
    optimizer, table = resumed()
    with optimizer:
        step(table, optimizer, torch.arange(1000, 2000))
        assert (len(table), optimizer.version) == (1020, 3)


def test_a_run_that_resumes_with_another_std_draws_its_new_rows_from_that(at):
    for given, std in (({}, 1), ({"std": 0.001}, 0.001), ({}, 0.001), ({"std": 1.0}, 1)):
        with hogwild.SGD(table := hogwild.KeyedEmbedding(50, **given), **at):
            assert 0.9 < see(table, torch.arange(len(table), len(table) + 50)).std() / std < 1.1


def test_a_table_that_was_gained_cannot_be_renamed_unnoticed(at):
    def model(*names):
        return nn.ModuleDict({name: hogwild.KeyedEmbedding(1) for name in names})

    for names in ("a", "ab"):
        hogwild.SGD(model(*names), **at).close()
    with pytest.raises(hogwild.MismatchError, match=r"'b\.weight' is not here, and 'c\.weight' is new"):
        hogwild.SGD(model(*"ac"), **at)


def test_workers_that_train_together_must_agree_and_a_mismatch_shows_how_to_keep_the_weights(at):
    with hogwild.SGD(model := nn.ModuleDict({"a": hogwild.KeyedEmbedding(1)}), **at) as optimizer:
        step(model["a"], optimizer, [1])
        with pytest.raises(hogwild.MismatchError, match=r"'b\.weight'.*first end those"):
            hogwild.SGD(nn.ModuleDict({"a": hogwild.KeyedEmbedding(1), "b": hogwild.KeyedEmbedding(1)}), **at)
        with pytest.raises(hogwild.MismatchError, match=r"max_rows=5.*first end those"):
            hogwild.SGD(nn.ModuleDict({"a": hogwild.KeyedEmbedding(1, max_rows=5)}), **at)
    with pytest.raises(hogwild.MismatchError, match=r"2 columns.*hogwild export.*load_state_dict.*fresh=True"):
        hogwild.SGD(nn.ModuleDict({"a": hogwild.KeyedEmbedding(2)}), **at)


@pytest.mark.parametrize("is_served", [True, False])
def test_topk_leaves_out_each_querys_own_ids(at, shards, is_served):
    ids, rows, queries = any_ids(50, seed=1), torch.randn(50, 4), torch.randn(300, 4)
    excluded = [ids[torch.randperm(50)[: number % 51]] for number in range(300)]
    table = hogwild.KeyedEmbedding.from_pretrained(ids, rows)
    with hogwild.SGD(table, **at | {"address": ",".join(shards)}) if is_served else contextlib.nullcontext():
        scores, found = table.topk(queries, 5, exclude=excluded)
        with pytest.raises(ValueError, match="each of the 300 queries"):
            table.topk(queries, 5, exclude=excluded[:1])
    mask = torch.stack([torch.isin(ids, each) for each in excluded])
    expected, places = (queries @ rows.T).masked_fill(mask, -torch.inf).topk(5)
    assert_close(scores, expected)
    assert_identical(found, ids[places].masked_fill(expected.isinf(), -1))


def test_bad_requests_about_rows_are_refused(server):
    def ask(kind, payload=b"", **fields):
        client.seq += 1
        return client.ask(kind, payload, **client.member | {"seq": client.seq} | fields)

    def store(ids, values=(), **header):
        payload = np.array(ids, "<i8").tobytes() + np.array(values, "<f4").tobytes()
        return ask(
            "store",
            payload,
            arrays=[],
            rows=[{"tensor": 0, "method": 0, "ids": len(ids), "arrays": ["weights"]} | header],
        )

    init = {"std": 0.0, "seed": 0}
    tensors = [{"name": "k", "shape": [0, 2], "init": init, "keyed": {}}, {"name": "f", "shape": [3, 2], "init": init}]
    with RawClient(server.address, "rows") as client:
        client.ask("register", model="rows", spec={"rule": "SGD", "tensors": tensors})
        client.join()
        assert store([4], [1, 2])["type"] == "done"
        for code, reply in [
            ("rejected", store([5, 5], [1, 2, 3, 4])),
            ("rejected", store([FREE_ID], [1, 2])),
            ("rejected", store([5], [1, np.nan])),
            ("rejected", store([3], [1, 2], tensor=1)),
            ("malformed", store([5])),
            ("malformed", store([5], [1, 2], arrays=["ids"])),
            ("malformed", store([1], tensor=1, method=2, arrays=[])),
            ("malformed", ask("listrows", tensor=1)),
            ("malformed", ask("findrows", tensor=0, ids=1)),
        ]:
            assert reply["code"] == code, reply
        assert ask("listrows", tensor=0)["rows"] == 1
