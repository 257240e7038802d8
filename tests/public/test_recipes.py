"""The recipes in the docs of commit b4c6283, as users have copied them. Later docs may differ, but these must work."""

import copy
import itertools
import json

import pytest
import torch
from commands import cli, exported
from support import assert_identical, assert_same, mlp, shared_copy, train
from torch import nn

import hogwild


def test_the_readmes_loop_with_a_schedule_and_a_budget(at):
    twin = copy.deepcopy(model := mlp())
    theirs = torch.optim.Adam(twin.parameters(), lr=1e-3)
    train(twin, theirs, torch.optim.lr_scheduler.StepLR(theirs, 2, 0.5), steps=range(6))
    opt = hogwild.Adam(model, lr=1e-3, staleness="auto", **at)
    opt.follow(torch.optim.lr_scheduler.StepLR(opt, 2, 0.5))
    while opt.version < 6:
        train(model, opt, steps=[opt.version])
    opt.pull()
    assert_same(model, twin)
    opt.close()


def test_a3cs_net_with_a_process_that_only_evaluates(at):
    twin, evaluated = copy.deepcopy(net := mlp()), mlp()
    theirs = torch.optim.RMSprop(twin.parameters(), lr=7e-4, alpha=0.99, eps=0.1)
    theirs.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(twin.parameters(), 0.1) and None)
    train(twin, theirs)
    with hogwild.RMSprop(net, lr=7e-4, alpha=0.99, eps=0.1, clip_norm=0.1, **at) as optimizer:
        train(net, optimizer)
        assert hogwild.pull(evaluated, **at) == 3
    assert_same(evaluated, twin)


def test_workers_coordinate_through_progress(at):
    with hogwild.SGD(mlp(), **at) as opt, hogwild.SGD(mlp(), **at) as other:
        other.report_progress(counts={"games": 9_997})
        progress = opt.report_progress(counts={"games": 3}, metrics={"score": [21, 18, 21]}, notes={"phase": "warm-up"})
        assert (progress.counters["games"], progress.metrics["score"].mean) == (10_000, 20)
        opt.stop()
        assert (other.report_progress().notes, other.stopped, other.join_number) == ({"phase": "warm-up"}, True, 1)


def test_keeping_the_best_and_publishing_it(serve):
    server, model = serve(), mlp()
    with hogwild.Adam(model, lr=1e-3, fresh=True, address=server.address) as opt:
        train(model, opt)
        opt.pull()
        opt.checkpoint(tag="best")
        best = copy.deepcopy(dict(model.state_dict()))
        train(model, opt)
        assert_identical(exported(server.directory, "--checkpoint", "best"), best)
        model.load_state_dict(best)
        opt.publish()
    assert server.stop() == 0
    assert_identical(exported(server.directory), best)
    assert [each["tag"] for each in json.loads(cli("checkpoints", server.directory, "--json").stdout)] == ["best", None]


def test_local_steps_with_two_optimizers(at):
    def optimizers(model):
        matrices, the_rest = ([each for each in model.parameters() if each.dim() == rank] for rank in (2, 1))
        return torch.optim.Muon(matrices), torch.optim.AdamW(the_rest)

    twin = copy.deepcopy(model := mlp())
    train(twin, *optimizers(twin), steps=range(7))
    with hogwild.LocalSteps(model, list(ours := optimizers(model)), every=3, overlap=True, compress="int8", **at):
        train(model, *ours, steps=range(7))
    assert_same(model, twin, rtol=0, atol=1e-3)
    assert_same(shared_copy(model, at), model, rtol=0, atol=0)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = hogwild.KeyedEmbedding(64, std=0.01, min_count=2)
        self.tags = hogwild.KeyedEmbeddingBag(64, mode="sum", std=0.01, max_rows=10_000_000)

    def forward(self, users, tags, offsets):
        return (self.users(users) * self.tags(tags, offsets)).sum(1)


def test_the_ranker_trains_with_prefetching_and_starts_again_from_its_export(serve, at, tmp_path):
    server, model = serve(), Ranker()
    users, tags = hogwild.hash_ids(["ada", "bo"]), hogwild.hash_ids(["jazz", "folk", "jazz"])
    with hogwild.Adagrad(model, lr=0.1, row_wise=True, address=server.address) as opt:
        for now, following in itertools.pairwise([users] * 30):
            model.users.prefetch(following)
            opt.zero_grad()
            (model(now, tags, torch.tensor([0, 2])) - torch.tensor([1, -1])).square().sum().backward()
            opt.step()
        assert model(users, tags, torch.tensor([0, 2])).tolist() == pytest.approx([1, -1], abs=0.1)
        rows = model.users(users).detach()
        assert model.users.topk(rows, k=1)[1].flatten().tolist() == users.tolist()
        opt.checkpoint()
    assert cli("export", server.directory, tmp_path / "model.pt").returncode == 0
    saved = torch.load(tmp_path / "model.pt")
    assert_identical(saved["users.weight"][torch.searchsorted(saved["users.ids"], users)], rows)
    table = hogwild.KeyedEmbedding.from_pretrained(
        saved["users.ids"], saved["users.weight"], freeze=False, max_rows=10**7
    )
    with hogwild.SGD(table, **at):
        assert_identical(table(users).detach(), rows)
