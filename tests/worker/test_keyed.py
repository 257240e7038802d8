"""Tables whose ids are any int64."""

import concurrent.futures
import copy
import hashlib
import threading

import pytest
import torch
from commands import cli
from support import assert_identical, shared_copy
from tables import any_ids, rows_of, see, table_status
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hogwild
from hogwild.server.tables import waiting


def has_row(table, ids):
    return rows_of(table, ids).ne(0).any(1)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 0.2}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("SparseAdam", {}),
    ],
)
@pytest.mark.parametrize("width", [5, 16])  # rows of whole cache lines have a loop of their own
def test_every_rule_trains_a_growing_table_as_it_does_a_fixed_one(via, rule, options, width):
    names, table = any_ids(3000), hogwild.KeyedEmbedding(width)
    with hogwild.SGD(scout := copy.deepcopy(table), **via | {"name": via["name"] + "-scout"}):
        first_rows = see(scout, names.flip(0)).flip(0)
    if rule == "SGD":  # whose momentum moves every row of torch's kind of table
        fixed = hogwild.Embedding.from_pretrained(first_rows, freeze=False)
    else:
        fixed = nn.Embedding.from_pretrained(first_rows, freeze=False, sparse=True)
    make = getattr(hogwild, rule)
    with (
        make(table, lr=0.1, **options, **via) as ours,
        make(fixed, lr=0.1, **options, **via | {"name": via["name"] + "-fixed"}) as theirs,
    ):
        seen = set()
        for step in range(1, 7):
            ids = torch.randint(500 * step, (40, 20))
            seen.update(ids.flatten().tolist())
            for each, named, optimizer in ((table, names[ids], ours), (fixed, ids, theirs)):
                optimizer.zero_grad()
                each(named).sin().sum().backward()
                optimizer.step()
        assert len(table) == len(seen)
        assert_identical(see(table, names), fixed(torch.arange(3000)))


def test_an_id_gets_its_row_in_a_training_call_or_from_its_gradient(via):
    table, (known, unknown) = hogwild.KeyedEmbeddingBag(4), any_ids(2)
    assert len(table) == 0 and table
    with hogwild.SGD(table, lr=1, **via) as optimizer:
        row = table(known.view(1, 1))
        assert len(table) == 1 and row.ne(0).all()
        halved = table.eval()(torch.stack([known, unknown])[None])
        halved.sum().backward()
        assert len(table) == 1
        optimizer.step()
        assert_close(halved, row / 2)
        trained = rows_of(table, any_ids(2))
        assert see(reader := shared_copy(table.train(), via), torch.tensor([77])).eq(0).all()
        assert len(table) == len(reader) == 2
        table.delete(any_ids(2))
        assert_close(trained, see(table, any_ids(2)) - 0.5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_that_need_no_gradient_add_count_and_evict_nothing(via, mode):
    model = nn.ModuleList([hogwild.KeyedEmbedding(2, max_rows=4), hogwild.KeyedEmbedding(2, min_count=2)])
    with hogwild.SGD(model, **via) as optimizer:
        see(model[0], torch.arange(4))
        with mode():
            assert not any(table(torch.arange(10, 20).repeat(3)).any() for table in model)
        model[0].eval()(torch.arange(10, 20)).sum().backward()  # as for a saliency map
        optimizer.zero_grad()
        model[0](torch.arange(4)).sum().backward()
        optimizer.step()
        assert model[0].ids().tolist() == [0, 1, 2, 3]
        assert (len(model[1]), table_status(via, "1.weight")["waiting"]) == (0, 0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_under_eval_count_towards_min_count(via, accumulate):
    table = hogwild.KeyedEmbedding(1, std=0, min_count=3).eval()
    with hogwild.SGD(table, lr=1, accumulate=accumulate, **via) as optimizer:
        for ids in ([1, 2], [1, 1, 3]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).sum().backward()
            optimizer.step()
        assert table.ids().tolist() == [1]
        assert table(torch.tensor([1])).item() == (-2 if accumulate == 1 else -1.5)


def test_a_reentrant_checkpoint_sees_its_ids_once_and_only_with_gradients(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, min_count=2), lr=1, **at) as optimizer:
        scale, ids = torch.ones(1, requires_grad=True), torch.tensor([4, 4, 5])

        def call():
            return checkpoint(lambda scale: table(ids) * scale, scale, use_reentrant=True)

        with torch.no_grad():
            assert not call().any()
        (first := call()).sum().backward()
        optimizer.step()
        assert first[0] and table.ids().tolist() == [4]
        assert_close(rows_of(table, ids[:1]), first[:1] - 2)


def test_workers_that_meet_the_same_ids_at_once_get_one_row_each(via):
    names, ready = any_ids(20_000), threading.Barrier(3, timeout=60)

    def work(seed):
        with hogwild.SGD(table := hogwild.KeyedEmbedding(2), **via):
            ready.wait()
            return torch.cat([see(table, ids.flip(0)).flip(0) if seed else see(table, ids) for ids in names.split(200)])

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(work, range(3))
    assert all(torch.equal(first, other) for other in others)
    assert len(first.unique(dim=0)) == table_status(via)["rows"] == 20_000


def test_momentum_that_is_turned_on_later_grows_with_the_table(via):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0), lr=1, **via) as optimizer:
        for count in (10, 10, 2000):
            optimizer.zero_grad()
            table(any_ids(count)).sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["momentum"] = 0.5
        assert rows_of(table, any_ids(2000)).flatten().tolist() == [-3.5] * 10 + [-1] * 1990


