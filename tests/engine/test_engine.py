"""The engine against a plain loop, under races, and repairing what a kill leaves."""

import copy
import itertools
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Flat, assert_same, give_gradients, push, shared_copy, wait_until

import hogwild
from hogwild.engine import layout as at
from hogwild.engine.calls.push import PushArgs
from hogwild.engine.calls.splits import ALONE, Split
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.model import SharedModel
from hogwild.engine.repair import repair
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.entries import NO_TARGET, Entry, as_array
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.rules import Options
from hogwild.server import arrays
from hogwild.server.workers import Workers
from hogwild.worker.client.queries import status
from hogwild.worker.threads import openmp_pool

_folders = itertools.count()


def make_model(root, shapes, rule="SGD", states=(), dtype="float64"):
    spec = ModelSpec(rule, tuple(TensorSpec(f"t{n}", shape, dtype) for n, shape in enumerate(shapes)), states)
    allocator = Allocator(root)
    model = SharedModel.create(allocator, root / str(next(_folders)), "m", spec, 0)
    arrays.append(allocator, model, spec, 0, np.zeros(sum(model.shard_spec.nbytes), np.uint8))
    workers = Workers(model, 60, 10)
    slots = [workers.join(token, "").slot for token in (1, 2)]
    for slot in slots:
        slot.open_journal(allocator)
    return model, slots


def push_with_no_reply(slot, seq, entries, split=ALONE):
    args = PushArgs(entries, slot.scalars((Options(1.0),)), source=0, target=NO_TARGET, split=split)
    return slot.push(args, seq=seq, based_on=0)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 7, 513, 1100])), min_size=1, max_size=4), st.data())
def test_any_mix_of_dense_and_sparse_pushes_matches_a_plain_loop(tmp_path, shapes, data):
    model, slots = make_model(tmp_path, shapes, "Adam", ("exp_avg", "exp_avg_sq"))
    p, m, v = ([np.zeros(shape) for shape in shapes] for _ in range(3))
    slots[1].journal = None  # a direct one
    steps, random = [0] * len(shapes), np.random.default_rng(0)
    for seq in range(1, 5):
        entries, expected, alive = [], [], []
        for index, (height, width) in enumerate(shapes):
            if (kind := data.draw(st.sampled_from(["dense", "rows", "rows in place", "none"]))) == "none":
                continue
            ids = np.flatnonzero(random.random(height) < (2 if kind == "dense" else 0.5))
            in_place = kind == "rows in place"
            g, reply = random.normal(size=(len(ids), width)), np.full((height if in_place else len(ids), width), 7.0)
            alive.append((ids, g))
            addresses = [array.ctypes.data for array in (ids, g, reply)]
            rows = -1 if kind == "dense" else len(ids)
            entries.append(Entry(index, 0, rows, g.size, *addresses, height * in_place, itemsize=8))
            t = steps[index] = steps[index] + 1
            m[index][ids] = 0.8 * m[index][ids] + 0.2 * g
            v[index][ids] = 0.9 * v[index][ids] + 0.1 * g * g
            p[index][ids] -= 0.1 * m[index][ids] / (1 - 0.8**t) / (np.sqrt(v[index][ids] / (1 - 0.9**t)) + 0.01)
            expected.append((reply, reply.copy()))
            expected[-1][1][ids if in_place else slice(None)] = p[index][ids]
        groups, lanes = (Options(0.1, eps=0.01, beta1=0.8, beta2=0.9),), data.draw(st.integers(1, at.MAX_LANES))
        split = Split(lanes, data.draw(st.integers(1, at.MAX_LANES)), data.draw(st.sampled_from([0, openmp_pool()])))
        for _ in range(data.draw(st.integers(1, 2))):  # a repeat changes nothing
            table = as_array(entries)
            slot, own = slots[seq % 2], data.draw(st.booleans())
            args = PushArgs(table, slot.scalars(groups), source=0, target=0, by_worker=own, split=split)
            assert slot.push(args, seq=seq, based_on=0) == (seq, False)
        for reply, values in expected:
            np.testing.assert_allclose(reply, values, rtol=0, atol=1e-14)
    for index in range(len(shapes)):
        np.testing.assert_allclose(model.arrays[index, "weights"], p[index].ravel(), rtol=0, atol=1e-14)
    assert model.steps() == steps


