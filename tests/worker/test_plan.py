"""The push plan: every kind of tensor and option, in any mix, and kept from step to step."""

import itertools
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Flat, give_gradients, push, shared_copy
from torch import nn

import hogwild
from hogwild.worker.replica import replica

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ROWS = 9
_names = itertools.count()


def zeros(width, dtype, transposed):
    return torch.zeros(width, ROWS, dtype=dtype).T if transposed else torch.zeros(ROWS, width, dtype=dtype)


def draw_gradient(parameter, kind):
    if kind == "none":
        return None
    if kind == "sparse":  # eighths add up exactly in any type
        ids = torch.randint(ROWS, (1, int(torch.randint(5, ()))))
        values = (torch.randint(-8, 9, (ids.numel(), parameter.shape[1])) / 8).to(parameter.dtype)
        return torch.sparse_coo_tensor(ids, values, parameter.shape, check_invariants=True)
    return zeros(parameter.shape[1], parameter.dtype, kind == "transposed").normal_()


def pushed(gradients, clamp, clip_norm):
    """What the rule should get, in float64. Clamping reaches only the rows that a sparse gradient names."""
    dense = {}
    for position, gradient in gradients.items():
        values = gradient.double().coalesce().to_dense() if gradient.is_sparse else gradient.double()
        rows = gradient.coalesce().indices()[0] if gradient.is_sparse else slice(None)
        dense[position] = values.clone()
        dense[position][rows] = values[rows].clamp(*clamp) if clamp else values[rows]
    norm = sum(each.square().sum() for each in dense.values()) ** 0.5
    return {
        position: each * min(1, clip_norm / norm) if clip_norm and norm else each for position, each in dense.items()
    }


tensors = st.tuples(st.sampled_from([1, 7, 16, 1001]), st.sampled_from(DTYPES), st.booleans())


@pytest.mark.long
@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["one server", "shards"])
@settings(max_examples=25)
@given(
    st.lists(tensors, min_size=1, max_size=4),
    st.lists(st.tuples(st.sampled_from([1, 1001]), st.sampled_from([*DTYPES, torch.int8]), st.booleans()), max_size=3),
    st.sampled_from([None, (-0.5, 0.75), (0.125, 2)]),
    st.sampled_from([None, 0.5, 1e6]),
    st.data(),
)
def test_any_mix_matches_a_plain_loop(via, shards, sharded, parameters, buffers, clamp, clip_norm, data):
    torch.manual_seed(0)

    def make():
        model = nn.ParameterList(zeros(*each) for each in parameters)
        for number, each in enumerate(buffers):
            model.register_buffer(f"buffer{number}", zeros(*each))
        return model

    model, at = make(), via | {"name": f"mix-{next(_names)}"} | ({"address": ",".join(shards)} if sharded else {})
    expected = [torch.zeros(each.shape, dtype=torch.float64) for each in model]
    kinds, pick_kind = ["dense"] * len(parameters), st.sampled_from(["dense", "transposed", "sparse", "none"])
    with hogwild.SGD(model, lr=0.5, clamp=clamp, clip_norm=clip_norm, **at) as optimizer:
        for _ in range(6):
            if data.draw(st.booleans()):  # else the plan should hold
                kinds = [data.draw(pick_kind) for _ in parameters]
            for parameter, kind in zip(model, kinds, strict=True):
                parameter.grad = draw_gradient(parameter, kind)
            for buffer in model.buffers():
                buffer.data[data.draw(st.integers(0, ROWS - 1)), -1] += data.draw(st.integers(0, 1))
            written = [buffer.clone() for buffer in model.buffers()]
            gradients = {position: each.grad.clone() for position, each in enumerate(model) if each.grad is not None}
            optimizer.step()

            for position, gradient in pushed(gradients, clamp, clip_norm).items():
                expected[position] -= 0.5 * gradient
                assert torch.equal(model[position].grad.to_dense(), gradients[position].to_dense())
            for copy in (model, shared_copy(make(), at)):
                for ours, theirs in zip(copy, expected, strict=True):
                    rounding = max(torch.finfo(ours.dtype).eps, 1e-5)
                    torch.testing.assert_close(ours.double(), theirs, rtol=rounding, atol=1e-5)
                torch.testing.assert_close(list(copy.buffers()), written, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", ["SGD", "RMSprop", "Adagrad", "Adam", "AdamW"])
def test_half_precision_is_torchs_float32_run_rounded(via, rule, dtype):
    model, twin = Flat(300_003, dtype=dtype), Flat(300_003)
    theirs = getattr(torch.optim, rule)(twin.parameters())
    with getattr(hogwild, rule)(model, clip_norm=3, **via) as ours:
        for _ in range(3):
            give_gradients(model)
            twin.w.grad = (model.w.grad.double() * 3 / model.w.grad.double().norm()).float()
            ours.step()
            theirs.step()
    masters = shared_copy(Flat(300_003), via).w
    torch.testing.assert_close(masters, twin.w, rtol=1e-4, atol=1e-6)
    assert torch.equal(model.w, masters.to(dtype))


def batch_norm(dtype=torch.float32):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 200, 5, padding=2)).to(dtype)
    model.register_buffer("constant", torch.ones(3))
    return model, lambda: model(torch.randn(2, 3, 2, 2, dtype=dtype))


