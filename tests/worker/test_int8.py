"""`compress="int8"` under the ordinary optimizers. Exact sums and torch are the oracles."""

import copy

import numpy as np
import pytest
import torch
from support import Flat, RawClient, assert_same, mlp, model_status, push, shared_copy, train
from torch import nn

import hogwild


def step_with(optimizer, model, gradient):
    model.w.grad = gradient.clone()
    optimizer.step()


@pytest.mark.parametrize("size", [1, 255, 256, 257, 70_001, 1_200_000])
@pytest.mark.parametrize("sharded", [False, True])
def test_rounding_does_not_add_up_in_either_direction(size, sharded, at, shards):
    at |= {"address": ",".join(shards)} if sharded else {}
    model, gradient, steps = Flat(size), torch.rand(size) * 0.003, 12
    gradient[::200] = 1  # beside which the rest round to zero in every single push
    with hogwild.SGD(model, lr=1, compress="int8", **at) as optimizer:
        for _ in range(steps):
            step_with(optimizer, model, gradient)
        shared = shared_copy(model, at).w
        assert (shared + steps * gradient).abs().max() < 0.51 / 127
        assert (model.w - shared).abs().max() < 0.52 / 127
        optimizer.pull()
        assert torch.equal(model.w, shared)


def test_a_worker_follows_the_others_and_what_they_publish(at):
    ours, theirs = Flat(600), Flat(600)
    with (
        hogwild.SGD(ours, lr=1, compress="int8", staleness="plain", **at) as packed,
        hogwild.SGD(theirs, lr=1, **at) as plain,
    ):
        for step in range(9):
            step_with(plain, theirs, torch.randn(600))
            if step == 4:
                theirs.w.data.uniform_(1000, 2000)
                plain.publish()
            push(packed, 0.0)
            assert_same(ours, theirs, rtol=0, atol=0.02)
            assert torch.equal(ours.w, theirs.w) == (step == 4)  # only a pull is exact


@pytest.mark.parametrize("staleness", ["plain", "auto", "bound:2"])
def test_adagrad_with_buffers_rows_and_doubles_ends_near_torch(staleness, at):
    model = nn.Sequential(nn.Embedding(50, 5, sparse=True), nn.BatchNorm1d(5), mlp())
    model.register_parameter("unused", nn.Parameter(torch.rand(3, dtype=torch.float64)))
    twin, first = copy.deepcopy(model), copy.deepcopy(model)
    options = {"steps": range(30), "inputs": lambda step: (torch.arange(16) * 7 + step) % 50}
    train(twin, torch.optim.Adagrad(twin.parameters(), lr=0.02, initial_accumulator_value=0.1), **options)
    sharing = {"compress": "int8", "staleness": staleness, **at}
    with hogwild.Adagrad(model, lr=0.02, initial_accumulator_value=0.1, **sharing) as optimizer:
        train(model, optimizer, **options)
    assert (first[2][2].bias - twin[2][2].bias).abs().max() > 0.1
    assert_same(shared_copy(model, at), twin, rtol=0, atol=1e-3)


@pytest.mark.parametrize("rule", ["Adam", "RMSprop", "Adagrad"])
def test_adaptive_rules_train_elements_whose_gradients_are_far_smaller_than_their_neighbours(rule, at):
    ours, theirs, sizes = Flat(6), Flat(6), torch.logspace(2, -3, 6)
    plain = getattr(torch.optim, rule)(theirs.parameters(), lr=0.01)
    with getattr(hogwild, rule)(ours, lr=0.01, compress="int8", **at) as packed:
        for _ in range(50):
            step_with(packed, ours, gradient := sizes * (1 + torch.randn(6) / 2))
            step_with(plain, theirs, gradient)
    assert_same(ours, theirs, rtol=0.2, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
def test_a_bad_gradient_is_refused_and_leaves_no_trace(bad, at):
    model, gradient = Flat(300), torch.ones(300)
    gradient[299] = bad
    with hogwild.SGD(model, lr=1, compress="int8", **at) as optimizer:
        push(optimizer)
        with pytest.raises(hogwild.RejectedError, match="'w'"):
            step_with(optimizer, model, gradient)
        push(optimizer)
        torch.testing.assert_close(model.w.data, torch.full((300,), -2.0))
    assert model_status(at)["version"] == 2


def test_zeros_tiny_values_and_a_live_mask_of_infinities(at):
    model = Flat(3)
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
    with hogwild.SGD(model, lr=1, compress="int8", **at) as optimizer:
        for step, value in enumerate([0.0, 1e-44, 1.0, 1.0, 1.0]):
            model.mask.data[0] = step
            step_with(optimizer, model, torch.full((3,), value))
            assert model.mask.tolist() == [step, -torch.inf]
    torch.testing.assert_close(model.w.data, torch.full((3,), -3.0))


def test_a_killed_server_forgets_the_view_and_loses_nothing(serve):
    server, model, gradient = serve(), Flat(1000), torch.randn(1000)
    with hogwild.SGD(model, lr=1, compress="int8", address=server.address) as optimizer:
        for step in range(8):
            if step in (3, 6):
                server.kill()
                server.start()
            step_with(optimizer, model, gradient)
            torch.testing.assert_close(model.w.data, -(step + 1) * gradient, rtol=0, atol=0.04)
    assert not list(server.arena.rglob("buffer-*"))


def test_no_room_for_a_view_is_a_limit(serve):
    server = serve("--max-memory", "7M")
    with pytest.raises(hogwild.LimitError, match="int8 worker's view"):
        hogwild.SGD(Flat(1_000_000), lr=1, compress="int8", address=server.address)


def test_the_bytes_are_as_documented_and_a_repeat_is_answered_in_full(at):
    table = np.array([0, 0, -1, 300], "<i8").tobytes()
    codes = np.arange(300).astype(np.int8).clip(-127)
    payload = np.array([0.5, 2], "<f4").tobytes() + codes.tobytes()
    expected = -codes * np.repeat([0.5, 2], 256)[:300]
    with RawClient(at["address"], at["name"]) as client:
        client.register(300)
        request = client.join(staleness="plain").member | {"table": table, "groups": [{"lr": 1.0}], "int8": True}
        first = client.ask("push", payload, **request, seq=1)
        assert np.array_equal(np.frombuffer(first["payload"], "<f4"), expected)
        second = client.ask("push", payload, **request, seq=2, view=first["view"])
        assert (second["int8"], second["size"]) == (True, 312)
        scales = np.repeat(np.frombuffer(second["payload"][:8], "<f4"), 256)[:300]
        np.testing.assert_allclose(np.frombuffer(second["payload"][8:308], np.int8) * scales, expected, atol=0.87)
        again = client.ask("push", payload, **request, seq=2, view=first["view"])
        assert np.array_equal(np.frombuffer(again["payload"], "<f4"), 2 * expected)
        assert client.ask("push", payload[:-8], **request, seq=3)["code"] == "malformed"
        assert client.ask("push", payload, **request, seq=4, bfloat16=True)["code"] == "malformed"