def test_min_count_counts_every_sighting_by_every_worker(via):
    mine, theirs, (a, b, c) = hogwild.KeyedEmbedding(3, min_count=3), hogwild.KeyedEmbedding(3, min_count=3), any_ids(3)
    with hogwild.SGD(mine, lr=1, **via) as optimizer, hogwild.SGD(theirs, **via):
        rows = checkpoint(lambda ids: mine(ids).sin(), torch.stack([a, b, a, a]), use_reentrant=False)
        rows.sum().backward()
        optimizer.step()
        assert rows.ne(0).all(1).tolist() == [True, False, True, True]
        assert not has_row(mine, torch.stack([b, b, c, c, c])).any()
        assert see(theirs, b[None]).eq(0).all()
        assert (table_status(via)["rows"], table_status(via)["waiting"]) == (1, 1)
        assert see(mine, torch.stack([b, c])).ne(0).all(1).tolist() == [True, False]
        with pytest.raises(hogwild.MismatchError, match="min_count=2"):
            hogwild.SGD(hogwild.KeyedEmbedding(3, min_count=2), **via)


def test_when_too_many_ids_wait_those_seen_least_are_forgotten(tmp_path, monkeypatch):
    from hogwild.engine.memory import Allocator

    monkeypatch.setattr(waiting, "_LEAST_ROOM", 1000)
    counted, ids = waiting.WaitingIds(Allocator(tmp_path), tmp_path / "waiting", "a table"), any_ids(1200).numpy()
    counts = (torch.arange(1200) % 3 + 1).numpy()
    counted.note(ids, counts)
    counted.tidy(0)
    left = waiting.WaitingIds(Allocator(tmp_path), tmp_path / "waiting", "a table").counts(ids)
    assert len(counted) == 500 and (left[counts == 3] == 3).all() and ((left == 0) | (left == counts)).all()


def test_the_rows_used_least_are_evicted_and_start_afresh(via):
    table, names = hogwild.KeyedEmbedding(3, max_rows=100), any_ids(130)
    with hogwild.Adagrad(table, lr=1, initial_accumulator_value=3, **via) as optimizer:
        (first := table(names[:100])).sum().backward()
        optimizer.step()
        see(table, names[:100].repeat_interleave(torch.arange(100)))
        see(table, names[100:])
        assert has_row(table, names).tolist() == [False] * 30 + [True] * 100
        assert_close(rows_of(table, names[30:100]), first[30:] - 0.5)
        optimizer.zero_grad()
        table(names[:5]).sum().backward()
        optimizer.step()
        assert_close(rows_of(table, names[:5]), first[:5] - 0.5)
        assert (len(table), table_status(via)["evictions"]) == (100, 35)


def test_ids_in_use_outlast_a_stream_of_new_ones_and_then_give_way(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, max_rows=300), **at):
        for phase, hot in enumerate(any_ids(400).split(200)):
            for step in range(30 + 120 * phase):
                see(table, hot[step % 2 :: 2])
                see(table, any_ids(40, seed=1 + 1000 * phase + step))
            assert has_row(table, hot).all()
        assert len(table) == 300


