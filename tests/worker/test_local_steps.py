"""`LocalSteps` with one worker. The oracle is the same script without it."""

import contextlib
import copy
import gc
import pickle

import pytest
import torch
from commands import exported
from support import (
    Flat,
    assert_identical,
    assert_same,
    batch,
    mlp,
    model_status,
    push,
    shared_copy,
    train,
    wait_until,
)
from torch import nn
from torch.nn.utils.prune import l1_unstructured

import hogwild
from hogwild.worker.torch_internals import step_is_watched

OPTIMIZERS = sorted(name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer")


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)


def same_as_without(script, at, **options):
    """`script(wrap)` returns its model, which must be bit for bit what it is if `wrap` does nothing."""
    torch.manual_seed(0)
    expected = script(lambda *_: None)
    with contextlib.ExitStack() as stack:
        torch.manual_seed(0)
        options = {"every": 4} | options | at
        model = script(lambda *wrapped: stack.enter_context(hogwild.LocalSteps(*wrapped, **options)))
    assert_identical(model.state_dict(), expected.state_dict())
    with torch.no_grad():
        for tensor in (*expected.parameters(), *expected.buffers()):
            tensor.zero_()
    hogwild.pull(expected, at["address"], at["name"])
    assert_identical(expected.state_dict(), model.state_dict())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_torch_optimizer(kind, overlap, at):
    def script(wrap):
        model = nn.Sequential(nn.Embedding(9, 3, sparse=kind == "SparseAdam"))
        wrap(model, optimizer := getattr(torch.optim, kind)(model.parameters(), lr=0.05))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
        for step in range(10):

            def closure(step=step):
                optimizer.zero_grad()
                (loss := (model(torch.tensor([step % 9, 2])) - batch(step, (2, 3))).square().mean()).backward()
                return loss

            optimizer.step(closure)
            schedule.step()
        return model

    same_as_without(script, at, overlap=overlap)
    assert model_status(at)["version"] == 3


@pytest.mark.parametrize("overlap", [False, True])
def test_muon_with_adamw_and_buffers(overlap, via):
    def script(wrap):
        model = nn.Sequential(nn.BatchNorm1d(5), mlp())
        optimizers = [
            torch.optim.Muon([each for each in model.parameters() if each.ndim == 2], lr=0.02),
            torch.optim.AdamW([each for each in model.parameters() if each.ndim < 2]),
        ]
        wrap(model, optimizers)
        train(model, *optimizers, steps=range(13))
        return model

    same_as_without(script, via, overlap=overlap)
    assert model_status(via)["version"] == 4


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def channels_last():
    layers = nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 3, padding=2), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def normalised():
    parametrizations = nn.utils.parametrizations
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(5, 4)), parametrizations.spectral_norm(nn.Linear(4, 3)))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("seen", torch.zeros(()))
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, x):
        self.seen = self.seen + len(x)
        return self.scale * super().forward(x)


@pytest.mark.parametrize("build", [tied, channels_last, normalised, Counting])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_kinds_of_model_over_shards(build, dtype, shards, at):
    def script(wrap):
        wrap(model := build().to(dtype), optimizer := sgd(model))
        train(model, optimizer, steps=range(10), inputs=lambda step: batch(step).to(dtype))
        return model

    same_as_without(script, at | {"address": ",".join(shards)}, overlap=True)


def clamp(model, optimizer, step):
    model[0].weight.data.clamp_(-0.2, 0.2)


def initialise_first(model, optimizer, step):
    if step < 0:
        model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
        model[2].bias.data.fill_(3)


def go_back(model, optimizer, step):
    if step == 1:
        model.best = copy.deepcopy(model.state_dict())
    if step == 6:
        model.load_state_dict(model.best)


def swap_for_an_evaluation(model, optimizer, step):
    saved = copy.deepcopy(model.state_dict())
    model.load_state_dict({key: value * 0 for key, value in saved.items()})
    model.load_state_dict(saved)


