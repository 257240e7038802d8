"""After a lost machine, the batches that the tables lost are trained on again. A row counts its batch's steps."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import wait_until

import hogwild
from hogwild.protocol.messages import Checkpoint
from hogwild.server import history
from hogwild.server.batches import Reached
from hogwild.server.lost_batches import _thinned
from hogwild.server.storage import checkpoint
from hogwild.server.storage.catalog import Catalog
from hogwild.worker.client.connection import ask

BATCHES = 12


class Ledger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.dense = hogwild.KeyedEmbedding(1, std=0.0), torch.nn.Parameter(torch.zeros(()))


def lose(servers, victims):
    for each in np.atleast_1d(victims):
        servers[each].lose_memory()
        servers[each].start()


def train(servers, victim, saves_at, loses_at, epochs=3):
    """Returns each batch's count. The two places are in batches, from the start of the first epoch."""
    address, model, made = ",".join(each.address for each in servers), Ledger(), 0
    with warnings.catch_warnings(), hogwild.SGD(model, lr=1, staleness="plain", address=address) as optimizer:
        warnings.filterwarnings("ignore", ".*was restored")
        batches = optimizer.share(range(BATCHES))
        for _ in range(epochs):
            for batch in batches:
                optimizer.zero_grad()
                (-model.rows(torch.tensor(batch)).sum() - model.dense).backward()
                optimizer.step()
                if (made := made + 1) in np.atleast_1d(saves_at):
                    optimizer.checkpoint()
                if made in np.atleast_1d(loses_at):
                    lose(servers, victim)
        if loses_at == "the end":
            lose(servers, victim)
        return model.rows(torch.arange(BATCHES)).flatten().tolist()


@pytest.mark.parametrize(("saves_at", "loses_at"), [(3, 8), (8, 12), (8, 15), (12, 15)])
def test_in_the_same_epoch_or_the_next(serve, saves_at, loses_at):
    server = serve("--checkpoint-every", 0)
    assert train([server], 0, saves_at, loses_at) == [3] * BATCHES
    assert wait_until(server.model)["tables_behind"] == loses_at - saves_at


def test_they_are_repeated_first_so_that_a_second_loss_finds_them_saved(serve):
    assert train([serve("--checkpoint-every", 0)], 0, [8, 21], [15, 34]) == [3] * BATCHES


@pytest.mark.parametrize(("saves_at", "loses_at"), [(8, 27), ([8, 17], [15, 36])], ids=["one loss", "two"])
def test_a_worker_that_is_further_on_must_start_again(serve, saves_at, loses_at):
    server = serve("--checkpoint-every", 0)
    with pytest.raises(hogwild.MismatchError, match="Start the worker again"):
        train([server], 0, saves_at, loses_at)
    assert train([server], 0, -1, -1) == [3] * BATCHES


@pytest.mark.parametrize("victim", [0, 1])
def test_whichever_shard_is_lost(serve, victim):
    counts = train([serve("--checkpoint-every", 0) for _ in range(2)], victim, 8, 15)
    assert min(counts) == 3 and max(counts) <= 5  # the other shard has those batches twice


@pytest.mark.parametrize(("shards", "victim"), [(1, 0), (2, 0), (2, 1)])
def test_a_loss_after_the_last_loop_is_an_error_and_the_next_start_repeats_it(serve, shards, victim):
    servers = [serve("--checkpoint-every", 0) for _ in range(shards)]
    with pytest.raises(hogwild.HogwildError, match="after this worker's last batch"):
        train(servers, victim, 30, "the end")
    assert min(train(servers, victim, -1, -1)) == 3


def test_the_first_shard_may_be_lost_before_it_has_saved_anothers_loss(serve):
    servers = [serve("--checkpoint-every", 0) for _ in range(2)]
    with pytest.raises(hogwild.HogwildError, match="after this worker's last batch"):
        train(servers, 1, 20, "the end")
    ask(servers[0].address, Checkpoint(), 30)
    lose(servers, 0)
    assert min(train(servers, 1, -1, -1)) == 3


