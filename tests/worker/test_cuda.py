"""Workers whose models are on a GPU. torch's optimizers, on the same GPU, are the oracle."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from support import (
    Flat,
    agrees_with_torch,
    assert_same,
    batch,
    exported,
    mlp,
    push,
    shared_copy,
    train,
    train_beside_torch,
)
from torch import nn
from workers import ROUTES

import hogwild

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
MOMENTS = "exp_avg", "exp_avg_sq"


@pytest.fixture(autouse=True)
def _repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def on_gpu(step):
    return batch(step).cuda()


def keep_the_gpu_busy():
    """For some milliseconds, so that whatever does not wait for it reads too early."""
    torch.cuda._sleep(20_000_000)


def test_cuda_worker(via):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda()
    train_beside_torch(model, "SGD", via, lambda m, _: m(torch.randint(50, (16,)).cuda()).square().mean(), lr=0.1)


def test_moving_to_cuda_after_the_optimizer_exists(via):
    model = Flat(3)
    with hogwild.SGD(model, lr=1, clip_norm=100, **via) as optimizer:
        push(optimizer)
        model.cuda()
        push(optimizer)
    assert model.w.is_cuda
    assert model.w.tolist() == shared_copy(Flat(3), via).w.tolist() == [-2] * 3


@pytest.mark.parametrize("rule", ["Adam", "AdamW", "RMSprop", "Adagrad"])
def test_each_rule_matches_torch(rule, via):
    train_beside_torch(mlp().cuda(), rule, via, lambda m, step: m(on_gpu(step)).square().mean(), tolerance=CLOSE)


def test_an_edit_on_the_gpu_is_shared_and_a_nan_is_refused(via):
    with hogwild.SGD(model := Flat(3).cuda(), lr=1, **via) as optimizer:
        push(optimizer)
        model.w.data[0] = 5
        push(optimizer)
        with pytest.raises(hogwild.RejectedError, match="'w'"):
            push(optimizer, torch.nan)
    assert shared_copy(Flat(3), via).w.tolist() == [4, -2, -2]


@pytest.mark.parametrize("route", ["data", "no_grad", "assigned"])
def test_an_edit_on_the_gpu_is_merged_with_the_others_pushes(team, route):
    ours, theirs = team(2, lambda: Flat(160, 160).cuda())
    theirs.step(1.0, times=3)
    expected = ours.shared().w.detach()
    expected[7, 9] += 50
    ROUTES[route](ours.model.w, lambda w: w[7, 9].fill_(50))
    ours.step()
    torch.testing.assert_close((ours.model.w.data, ours.shared().w.data), (expected, expected))


def test_a_load_on_the_gpu_takes_effect_and_so_does_a_last_change(team):
    ours, theirs = team(2, lambda: Flat(3).cuda())
    theirs.step(1.0)
    ours.model.load_state_dict({"w": torch.tensor([1.0, 2, 3])})
    ours.step()
    ours.model.w.data[0] = 9
    for worker in (ours, theirs):
        worker.session.close()
    assert ours.shared().w.tolist() == [9, 2, 3]


@pytest.mark.parametrize("route", ["data", "no_grad"])
def test_an_edit_of_a_huge_frozen_tensor_whose_base_copy_is_on_the_host(team, route):
    (worker,) = team(1, lambda: nn.Sequential(Flat(1), Flat(1500, 1500).requires_grad_(False)).cuda())
    ROUTES[route](worker.model[1].w, lambda w: w[3, 5].fill_(7))
    worker.step(times=2)
    assert route == "data" or worker.shared()[1].w[3, 5] == 7
    worker.session.close()
    frozen = worker.shared()[1].w
    assert (frozen[3, 5], frozen.count_nonzero()) == (7, 1)


class Recurrent(nn.Module):
    """cuDNN keeps all of its weights in one buffer."""

    def __init__(self, flattens=True):
        super().__init__()
        self.lstm, self.flattens = nn.LSTM(5, 7, 2), flattens

    def forward(self, x):
        if self.flattens:
            self.lstm.flatten_parameters()
        return self.lstm(x)[0]


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Linear(5, 6), nn.Linear(6, 2).cuda()

    def forward(self, x):
        return self.far(self.near(x.cpu()).cuda())


def convolutions():
    layers = nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 3, padding=2), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model.cuda()


@pytest.mark.parametrize("build", [lambda: Recurrent().cuda(), Split, convolutions, tied])
def test_kinds_of_model(build, via):
    def script(make):
        train(model := build(), make(model), steps=range(12), inputs=on_gpu)
        return model.state_dict()

    agrees_with_torch(script, via, momentum=0.9)


@pytest.mark.parametrize(
    ("build", "looks_ahead"),
    [
        (lambda: mlp().cuda(), True),
        (Split, True),
        (lambda: Recurrent(flattens=False).cuda(), True),
        (lambda: Recurrent().cuda(), False),  # its forward pass gives the parameters new memory
    ],
)
def test_gradients_are_taken_at_the_look_ahead_and_the_model_holds_the_true_weights(team, build, looks_ahead):
    workers = team(3, build, begun=False, staleness=None, lr=0.05, momentum=0.8)
    for step, worker in enumerate(workers * 5):
        train(worker.model, worker.optimizer, steps=[step], inputs=on_gpu)
    model, ahead, true = worker.model, build(), worker.shared()

    def copy_weights(*_):
        ahead.load_state_dict(dict(model.named_parameters()))

    with model.register_forward_pre_hook(copy_weights):
        train(model, steps=[0], inputs=on_gpu)
    train(ahead, steps=[0], inputs=on_gpu)
    for ours, theirs, shared in zip(model.parameters(), ahead.parameters(), true.parameters(), strict=True):
        assert torch.equal(ours, shared) and torch.equal(ours, theirs) != looks_ahead
        torch.testing.assert_close(ours.grad, theirs.grad, **CLOSE)


def test_flattening_after_the_optimizer_exists(at):
    def script(make):
        optimizer = make(model := Recurrent())
        train(model, optimizer)
        train(model.cuda(), optimizer, steps=range(12), inputs=on_gpu)
        train(model.cpu(), optimizer)
        return model.state_dict()

    agrees_with_torch(script, at)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_keep_master_weights(dtype, via):
    model, steps = Flat(5, dtype=dtype).cuda(), 40
    with hogwild.SGD(model, lr=2**-14, **via) as optimizer:
        model.w.data.fill_(1)
        for _ in range(steps):
            push(optimizer)
    expected = torch.full((5,), 1 - steps * 2**-14, dtype=torch.float64)
    assert model.w.tolist() == expected.to(dtype).tolist()
    assert shared_copy(Flat(5, dtype=torch.float64), via).w.tolist() == expected.tolist()


def test_mixed_precision_skips_the_same_steps_as_torch(via):
    def script(make):
        optimizer, scaler = make(model := mlp().cuda()), torch.amp.GradScaler(init_scale=2.0**20, growth_interval=4)
        for step in range(16):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(on_gpu(step)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**20
        return model.state_dict(), scaler.get_scale()

    agrees_with_torch(script, via, lr=2**-4)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag", "KeyedEmbedding", "KeyedEmbeddingBag"])
@pytest.mark.parametrize("moved", ["before", "after"])
def test_a_table_on_the_servers_feeds_a_model_on_the_gpu(kind, scaled, moved, at):
    ours = nn.Sequential(getattr(hogwild, kind)(*((4,) if "Keyed" in kind else (30, 4))), nn.Linear(4, 1))
    with hogwild.SGD(ours.cuda() if moved == "before" else ours, lr=0.1, **at) as optimizer:
        every = torch.arange(30, device="cuda")[:, None]
        rows = ours.cuda()[0](every).detach().view(30, 4)
        twin = getattr(nn, kind.removeprefix("Keyed")).from_pretrained(rows, freeze=False)
        theirs = nn.Sequential(twin, copy.deepcopy(ours[1]))
        for model, stepper in (ours, optimizer), (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1)):
            scaler = torch.amp.GradScaler(growth_interval=1, enabled=scaled)
            torch.manual_seed(1)
            for _ in range(8):
                stepper.zero_grad()
                scaler.scale(model(torch.randint(30, (6, 3)).cuda()).square().mean()).backward()
                keep_the_gpu_busy()
                scaler.step(stepper)
                scaler.update()
        torch.testing.assert_close(ours[0](every), theirs[0](every), **CLOSE)
        assert_same(ours[1], theirs[1], **CLOSE)


def test_rows_that_another_worker_changed_reach_the_gpu(via):
    here, there = nn.Embedding(9, 2, sparse=True).cuda(), nn.Embedding(9, 2, sparse=True)
    with hogwild.SGD(here, lr=1, **via), hogwild.SGD(there, lr=1, **via) as other:
        before = here(ids := torch.tensor([3, 5], device="cuda"))
        there(torch.tensor([3])).sum().backward()
        other.step()
        torch.testing.assert_close(before - here(ids), torch.tensor([[1.0, 1], [0, 0]], device="cuda"))


def test_a_step_waits_for_the_stream_that_it_is_called_on(via):
    def script(make):
        optimizer = make(model := mlp().cuda())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(12):
                optimizer.zero_grad()
                model(on_gpu(step)).square().mean().backward()
                keep_the_gpu_busy()
                model[0].weight.grad.mul_(3)
                model[2].bias.data.mul_(0.9)
                optimizer.step()
        torch.cuda.synchronize()
        return model.state_dict()

    agrees_with_torch(script, via)


def test_passes_replayed_from_a_cuda_graph(at):
    def script(make):
        optimizer = make(model := mlp().cuda())
        graphed = torch.cuda.make_graphed_callables(model, (on_gpu(0),))
        train(graphed, optimizer, steps=range(12), inputs=on_gpu)
        return model.state_dict()

    agrees_with_torch(script, at)


def test_a_step_cannot_be_captured_in_a_cuda_graph(at):
    """It would be applied once, and never by a replay. A failed capture spoils its process."""
    code = f"""if True:
        import hogwild, torch
        model = torch.nn.Linear(2, 1).cuda()
        optimizer = hogwild.Adam(model, **{at})
        model(torch.ones(2, device="cuda")).backward()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            optimizer.step()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode
    assert "call step() after graph.replay()" in result.stderr