def unfreeze_and_freeze(model, optimizer, step):
    model[0].requires_grad_(2 <= step < 7)


def grow(model, optimizer, step):
    if step == 5:
        optimizer.add_param_group({"params": model.append(nn.Linear(3, 3))[-1].parameters()})


def replace_the_head(model, optimizer, step):
    if step == 5:
        model[2] = nn.Linear(37, 3)
        optimizer.add_param_group({"params": model[2].parameters()})


def prune(model, optimizer, step):
    if step == 5:
        l1_unstructured(model[0], "weight", 0.5)


def follow_with_an_average(model, optimizer, step):
    model.average.data.lerp_(model[0].bias.data, 0.1)


def load_a_frozen_tensor(model, optimizer, step):
    if step == 8:
        model.load_state_dict({"average": torch.ones(37)}, strict=False)


def edit_at_the_end(model, optimizer, step):
    if step == 9:
        model[0].weight.data.mul_(2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        clamp, initialise_first, go_back, swap_for_an_evaluation, unfreeze_and_freeze, grow, replace_the_head, prune,
        follow_with_an_average, load_a_frozen_tensor, edit_at_the_end,
    ],
)  # fmt: skip
def test_a_scripts_own_changes(change, overlap, at):
    def script(wrap):
        optimizer = sgd(model := mlp())
        model.average = nn.Parameter(torch.zeros(37), requires_grad=False)
        wrap(model, optimizer)
        change(model, optimizer, -1)
        for step in range(10):
            train(model, optimizer, steps=[step])
            change(model, optimizer, step)
        return model

    same_as_without(script, at, overlap=overlap)


@pytest.mark.parametrize("call", ["sync", "pull", "checkpoint", "publish"])
def test_a_call_in_mid_round_brings_the_server_up_to_date(call, serve):
    at = {"address": serve().address, "name": "default"}

    def script(wrap):
        local = wrap(model := nn.Sequential(nn.BatchNorm1d(5), mlp()), optimizer := sgd(model))
        for steps in range(2), range(2, 7), ():
            train(model, optimizer, steps=steps)
            if local:
                with torch.inference_mode():
                    getattr(local, call)()
                assert_same(shared_copy(model, at), model)
        return model

    same_as_without(script, at, overlap=True)
    assert model_status(at)["version"] == (1 if call == "publish" else 3)