def channels_last():
    model, forward = batch_norm()
    return model.to(memory_format=torch.channels_last), forward


def lookup():
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1))
    return model, lambda: model(torch.randint(50, (8,)))


@pytest.mark.parametrize("make", [batch_norm, lambda: batch_norm(torch.bfloat16), channels_last, lookup])
@pytest.mark.parametrize("options", [{}, {"clamp": (-1, 1), "clip_norm": 0.1}, {"accumulate": 2}])
@pytest.mark.parametrize("sharded", [False, True], ids=["one server", "shards"])
def test_a_steady_loop_keeps_its_plan(at, shards, sharded, make, options, monkeypatch):
    (model, forward), plans = make(), []

    class Counted(replica.PushPlan):
        def __init__(self, *args):
            plans.append(step)
            super().__init__(*args)

    monkeypatch.setattr(replica, "PushPlan", Counted)
    with hogwild.Adam(model, **options, **at | ({"address": ",".join(shards)} if sharded else {})) as optimizer:
        for step in range(8):
            optimizer.zero_grad()
            forward().square().mean().backward()
            optimizer.step(lr=1e-3 / (1 + step))
    assert plans
    assert max(plans) < 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_python_calls_do_not_grow_with_the_number_of_parameters(at, dtype):
    def calls_in_a_step(layers):
        model, calls = nn.Sequential(*(nn.Linear(2, 2, dtype=dtype) for _ in range(layers))), []
        model.register_buffer("seen", torch.zeros(1))
        with hogwild.Adam(
            model, clip_norm=1, transport="direct", **at | {"name": f"{at['name']}-{layers}"}
        ) as optimizer:
            for _ in range(6):  # the least, since now and then a step also checks in with the server
                give_gradients(model)
                model.seen.data += 1
                events = []
                sys.setprofile(lambda frame, event, _, events=events: events.append(event))
                optimizer.step()
                sys.setprofile(None)
                calls.append(events.count("call"))
        return min(calls)

    assert calls_in_a_step(1) == calls_in_a_step(30)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_buffer_that_this_worker_left_alone_follows_the_others_and_a_spoilt_one_is_put_back(via, dtype):
    models = [Flat(1), Flat(1)]
    for model in models:
        model.register_buffer("mask", torch.tensor([0.0] * 20 + [-torch.inf], dtype=dtype))
    with hogwild.SGD(models[0], **via) as writer, hogwild.SGD(models[1], **via) as reader:
        for value in (1.0, 2.0, 3.0):
            models[0].mask.data[19] = value
            push(writer)
            push(reader)
            assert models[1].mask[19] == value
        models[1].mask.data[19] = torch.nan
        with pytest.raises(hogwild.RejectedError, match="'mask'"):
            push(reader)
        push(reader)
        assert models[1].mask.tolist() == [0] * 19 + [3, -torch.inf]


def test_a_gradient_of_another_size_is_refused_by_name(via):
    model = Flat(4)
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        push(optimizer)
        model.w.grad.data = torch.ones(3)
        with pytest.raises(hogwild.HogwildError, match=r"gradient of 'w' has shape \[3\]"):
            optimizer.step()
    assert shared_copy(model, via).w.tolist() == [-2] * 4


