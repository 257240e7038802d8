"""After a lost machine, the batches that the tables lost are trained on again. A row counts its batch's steps."""

import warnings

import numpy as np
import pytest
import torch
from support import wait_until

import hogwild

BATCHES = 12


class Ledger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.dense = hogwild.KeyedEmbedding(1, std=0.0), torch.nn.Parameter(torch.zeros(()))


def train(servers, victim, saves_at, loses_at):
    """Returns each batch's count. The two places are in batches, from the start of the first epoch."""
    address, model, made = ",".join(each.address for each in servers), Ledger(), 0
    with warnings.catch_warnings(), hogwild.SGD(model, lr=1, staleness="plain", address=address) as optimizer:
        warnings.filterwarnings("ignore", ".*was restored")
        batches = optimizer.share(range(BATCHES))
        for _ in range(3):
            for batch in batches:
                optimizer.zero_grad()
                (-model.rows(torch.tensor(batch)).sum() - model.dense).backward()
                optimizer.step()
                if (made := made + 1) in np.atleast_1d(saves_at):
                    optimizer.checkpoint()
                if made in np.atleast_1d(loses_at):
                    servers[victim].lose_memory()
                    servers[victim].start()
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