def test_rows_that_were_used_much_outlast_large_batches_of_ids_that_come_once(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, max_rows=100), **at):
        see(table, any_ids(20).repeat(50))
        for seed in range(1, 20):
            see(table, any_ids(60, seed))
        assert has_row(table, any_ids(20)).all()


def test_gradients_of_other_ids_cannot_be_mixed_up(at):
    with hogwild.SGD(table := hogwild.KeyedEmbedding(1, std=0), lr=1, **at) as optimizer:
        gradients = []
        for ids in ([5, 6], [7, 8], [8, 7]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).sum().backward()
            gradients.append(table.weight.grad)
        with pytest.raises(hogwild.HogwildError, match="other ids"):
            table.weight.grad = gradients[0]
        table.weight.grad = gradients[1] + gradients[2]
        optimizer.step()
        assert rows_of(table, torch.arange(5, 9)).flatten().tolist() == [0, 0, -2, -2]


def test_a_push_for_an_evicted_row_lands_nowhere(via):
    mine, theirs, names = hogwild.KeyedEmbedding(3, max_rows=8), hogwild.KeyedEmbedding(3, max_rows=8), any_ids(12)
    with hogwild.SGD(mine, lr=1, **via) as optimizer, hogwild.SGD(theirs, **via):
        (old := mine(names[:8])).sum().backward()
        new = see(theirs, names[4:])
        optimizer.step()
        assert_identical(rows_of(mine, names), torch.cat([old[:4] * 0, old[4:] - 1, new[4:]]))


def test_a_call_with_more_ids_than_max_rows_reads_first_values(at):
    table, names = hogwild.KeyedEmbeddingBag(3, max_rows=10), any_ids(50)
    with hogwild.SGD(table, **at):
        whole = see(table, names)
        assert_identical(torch.cat([see(table, ids) for ids in names.split(5)]), whole)
        assert len(table) == 10


def test_a_row_costs_at_most_32_bytes_beyond_its_values_and_state(serve):
    def used():
        return sum(512 * path.stat().st_blocks for path in server.arena.rglob("*"))

    server, table = serve(), hogwild.KeyedEmbeddingBag(64, max_rows=10**9)
    with hogwild.Adam(table, address=server.address, transport="wire"):
        before = used()
        for seed in range(1, 18):  # just past a doubling of the index
            table(any_ids(5000, seed)[None])
            assert seed < 8 or used() - before <= len(table) * (3 * 256 + 32)
        assert 0.98 < server.model()["tables"]["weight"]["bytes"] / (used() - before) < 1.02


def test_status_shows_rows_memory_and_evictions_over_all_shards(at, shards):
    at = at | {"address": ",".join(shards)}
    model = nn.ModuleDict({"users": hogwild.KeyedEmbedding(4, max_rows=1000), "films": hogwild.Embedding(2500, 100)})
    with hogwild.SGD(model, **at):
        for ids in any_ids(1500).split(100):
            see(model["users"], ids)
        shown = cli("status", "--address", at["address"]).stdout
    assert "table users.weight  1,000 of 1,000 rows, 41.3 kB, 500 evictions, 100.0% of recent ids unknown" in shown
    assert "table films.weight  2,500 rows, 1.0 MB" in shown


def test_hash_ids_never_change():
    ids = hogwild.hash_ids(each for each in ["", "Q42", "naïve 日本", "\ud800"])
    assert ids.dtype == torch.int64 and ids[0] == -5426141060434712860
    digest = hashlib.blake2b("naïve 日本".encode(), digest_size=8).digest()
    assert ids[2] == int.from_bytes(digest, "little", signed=True)
    assert hogwild.hash_ids([]).shape == (0,)
    for bad in ("word", [1], [b"bytes"], [None]):
        with pytest.raises(TypeError, match="strings"):
            hogwild.hash_ids(bad)


@pytest.mark.parametrize(
    "options", [{"max_rows": 0}, {"max_rows": 1e6}, {"min_count": 0}, {"steps_to_live": 0}, {"std": -1}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hogwild.KeyedEmbedding(4, **options)