@pytest.mark.slow
def test_a_model_too_large_for_the_cache_matches_torch_whatever_its_alignment(via):
    model = torch.nn.Sequential(Flat(3), Flat(2_100_001), Flat(700_003, dtype=torch.float64), Flat(2_100_005))
    model[3].w.data = torch.zeros(2_100_006)[1:]
    twin = copy.deepcopy(model)
    theirs = torch.optim.Adam(twin.parameters())
    with hogwild.Adam(model, **via) as ours:
        for _ in range(3):
            give_gradients(model, twin)
            ours.step()
            theirs.step()
        assert_same(model, twin, rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_validation_sees_every_element_and_refuses_only_squares_that_overflow(tmp_path, dtype):
    _, (slot, _) = make_model(tmp_path, [(334,)], dtype=dtype)
    overflowing = np.dtype(dtype).type(2.0 ** (np.finfo(dtype).maxexp // 2))
    gradient = np.full(335, np.nextafter(overflowing, 0), dtype)
    gradient[-1] = np.nan  # just past the end
    entries = as_array([Entry(0, 0, -1, 334, source=gradient.ctypes.data, itemsize=gradient.itemsize)])
    for position, lanes in itertools.product(range(334), (1, 3)):
        gradient[position] = (np.nan, -np.inf, overflowing)[position % 3]
        with pytest.raises(hogwild.RejectedError):
            push_with_no_reply(slot, 1, entries, Split(lanes, lanes, 0))
        gradient[position] = -np.nextafter(overflowing, 0)
    assert push_with_no_reply(slot, 1, entries) == (1, False)


@pytest.mark.long
@pytest.mark.slow
def test_torchs_threads_are_borrowed_but_not_after_a_fork_where_they_would_hang(at):
    code = """if True:
        import os, signal, sys, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()
        if pid := os.fork():
            from hogwild.worker.threads import openmp_pool
            sys.exit(os.waitpid(pid, 0)[1] != 0 or not openmp_pool())
        signal.alarm(150)
        import hogwild, numpy
        weights = torch.from_numpy(numpy.zeros(1 << 20, "f4")).requires_grad_()
        weights.grad = torch.from_numpy(numpy.ones(1 << 20, "f4"))
        with hogwild.SGD([weights], lr=1, address=sys.argv[1], name=sys.argv[2], transport="direct") as optimizer:
            optimizer.step()
        os._exit(int((weights.detach().numpy() != -1).any()))
    """
    assert subprocess.run([sys.executable, "-c", code, at["address"], at["name"]], timeout=180).returncode == 0


def leave_half_a_block(root):
    """As if killed while taking 1 from eight elements: four weights are stored, and six elements' momentum."""
    model, slots = make_model(root, [(10,)], states=("momentum_buffer",))
    slots[0].record[at.STATE], slots[0].record[at.LANES] = 4 + at.PHASE_OPEN, 1
    lane = slots[0].journal.bytes.view(np.int64)
    lane[[at.POSITION, at.BLOCK_LENGTH, at.BLOCK_ARRAYS]] = 1, 8, 0b11
    lane[at.CLAIMS_AT // 8] = 1
    model.arrays[0, "weights"][:4], model.arrays[0, "momentum_buffer"][:6] = -1, 1
    return model, slots, lane


def test_repair_closes_a_block_at_its_last_changed_weight_and_finishes_claiming_its_step(tmp_path):
    model, slots, lane = leave_half_a_block(tmp_path)
    assert [repair(model, slots), repair(model, slots)] == [(1, 1), (1, 0)]
    assert (lane[at.POSITION], model.steps()) == (2 * 4, [1])
    assert (-model.arrays[0, "weights"]).tolist() == model.arrays[0, "momentum_buffer"].tolist() == [1] * 4 + [0] * 6


@pytest.mark.parametrize("journalled", [False, True])
def test_repair_erases_no_push_that_passed_the_block(journalled, tmp_path):
    model, slots, lane = leave_half_a_block(tmp_path)
    gradient, other = np.full(10, 5.0), slots[1] if journalled else WorkerSlot(model, slots[1].index)
    entries = as_array([Entry(0, 0, -1, 10, source=gradient.ctypes.data, itemsize=8)])
    for seq in (1, 2):
        push_with_no_reply(other, seq, entries)
    repair(model, slots)
    assert (model.arrays[0, "weights"].tolist(), lane[at.POSITION]) == ([-11] * 4 + [-10] * 6, 2 * 8)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", "shm"])
def test_two_pushes_are_applied_at_the_same_time(serve, transport):
    """Seen from outside, in their journals: each advances while the other is part-way through one tensor."""
    server, elements, overlapped = serve("--threads", 1), 12_000_000, threading.Event()
    optimizers = [hogwild.Adam(Flat(elements), address=server.address, name="m", transport=transport) for _ in range(2)]
    barrier = threading.Barrier(2)

    def work(optimizer):
        push(optimizer)
        while not overlapped.is_set():
            try:
                barrier.wait(60)
            except threading.BrokenBarrierError:
                return
            optimizer.step()

    threads = [threading.Thread(target=work, args=(optimizer,)) for optimizer in optimizers]
    for thread in threads:
        thread.start()
    arena = Path(status(server.address)["servers"][0]["shared_memory"])
    wait_until(lambda: len(list(arena.glob("*/journal-*"))) == 2)
    lanes = [Mapping(path).bytes.view(np.int64) for path in arena.glob("*/journal-*")]
    deadline = time.monotonic() + 120
    try:
        while True:
            before = [lane[at.POSITION] // 2 for lane in lanes]
            time.sleep(0.001)
            after = [lane[at.POSITION] // 2 for lane in lanes]
            if all(0 < first < second < elements for first, second in zip(before, after, strict=True)):
                break
            assert time.monotonic() < deadline, "the pushes never overlapped"
    finally:
        overlapped.set()
        barrier.abort()
        for thread in threads:
            thread.join(60)


def race(rule, via, gradients, **options):
    """Two workers each push `gradients[worker]`, one value a step. Returns the shared weights."""
    models = [Flat(100_000), Flat(100_000)]
    optimizers = [getattr(hogwild, rule)(model, lr=1, staleness="plain", **options, **via) for model in models]

    def work(optimizer, values):
        for value in values:
            push(optimizer, value)

    threads = [threading.Thread(target=work, args=each) for each in zip(optimizers, gradients, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert optimizers[0].state_dict()["state"][0]["step"] == optimizers[0].version == sum(map(len, gradients))
    return shared_copy(models[0], via).w.detach()


@pytest.mark.parametrize(("rule", "options"), [("Adam", {}), ("RMSprop", {"centered": True})])
def test_racing_workers_lose_no_count_and_take_no_huge_step(via, rule, options):
    """The large gradients alternate, so in any serial order the weights end within 15 of zero."""
    gradients = [[scale * (-1) ** step for step in range(150)] for scale in (1e6, 1e-9)]
    assert race(rule, via, gradients, eps=1e-12, **options).abs().max() < 40


@pytest.mark.parametrize("rule", ["Adam", "RMSprop"])
def test_racing_workers_end_near_where_torch_does(via, rule):
    """With one gradient throughout, the order does not matter, and only lost updates can make a difference."""
    twin = Flat(1)
    theirs = getattr(torch.optim, rule)(twin.parameters(), lr=1)
    for _ in range(300):
        push(theirs)
    share = race(rule, via, [[1.0] * 150] * 2) / twin.w.item()
    assert abs(share.median() - 1) < 0.03
    assert 0.7 < share.min() <= share.max() < 1.2


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(torch.float32, 2e19), (torch.float64, 2e154), (torch.float16, torch.inf), (torch.float32, torch.nan)],
)
@pytest.mark.parametrize("options", [{}, {"clamp": (-1, 1)}, {"accumulate": 2}])
def test_a_bad_gradient_is_refused_whole_by_name(via, dtype, bad, options):
    model = torch.nn.Sequential(Flat(5, dtype=dtype), Flat(300_001, dtype=dtype))
    with hogwild.SGD(model, lr=1, momentum=0.5, **options, **via) as optimizer:
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        model[1].w.grad[-1] = bad
        with pytest.raises(hogwild.RejectedError, match=r"'1\.w'"):
            optimizer.step()
        assert not any(parameter.any() for parameter in shared_copy(model, via).parameters())
        for _ in range(options.get("accumulate", 1)):
            push(optimizer)
        assert optimizer.version == 1
        assert all(parameter.eq(-1).all() for parameter in model.parameters())
    assert status(via["address"])["models"][via["name"]]["rejected"] == 1


def test_training_goes_on_after_a_batch_that_makes_batch_norm_nan(via):
    model = torch.nn.BatchNorm1d(2)
    with hogwild.SGD(model, **via) as optimizer:
        model(torch.full((4, 2), torch.nan))
        with pytest.raises(hogwild.RejectedError, match="running_mean"):
            push(optimizer)
        model(torch.ones(4, 2))
        push(optimizer)
    torch.testing.assert_close(shared_copy(model, via).running_mean, torch.full((2,), 0.1))
