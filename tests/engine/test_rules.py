"""Each rule against torch.optim, and the options that torch lacks against a float64 loop."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Flat, assert_same, give_gradients, mlp, push

import hogwild
from hogwild.engine.model import SharedModel
from hogwild.protocol.rules import TORCH_RULES
from hogwild.worker.client.queries import status

DENSE_RULES = [rule for rule in TORCH_RULES if rule != "SparseAdam"]  # torch's takes only sparse gradients
SETTINGS = [
    *((rule, {}) for rule in DENSE_RULES),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.1, "weight_decay": 0.01, "maximize": True}),
    ("RMSprop", {"lr": 1e-3, "centered": True}),
    ("RMSprop", {"lr": 1e-3, "momentum": 0.9}),
    ("RMSprop", {"lr": 1e-3, "centered": True, "momentum": 0.5}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Adam", {"lr": torch.tensor(0.0078125), "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("Adam", {"betas": (0.0, 0.99)}),
    ("Adam", {"betas": (0.99, 0.9)}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True}),
]


@pytest.mark.parametrize(("rule", "options"), SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_worker_matches_torch(via, rule, options, dtype):
    model = mlp(dtype)
    twin = copy.deepcopy(model)
    theirs = getattr(torch.optim, rule)(twin.parameters(), **options)
    with getattr(hogwild, rule)(model, **options, **via) as ours:
        assert ours.transport == via["transport"]
        for step in range(200):
            give_gradients(model, twin, scale=10.0 if step % 50 == 7 else 1.0)
            ours.step()
            theirs.step()
        assert ours.version == 200
    loose = dtype == torch.float32 or torch.is_tensor(options.get("lr"))  # torch then works in the rate's type
    assert_same(model, twin, rtol=0, atol=2e-5 if loose else 1e-12)


@pytest.mark.parametrize("rule", DENSE_RULES)
@pytest.mark.parametrize("transports", [("wire", "wire"), ("shm", "direct")])
def test_workers_taking_turns_match_one_torch_optimizer(at, rule, transports):
    options = {"momentum": 0.9} if rule == "SGD" else {}
    models = [mlp(torch.float64), mlp(torch.float64)]
    twin = copy.deepcopy(models[0])
    theirs = getattr(torch.optim, rule)(twin.parameters(), **options)
    ours = [
        getattr(hogwild, rule)(m, transport=t, staleness="plain", **options, **at)
        for m, t in zip(models, transports, strict=True)
    ]
    for step in range(100):
        give_gradients(models[step % 2], twin)
        ours[step % 2].step()
        theirs.step()
        assert_same(models[step % 2], twin, rtol=0, atol=1e-12)


def test_a_push_split_over_threads_and_frames_matches_torch(via):
    model = torch.nn.Sequential(torch.nn.Linear(701, 901), torch.nn.Linear(901, 1), torch.nn.Linear(1, 555_555))
    twin = copy.deepcopy(model)
    theirs = torch.optim.Adam(twin.parameters())
    with hogwild.Adam(model, **via) as ours:
        for _ in range(3):
            give_gradients(model, twin)
            ours.step()
            theirs.step()
    assert_same(model, twin)


@pytest.mark.parametrize("rule", TORCH_RULES)
def test_arguments_and_defaults_are_torchs(rule):
    ours = inspect.signature(getattr(hogwild, rule)).parameters
    for position, (name, theirs) in enumerate(inspect.signature(getattr(torch.optim, rule)).parameters.items()):
        assert (ours[name].default, ours[name].kind) == (theirs.default, theirs.kind)
        assert theirs.kind == theirs.KEYWORD_ONLY or list(ours)[position] == name


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "dampening": 0.1}),
        ("RMSprop", {"alpha": -0.1}),
        ("Adagrad", {"initial_accumulator_value": -1}),
        ("Adam", {"betas": (1.0, 0.9)}),
        ("AdamW", {"weight_decay": -1}),
        ("SparseAdam", {"eps": 0}),
    ],
)
def test_invalid_values_raise_as_torchs_do(at, rule, options):
    with pytest.raises(ValueError) as theirs:
        getattr(torch.optim, rule)(mlp().parameters(), **options)
    with pytest.raises(ValueError) as ours:
        getattr(hogwild, rule)(mlp(), **options, **at)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    "option",
    [
        {"capturable": True}, {"differentiable": True}, {"eps_inside_sqrt": True}, {"accumulate": 0},
        {"accumulate": 1.5}, {"clamp": (1, -1)}, {"clamp": 1}, {"clip_norm": 0}, {"transport": "tcp"},
        {"timeout": -1}, {"name": ""}, {"staleness": "drop"}, {"compress": "zip"}, {"address": "nonsense"},
        {"lr": float("inf")},
    ],
)  # fmt: skip
def test_options_that_cannot_be_honoured_are_refused_by_name(at, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        hogwild.Adam(mlp(), **(at | option))


def test_foreach_and_fused_are_ignored(at):
    model = Flat(2)
    with hogwild.SGD(model, lr=1, foreach=True, fused=True, **at) as optimizer:
        push(optimizer)
    assert model.w.tolist() == [-1, -1]


def reproduce(via, rule, options, update, lr_at=lambda t: None):
    """`update(p, g, state, t)` is the published equation."""
    model = Flat(50, dtype=torch.float64)
    torch.nn.init.normal_(model.w)
    p, state = model.w.detach().numpy().copy(), {"a": 0.0, "b": 0.0}
    with rule(model, **options, **via) as optimizer:
        for t in range(1, 101):
            give_gradients(model, scale=0.3)
            p = update(p, model.w.grad.numpy().copy(), state, t)
            optimizer.step(lr=lr_at(t))
    np.testing.assert_allclose(model.w.detach(), p, rtol=0, atol=1e-12)


def test_reproduces_a3c_shared_rmsprop_with_annealing(via):
    def update(p, g, state, t):
        g = g + 0.01 * p
        state["a"] = 0.99 * state["a"] + 0.01 * g * g
        return p - 0.01 * (1 - t / 101) * g / (np.sqrt(state["a"]) + 0.1)

    options = {"lr": 1e-2, "alpha": 0.99, "eps": 0.1, "weight_decay": 0.01}
    reproduce(via, hogwild.RMSprop, options, update, lambda t: 0.01 * (1 - t / 101))


def test_reproduces_tensorflow_rmsprop(via):
    def update(p, g, state, t):
        state["a"] = 0.99 * state["a"] + 0.01 * g * g
        return p - 0.01 * g / np.sqrt(state["a"] + 0.1)

    reproduce(via, hogwild.RMSprop, {"eps": 0.1, "eps_inside_sqrt": True}, update)


def test_reproduces_megengine_adagrad(via):
    def update(p, g, state, t):
        g = g + 0.1 * p
        state["a"] += g * g
        return p - 0.01 / (1 + (t - 1) * 0.05) * g / np.sqrt(state["a"] + 1e-10)

    options = {"lr": 1e-2, "eps": 1e-10, "eps_inside_sqrt": True, "lr_decay": 0.05, "weight_decay": 0.1}
    reproduce(via, hogwild.Adagrad, options, update)


def test_reproduces_basecls_sgd(via):
    def update(p, g, state, t):
        g = g + 1e-3 * p
        state["a"] = 0.9 * state["a"] + g
        return p - 0.1 * (g + 0.9 * state["a"])

    reproduce(via, hogwild.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-3}, update)


def test_reproduces_jacinle_accumulation(via):
    def update(p, g, state, t):
        state["a"] += g
        if t % 4 == 0:
            p, state["a"] = p - 0.1 * state["a"] / 4, 0.0
        return p

    reproduce(via, hogwild.SGD, {"lr": 0.1, "accumulate": 4}, update)


def test_reproduces_wyrm_adam(via):
    def update(p, g, state, t):
        g = np.clip(g, -0.2, 0.1) + 0.01 * p
        state["a"] = 0.9 * state["a"] + 0.1 * g
        state["b"] = 0.999 * state["b"] + 0.001 * g * g
        return p - 0.05 * state["a"] / (1 - 0.9**t) / (np.sqrt(state["b"] / (1 - 0.999**t)) + 1e-8)

    reproduce(via, hogwild.Adam, {"lr": 0.05, "weight_decay": 0.01, "clamp": (-0.2, 0.1)}, update)


def test_stages_run_in_order(via):
    def update(p, g, state, t):
        state["a"] += g
        if t % 2:
            return p
        g, state["a"] = np.clip(state["a"] / 2, -0.2, 0.2), 0.0
        g *= min(1, 1.1 / np.linalg.norm(g))
        return p - 0.1 * (-g + 0.5 * p)

    options = {"accumulate": 2, "clamp": (-0.2, 0.2), "clip_norm": 1.1, "maximize": True, "weight_decay": 0.5}
    reproduce(via, hogwild.SGD, {"lr": 0.1, **options}, update)


def test_accumulation_counts_a_missing_gradient_as_zero_and_close_pushes_the_rest(via):
    sometimes, never = torch.zeros(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with hogwild.SGD([{"params": sometimes}, {"params": never, "weight_decay": 1}], lr=1, accumulate=3, **via) as opt:
        for gradient in (6.0, None, None, 1.0, 3.0):
            sometimes.grad = None if gradient is None else torch.tensor([gradient])
            opt.step()
        assert (sometimes.item(), opt.version) == (-2, 1)
    assert (sometimes.item(), never.item(), opt.version) == (-4, 1, 2)


def test_clipping_leaves_the_callers_gradients_alone_and_copes_with_a_norm_that_overflows(at):
    model = Flat(100)
    with hogwild.SGD(model, lr=1, clip_norm=10, **at) as optimizer:
        push(optimizer, 1e19)
    torch.testing.assert_close(model.w.data, torch.full((100,), -1.0))
    assert model.w.grad.eq(1e19).all()


def test_closure_and_rate_for_one_step(at):
    model = Flat(1)
    with hogwild.SGD(model, lr=1, **at) as optimizer:

        def closure():
            optimizer.zero_grad()
            (loss := 2 * model.w.sum() + 5).backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure, lr=0.25).item() == 5
        optimizer.step()
        assert model.w.item() == -2.5
        with pytest.raises(ValueError, match="lr="):
            optimizer.step(0.1)
        with pytest.raises(ValueError, match="lr must be"):
            optimizer.step(lr=float("nan"))


def moved_by_one_step(rule, at, state, gradient, **options):
    """Late in a run, once a race has left this state in the server's memory."""
    model = Flat(64)
    with rule(model, lr=1, **options, **at) as optimizer:
        saved = optimizer.state_dict()
        saved["state"] = {0: {"step": 10_000} | {name: torch.zeros(64) for name in state}}
        optimizer.load_state_dict(saved)
        push(optimizer, 0.0)
        folders = Path(status(at["address"])["servers"][0]["shared_memory"]).glob("model-*")
        (shared,) = (each for each in map(SharedModel.open, folders) if each.name == at["name"])
        for name, value in state.items():
            shared.arrays[0, name][:] = value
        push(optimizer, gradient)
    return model.w.abs().max().item()