def test_the_gpu_as_the_default_device(via):
    def script(make):
        with torch.device("cuda"):
            model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1))
            optimizer = make(model)
            clamp = lambda model: model[0].weight.data.clamp_(-1, 1)  # noqa: E731
            train(model, optimizer, steps=range(12), inputs=lambda _: torch.randint(50, (16,)), after=clamp)
            optimizer.load_state_dict(optimizer.state_dict())
            return model.state_dict()

    agrees_with_torch(script, via)


def test_state_and_rates_on_the_gpu(at):
    def script(make):
        model = mlp().cuda()
        train(model, earlier := torch.optim.Adam(model.parameters(), fused=True), inputs=on_gpu)
        (optimizer := make(model)).load_state_dict(earlier.state_dict())
        optimizer.param_groups[0]["lr"] = torch.tensor(0.02, device="cuda")
        train(model, optimizer, inputs=on_gpu)
        optimizer.state[model[0].weight]["exp_avg"].mul_(model[0].weight.detach() > 0)
        train(model, optimizer, inputs=on_gpu)
        moments = [each[name].cpu() for each in optimizer.state_dict()["state"].values() for name in MOMENTS]
        return model.state_dict(), moments

    agrees_with_torch(script, at, "Adam")


def test_accumulation_and_clipping_over_shards(shards, at):
    theirs = copy.deepcopy(ours := nn.Sequential(nn.Linear(5, 9000), nn.Linear(9000, 3)).cuda())
    plain = torch.optim.SGD(theirs.parameters(), lr=0.1)
    with hogwild.SGD(ours, lr=0.1, accumulate=2, clip_norm=0.5, address=",".join(shards), name=at["name"]) as shared:
        train(ours, shared, steps=range(8), inputs=on_gpu)
        shared.report(loss=torch.ones((), device="cuda"))
    for first in range(0, 8, 2):
        plain.zero_grad()
        (theirs(torch.cat([on_gpu(first), on_gpu(first + 1)])) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    assert_same(ours, theirs, **CLOSE)


@pytest.mark.filterwarnings("ignore:model 'default' at")
def test_a_copy_on_the_gpu_moves_a_wiped_server_forward_and_exports_without_one(serve, monkeypatch):
    server, model = serve(), Flat(3).cuda()
    with hogwild.SGD(model, lr=1, address=server.address) as optimizer:
        for step in range(9):
            if step == 5:
                server.lose_memory()
                server.start()
            push(optimizer)
    server.stop()
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert exported(server.directory)["w"].tolist() == model.w.tolist() == [-optimizer.version] * 3
    assert optimizer.version >= 8  # the push in flight may be lost


@pytest.mark.parametrize("overlap", [False, True])
def test_local_steps_alone_are_torchs_and_follow_another_worker(overlap, at):
    theirs = copy.deepcopy(ours := convolutions())
    train(theirs, torch.optim.NAdam(theirs.parameters()), steps=range(10), inputs=on_gpu)
    with hogwild.LocalSteps(ours, optimizer := torch.optim.NAdam(ours.parameters()), 4, overlap, **at) as local:
        train(ours, optimizer, steps=range(10), inputs=on_gpu)
        local.sync()
        assert_same(ours, theirs, rtol=0, atol=0)
        with hogwild.LocalSteps(theirs, other := torch.optim.SGD(theirs.parameters(), lr=0.1), **at):
            train(theirs, other, inputs=on_gpu)
    assert_same(ours, theirs)


def test_launched_workers_share_a_gpu_that_their_parent_has_used(shm):
    def work(model):
        with hogwild.SGD(model, lr=1, staleness="plain") as optimizer:
            for _ in range(20):
                model[hogwild.rank()].grad = torch.ones(3, device="cuda")
                optimizer.step()
        return model[hogwild.rank()].detach()

    results = hogwild.launch(work, nn.ParameterList([torch.zeros(3), torch.zeros(3)]).cuda(), workers=2)
    assert [each.tolist() for each in results] == [[-20] * 3] * 2