def test_a_parameter_outside_the_model_and_a_subclass_that_calls_its_parent(at):
    class Noisy(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, outside = Flat(2), nn.Parameter(torch.zeros(1))
    torch.optim.SGD([outside])  # from now on the parent's step has hooks too
    with hogwild.LocalSteps(model, optimizer := Noisy([model.w, outside], lr=1), every=3, **at) as local:
        for step in range(1, 8):
            push(optimizer)
            assert local.version == step // 3
    model, outside = Flat(2), nn.Parameter(torch.zeros(1))
    with (
        pytest.warns(hogwild.HogwildWarning, match="fresh=True"),
        hogwild.LocalSteps(model, Noisy([model.w, outside]), **at),
    ):
        assert model.w.tolist() + outside.tolist() == [-7] * 3


@pytest.mark.parametrize("momentum", [0, 0.6])
def test_alone_the_outer_step_is_nesterovs(momentum, via):
    outer = torch.optim.SGD((shared := mlp()).parameters(), lr=0.7, momentum=momentum, nesterov=momentum > 0)
    model, twin = copy.deepcopy(shared), copy.deepcopy(shared)
    ours, theirs = sgd(model), sgd(twin)
    with hogwild.LocalSteps(model, ours, every=3, outer_lr=0.7, outer_momentum=momentum, **via):
        for _ in range(5):
            train(model, ours)
            train(twin, theirs)
            for before, after in zip(shared.parameters(), twin.parameters(), strict=True):
                before.grad = before.data - after.data
            outer.step()
            twin.load_state_dict(shared.state_dict())
            assert_same(model, shared)


@pytest.mark.parametrize("compress", [None, "int8"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_change_that_is_not_finite_is_refused_and_training_goes_on(overlap, compress, at):
    model = nn.Sequential(nn.BatchNorm1d(5), mlp())
    optimizer = torch.optim.Adam(model.parameters())
    with hogwild.LocalSteps(model, optimizer, every=3, overlap=overlap, compress=compress, **at) as local:
        train(model, optimizer)
        local.pull()
        good = shared_copy(model, at)
        with pytest.warns(hogwild.HogwildWarning, match=r"refused: tensor '[01]\..*goes on from the shared"):
            train(model, optimizer, steps=range(4 if overlap else 3), inputs=lambda step: batch(step) / 0)
            local.sync()
        assert_identical(model.state_dict(), good.state_dict())
        assert_identical(shared_copy(model, at).state_dict(), good.state_dict())
        train(model, optimizer, steps=range(6))
    assert model_status(at)["version"] == 3
    assert model_status(at)["rejected"] >= 1
    assert all(each.isfinite().all() for each in model.state_dict().values())


@pytest.mark.filterwarnings("ignore:a round of local steps")
def test_a_worker_that_only_diverges_fails(at):
    optimizer = sgd(model := Flat(2))
    with pytest.raises(hogwild.RejectedError, match=r"'w'.*10 rounds in a row"):
        with hogwild.LocalSteps(model, optimizer, every=1, **at):
            for _ in range(10):
                push(optimizer, torch.nan)


def test_values_loaded_at_the_end_replace_the_steps_that_were_not_yet_sent(at):
    optimizer = torch.optim.SGD((model := Flat(1)).parameters(), lr=1)
    with hogwild.LocalSteps(model, optimizer, **at):
        push(optimizer)
        model.load_state_dict({"w": torch.tensor([5.0])})
    assert (model.w.item(), shared_copy(model, at).w.item()) == (5, 5)


def test_an_adapter_merged_after_the_last_step_is_shared(at):
    def script(wrap):
        wrap(model := tied(), optimizer := sgd(model))
        train(model, optimizer)
        model[0].bias.data += 1
        return model

    same_as_without(script, at)


def test_it_lasts_as_long_as_its_model_and_then_sends_the_last_steps(at):
    optimizer = torch.optim.SGD((model := Flat(1)).parameters(), lr=1)
    hogwild.LocalSteps(model, optimizer, every=2, overlap=True, **at)
    for _ in range(5):
        gc.collect()
        push(optimizer)
    pickle.dumps((model, optimizer))
    del optimizer
    gc.collect()
    assert len(model_status(at)["workers"]) == 1
    del model
    wait_until(lambda: (gc.collect(), model_status(at)["workers"])[1] == [])  # another thread may be collecting
    assert shared_copy(Flat(1), at).w.item() == -5
    hogwild.LocalSteps(other := Flat(1), sgd(other), fresh=True, **at).close()
    assert not step_is_watched(sgd(other))  # no global hook is left


def test_a_new_one_for_the_same_tensors_takes_over(at):
    def script(wrap):
        model = mlp()
        for stage in range(3):
            if stage == 2:
                model.load_state_dict(mlp().state_dict())
            wrap(model, optimizer := sgd(model, lr=0.1 / (1 + stage)))
            train(model, optimizer, steps=range(6))
        return model

    same_as_without(script, at)


def test_publishing_drops_the_outer_momentum(at):
    optimizer = torch.optim.SGD((model := Flat(1)).parameters(), lr=1)
    with hogwild.LocalSteps(model, optimizer, every=1, outer_momentum=0.9, **at) as local:
        push(optimizer)
        model.w.data.zero_()
        local.publish()
        push(optimizer, 0.0)
        with pytest.raises(hogwild.MismatchError, match="outer_momentum decides"):
            hogwild.LocalSteps(other := Flat(1), sgd(other), **at)
    assert model.w.item() == 0


def test_after_closing_the_optimizer_is_plain_and_can_be_wrapped_again(at):
    optimizer = torch.optim.SGD((model := Flat(1)).parameters(), lr=1)
    with hogwild.LocalSteps(model, optimizer, every=1, **at) as local:
        push(optimizer)
    push(optimizer)
    assert (model.w.item(), shared_copy(model, at).w.item()) == (-2, -1)
    with pytest.raises(hogwild.HogwildError, match="closed"):
        local.sync()
    hogwild.LocalSteps(model, optimizer, fresh=True, **at)
    push(optimizer)
    with hogwild.LocalSteps(model, optimizer, fresh=True, **at) as local:
        assert (local.version, shared_copy(model, at).w.item()) == (0, -3)


@pytest.mark.long
def test_export_has_the_models_own_keys_and_extra_state(serve):
    class Labelled(nn.Linear):
        def get_extra_state(self):
            return self.bias.detach() * 2

        def set_extra_state(self, state):
            pass

    server, model = serve(), nn.Sequential(tied(), Labelled(5, 2))
    with hogwild.LocalSteps(torch.compile(model), optimizer := sgd(model), every=2, address=server.address):
        train(model, optimizer)
    server.stop()
    torch.testing.assert_close(exported(server.directory), dict(model.state_dict()))
    assert "0.0.bias" not in exported(server.directory, "--trained-only")


def test_the_steps_of_an_optimizer_beside_the_wrapped_one_are_edits(at):
    def script(wrap):
        model = mlp()
        wrap(model, first := sgd(model[0]))
        train(model, first, sgd(model[2]), steps=range(10))
        return model

    same_as_without(script, at)


def test_an_optimizer_that_takes_over_from_the_wrapped_one_is_refused(at):
    with hogwild.LocalSteps(model := mlp(), sgd(model), **at):
        with pytest.raises(hogwild.HogwildError, match=r"a SGD that LocalSteps was not given is training '2\.weight'"):
            train(model, sgd(model[2]))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"every": 0}, "every.* got 0"), ({"every": 2.5}, "every.* got 2.5"), ({"overlap": 1}, "overlap"),
        ({"compress": "int4"}, "int4"), ({"compress": "bfloat16"}, "use 'int8'"), ({"outer_lr": 0}, "outer_lr"),
        ({"outer_momentum": 1}, "outer_momentum"), ({"staleness": "auto"}, "by itself"),
        ({"clip_norm": 1}, "clip_grad_norm_"), ({"compress": "int8", "transport": "shm"}, "wire"),
        ({"optimizers": []}, "at least one"), ({"optimizers": torch.optim.SGD}, "got a type"),
        ({"model": []}, "nn.ModuleDict"), ({"model": Flat(1)}, "none of the optimizers' parameters"),
    ],
)  # fmt: skip
def test_bad_arguments(options, text, at):
    model = Flat(1)
    with pytest.raises(ValueError, match=text):
        hogwild.LocalSteps(**{"model": model, "optimizers": sgd(model)} | options, **at)


def test_what_it_cannot_wrap_or_join(at):
    table = hogwild.Embedding(3, 2)
    with pytest.raises(ValueError, match="'weight' lives on the servers"):
        hogwild.LocalSteps(table, sgd(table), **at)
    with hogwild.SGD(model := Flat(1), **at) as shared:
        with pytest.raises(ValueError, match="torch's optimizers"):
            hogwild.LocalSteps(model, shared, **at)
        with pytest.raises(hogwild.MismatchError, match="LocalSteps here but SGD"):
            hogwild.LocalSteps(model, sgd(model), **at)


@pytest.mark.parametrize("kind", sorted(set(OPTIMIZERS) - set(hogwild.__all__)))
def test_asking_for_an_optimizer_that_we_lack(kind):
    with pytest.raises(AttributeError, match=rf"LocalSteps\(model, torch.optim.{kind}"):
        getattr(hogwild, kind)