@pytest.mark.parametrize("rule", [hogwild.Adam, hogwild.AdamW, hogwild.SparseAdam])
def test_mismatched_moments_give_no_huge_step(via, rule):
    assert 1 < moved_by_one_step(rule, via, {"exp_avg": 100.0, "exp_avg_sq": 1e-20}, 1e-10) <= 7.3


def test_mismatched_centered_statistics_give_no_huge_step(via):
    state = {"grad_avg": 1.0, "square_avg": 1e-20}
    assert 0 < moved_by_one_step(hogwild.RMSprop, via, state, 1.0, centered=True) <= 1


@pytest.mark.parametrize("beta1_at", [lambda t: 0.9, lambda t: 0.5 if t < 150 else 0.97])
def test_the_moment_floor_never_changes_a_serial_run(at, beta1_at):
    """Gradients that grow by β₂/β₁ a step bring m²/v as near its bound as it gets."""
    model, twin = Flat(1, dtype=torch.float64), Flat(1, dtype=torch.float64)
    optimizers, gradient = [hogwild.Adam(model, eps=0, **at), torch.optim.Adam(twin.parameters(), eps=0)], 1e-40
    for t in range(200):
        gradient *= 0.999 / beta1_at(t)
        for optimizer in optimizers:
            optimizer.param_groups[0]["betas"] = (beta1_at(t), 0.999)
            push(optimizer, gradient)
    assert_same(model, twin, rtol=1e-12, atol=0)


@pytest.mark.parametrize("rule", [hogwild.Adam, hogwild.RMSprop, hogwild.Adagrad])
def test_no_epsilon_and_no_gradient_is_no_nan(at, rule):
    model = Flat(20)
    with rule(model, eps=0, **at) as optimizer:
        push(optimizer, 0.0)
    assert model.w.eq(0).all()