@pytest.mark.parametrize("options", [{}, {"clip_norm": 100}, {"accumulate": 2}])
def test_gradients_that_torch_makes_lazily_have_their_true_values(via, options):
    model = nn.ParameterList([torch.ones(3), torch.ones(1)])
    with hogwild.SGD(model, lr=1, **options, **via) as optimizer:
        for lazy in (False, False, True, False):
            for _ in range(options.get("accumulate", 1)):
                optimizer.zero_grad()
                (model[0].sgn() if lazy else model[0]).sum().backward()  # zeros, with no memory
                model[1].grad = torch.tensor([1j]).conj().imag if lazy else torch.ones(1)  # -1, stored as 1
                optimizer.step()
    assert [each.tolist() for each in model] == [[-2, -2, -2], [-1]]


def test_a_gradient_whose_memory_was_freed_is_refused_by_name(via):
    model = Flat(4)
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        push(optimizer)
        push(optimizer)
        model.w.grad.untyped_storage().resize_(0)
        with pytest.raises(hogwild.HogwildError, match="gradient of 'w' has no memory"):
            optimizer.step()
        push(optimizer)
    assert model.w.tolist() == [-3] * 4


def test_a_parameter_may_be_transposed_where_it_lies(via):
    model, gradient = Flat(2, 2), torch.tensor([[0.0, 1], [0, 0]])
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        for step in range(1, 6):
            optimizer.zero_grad()
            (model.w * gradient).sum().backward()
            optimizer.step()
            assert model.w.tolist() == (-step * gradient).tolist()
            if step > 1:
                model.w.data = model.w.data.t()
                model.w.data.copy_(-step * gradient)


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(DTYPES, 2)))
def test_changing_a_buffers_type_does_not_overwrite_newer_values(at, before, after):
    models = [Flat(1), Flat(1)]
    for model in models:
        model.register_buffer("mean", torch.full((2,), 0.1, dtype=before))
    with hogwild.SGD(models[0], **at) as writer, hogwild.SGD(models[1], **at) as reader:
        for value in (0.3, 2.0):
            models[0].mean.fill_(value)
            push(writer)
            models[1].to(after if value == 2 else before)
            push(reader)
    assert models[1].mean.tolist() == shared_copy(models[0], at).mean.tolist() == [2, 2]


def test_tensors_in_the_same_memory_are_refused_but_adjacent_ones_are_not(at):
    flat = torch.zeros(6)
    hogwild.SGD(nn.ParameterList([flat[:2], flat[2:2], flat[2:]]), **at).close()
    with pytest.raises(hogwild.HogwildError, match=r"'0' and '1' lie in the same memory.*clone\(\)"):
        hogwild.SGD(nn.ParameterList([flat[:4], flat[3:]]), **at | {"name": f"{at['name']}-overlap"})


@pytest.mark.parametrize("ids", [[1, 3000], [-1, 1], [2000, 1], [1, 1]])
@pytest.mark.parametrize("sharded", [False, True], ids=["one server", "shards"])
def test_bad_row_ids_change_nothing(at, shards, sharded, ids):
    model, at = Flat(3000, 4), at | ({"address": ",".join(shards)} if sharded else {})
    with hogwild.SGD(model, **at) as optimizer, pytest.raises(hogwild.RejectedError, match="'w': its row ids"):
        model.w.grad = torch.sparse_coo_tensor(
            [ids], torch.ones(2, 4), (3000, 4), is_coalesced=True, check_invariants=False
        )
        optimizer.step()
    assert not shared_copy(Flat(3000, 4), at).w.any()


@pytest.mark.parametrize(("clamp", "expected"), [((None, 0.5), [2, -0.5]), ((-0.5, None), [0.5, -2])])
def test_clamping_may_be_one_sided_as_in_torch(via, clamp, expected):
    model = Flat(2)
    with hogwild.SGD(model, lr=1, clamp=clamp, **via) as optimizer:
        model.w.grad = torch.tensor([-2.0, 2.0])
        optimizer.step()
    assert model.w.tolist() == expected


def test_views_of_one_tensor_are_not_taken_for_edits_of_each_other(via):
    flat = torch.zeros(3)
    model = nn.ParameterList([*flat.split(1), torch.zeros(1)])
    with hogwild.SGD(model, lr=1, **via) as optimizer:
        for pushed in ([0, 1, 2, 3], [0, 3], [3]):
            for _ in range(3):
                optimizer.zero_grad()
                sum(model[position].sum() for position in pushed).backward()
                optimizer.step()
    assert [each.item() for each in model] == [-6, -3, -3, -9]