@pytest.mark.filterwarnings("ignore:.*was restored")
@pytest.mark.parametrize("transport", ["auto", "wire"])
@pytest.mark.parametrize(("shards", "victim", "accumulate"), [(1, 0, 1), (1, 0, 4), (2, 1, 1), (2, 1, 4), (2, 0, 1)])
def test_a_batch_whose_new_rows_were_lost_before_its_step_is_repeated(serve, shards, victim, accumulate, transport):
    servers, model = [serve("--checkpoint-every", 0) for _ in range(shards)], Ledger()
    address, ids = ",".join(each.address for each in servers), torch.arange(8 * BATCHES).view(BATCHES, 8)
    with hogwild.SGD(model, lr=1, staleness="plain", address=address, transport=transport) as optimizer:
        for count, batch in enumerate(optimizer.share(range(BATCHES)), 1):
            (-model.rows(ids[batch]).sum() - model.dense).backward()
            if count == 4 + max(accumulate // 2, 1):
                lose(servers, victim)
            if count % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            if count == 4:
                optimizer.checkpoint()
        optimizer.step()
        counts = model.rows(ids).flatten()
    assert counts.min() == 1 and counts.max() <= shards


@pytest.mark.filterwarnings("ignore:.*was restored")
def test_a_push_that_a_shard_drops_is_repeated_though_another_worker_has_told_of_its_loss(serve):
    servers = [serve("--checkpoint-every", 0) for _ in range(2)]
    address, ids = ",".join(each.address for each in servers), torch.arange(8 * BATCHES).view(BATCHES, 8)
    holds, may_step = threading.Event(), threading.Event()

    def work(is_slow):
        with hogwild.SGD(model := Ledger(), lr=1, staleness="plain", address=address) as optimizer:
            assert is_slow or holds.wait(60)
            for count, batch in enumerate(optimizer.share(range(BATCHES))):
                optimizer.zero_grad()
                (-model.rows(ids[batch]).sum() - model.dense).backward()
                if is_slow:
                    holds.set()
                    assert may_step.wait(60)
                optimizer.step()
                if not is_slow and count in (1, 3, 6):
                    {1: optimizer.checkpoint, 3: lambda: lose(servers, 1), 6: may_step.set}[count]()
            return model.rows(ids).min().item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (True, False), timeout=120)) == [1, 1]


def test_an_epoch_ends_only_once_its_last_push_has_reached_every_shard(serve):
    address, ids = ",".join(serve().address for _ in range(2)), torch.arange(8 * BATCHES).view(BATCHES, 8)
    holds, has_ended = threading.Event(), threading.Event()

    def work(is_slow):
        with hogwild.SGD(model := Ledger(), lr=1, staleness="plain", address=address) as optimizer:
            assert is_slow or holds.wait(60)
            for batch in optimizer.share(range(BATCHES)):
                optimizer.zero_grad()
                (-model.rows(ids[batch]).sum() - model.dense).backward()
                if is_slow and not holds.is_set():
                    later = optimizer._session.client.shards[1]
                    later.transfer = lambda push, send=later.transfer: [has_ended.wait(1), send(push)][1]
                    holds.set()
                optimizer.step()
                vars(optimizer._session.client.shards[1]).pop("transfer", None)
            least = model.rows(ids).min().item()
            has_ended.set()
            return least

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (True, False), timeout=120)) == [1, 1]


@pytest.mark.filterwarnings("ignore:.*was restored")
def test_a_tag_is_not_given_to_tables_that_lack_batches(serve):
    server, model = serve("--checkpoint-every", 0), Ledger()
    with pytest.raises(hogwild.HogwildError, match="after this worker's last batch"):
        with hogwild.SGD(model, lr=1, address=server.address) as optimizer:
            for batch in optimizer.share(range(BATCHES)):
                model.rows(torch.tensor(batch)).sum().backward()
                optimizer.step()
                if batch == 3:
                    optimizer.checkpoint()
            lose([server], 0)
            optimizer.checkpoint(tag="best")
    assert not Catalog(server.directory).refresh().holders()


def test_both_shards_late_in_a_run_repeat_only_what_they_lost(serve):
    counts = train([serve("--checkpoint-every", 0) for _ in range(2)], [0, 1], 5 * BATCHES + 3, 5 * BATCHES + 8, 7)
    assert min(counts) == 7 and counts[3:] == [7] * (BATCHES - 3)


def test_a_later_shard_that_goes_back_beyond_the_kept_epochs_fails_every_worker_until_a_rollback(serve):
    servers = [serve("--checkpoint-every", 0) for _ in range(2)]
    for places in ((3, 4 * BATCHES + 2), (-1, -1)):
        with pytest.raises(hogwild.MismatchError, match=r"shard 1 .* `hogwild rollback`"):
            train(servers, 1, *places, epochs=6)
    assert [each.stop() for each in servers] == [0, 0]
    folders = [each.directory for each in servers]
    with pytest.raises(hogwild.CheckpointError, match="cannot be repeated"):
        history.check_shards([checkpoint.latest(each) for each in folders])
    history.roll_back(folders, ",".join(str(int(checkpoint.existing(each)[-1].name)) for each in folders))
    assert train([each.start() for each in servers], 1, -1, -1, epochs=6) == [6] * BATCHES


def test_a_long_history_is_thinned_so_that_a_loss_of_any_age_repeats_little_more_than_it_must():
    kept = []
    for version in range(1, 5000):
        kept = [*kept, Reached(version, version, [])]
        kept = _thinned(kept) if len(kept) > 100 else kept
    versions = np.array([0, *(each.version for each in kept)])
    lost_since = np.arange(versions[-1])
    repeated_since = versions[np.searchsorted(versions, lost_since, "right") - 1]
    assert ((versions[-1] - repeated_since) / (versions[-1] - lost_since)).max() < 1.2
