"""Each shared batch is applied once, whatever happens to its worker or its server."""

import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from commands import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Flat, RawClient, push, shared_copy

import hogwild
from hogwild.engine import batches
from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol.batches import Wanted
from hogwild.protocol.model import ModelSpec, TensorSpec

pytestmark = pytest.mark.filterwarnings("ignore:.*go on from")
TWO_TRANSPORTS = pytest.mark.parametrize("transport", ["wire", "journaled"])


def ledger_of(server):
    return shared_copy(Flat(40), {"address": server.address}).w.tolist()


def joined(server, transport="auto"):
    at = {"address": server.address, "name": "default", "transport": transport}
    return hogwild.SGD(model := Flat(40), lr=1, staleness="plain", **at), model


def train(optimizer, model, window=1, before=lambda entry: None):
    loader = optimizer.share(torch.utils.data.DataLoader(range(20), None, shuffle=True))
    for epoch in range(2):
        for number, sample in enumerate(loader):
            (-model.w[20 * epoch + sample]).backward()
            before(20 * epoch + number)
            if number % window == window - 1:
                optimizer.step()
                optimizer.zero_grad()
        if model.w.grad is not None:
            optimizer.step()
            optimizer.zero_grad()


def once(place, action):
    due = [action]
    return lambda now: due.pop()() if due and now == place else None


@TWO_TRANSPORTS
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_through_a_restart_of_the_server(serve, transport, ending):
    server, seen = serve(), []
    restart = once(25, lambda: (getattr(server, ending)(), server.start()))
    optimizer, model = joined(server, transport)
    with optimizer:
        train(optimizer, model, 3, lambda place: (seen.append(place), restart(place)))
    assert ledger_of(server) == [1] * 40 and len(seen) == 40


@TWO_TRANSPORTS
def test_a_hung_workers_batches_go_to_another_and_its_own_gradient_is_dropped(serve, transport):
    server = serve("--patience=0.1")
    (slow, slow_model), (fast, fast_model) = joined(server, transport), joined(server, transport)
    with slow, fast:
        train(slow, slow_model, 2, once(5, lambda: train(fast, fast_model)))
    assert ledger_of(server) == [1] * 40 == slow_model.w.tolist()


@pytest.mark.long
@pytest.mark.parametrize("overlap", [False, True])
def test_a_hung_workers_local_steps_are_dropped(serve, overlap):
    server = serve("--patience=0.1")

    def script(before):
        optimizer = torch.optim.SGD((model := Flat(40)).parameters(), lr=1)
        with hogwild.LocalSteps(
            model, optimizer, every=4, overlap=overlap, address=server.address, name="default"
        ) as local:
            for step in local.share(range(40)):
                before(step)
                optimizer.zero_grad()
                (-model.w[step]).backward()
                optimizer.step()
        return model.w.tolist()

    results = []
    results.append(script(once(10, lambda: results.append(script(lambda _: None)))))
    assert results[0] == results[1] == ledger_of(server) and min(results[0]) > 0


@pytest.mark.long
@TWO_TRANSPORTS
@pytest.mark.parametrize("place", [7, 19])
def test_a_dead_workers_batches_go_to_another(serve, transport, place):
    """The second is one that it was to push below the loop."""
    server = serve()
    script = f"""
        import os, sys, types
        sys.path[:0] = {sys.path!r}
        from test_shared_batches import *
        optimizer, model = joined(types.SimpleNamespace(address={server.address!r}), {transport!r})
        train(optimizer, model, 3, once({place}, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)], timeout=120).returncode == -signal.SIGKILL
    optimizer, model = joined(server, transport)
    with optimizer:
        train(optimizer, model)
    assert ledger_of(server) == [1] * 40


def test_a_batch_that_was_to_be_pushed_after_its_epoch_is_taken_in_the_next(serve):
    server = serve()
    (first, _), (second, model) = joined(server), joined(server)
    with second:
        loader, seen = second.share(range(4)), []
        with pytest.raises(KeyError), first:
            assert list(first.share(range(4))) == [0, 1, 2, 3]
            assert list(loader) == [3]  # which is a repeat
            raise KeyError
        for step in loader:
            push(second)
            seen.append(step)
    assert seen == [0, 1, 2, 3] * 2 and model.w[0] == -8


def test_a_run_that_was_stopped_resumes_in_the_same_epoch(serve):
    server = serve()
    optimizer, model = joined(server)
    with optimizer:
        train(optimizer, model, 1, once(2, optimizer.stop))
    server.stop()
    server.start()
    optimizer, model = joined(server)
    with optimizer:
        train(optimizer, model)
    assert ledger_of(server) == [1] * 40


def test_the_position_is_rolled_back_with_the_weights(serve):
    server = serve()
    optimizer, model = joined(server)
    with optimizer:
        train(optimizer, model, 2, once(13, lambda: optimizer.checkpoint("early")))
    server.stop()
    assert cli("rollback", server.directory, "early").returncode == 0
    server.start()
    assert sum(ledger_of(server)) == 12
    optimizer, model = joined(server)
    with optimizer:
        train(optimizer, model)
    assert ledger_of(server) == [1] * 40


@pytest.mark.parametrize("saved_at", [13, 23])
def test_a_running_loop_goes_back_within_its_epoch_and_no_further(serve, saved_at):
    server = serve()

    def roll_back():
        server.stop()
        assert cli("rollback", server.directory, "early").returncode == 0
        server.start()

    optimizer, model = joined(server)
    actions = once(saved_at, lambda: optimizer.checkpoint("early")), once(30, roll_back)
    with optimizer, pytest.warns(hogwild.HogwildWarning, match="rolled back"):
        if saved_at < 20:
            with pytest.raises(hogwild.MismatchError, match="Start the worker again"):
                train(optimizer, model, 1, lambda place: [each(place) for each in actions])
        else:
            train(optimizer, model, 1, lambda place: [each(place) for each in actions])
    assert sum(ledger_of(server)) == (13 if saved_at < 20 else 40) and max(ledger_of(server)) == 1


@pytest.mark.long
@pytest.mark.parametrize("saved_at", [None, 13, 23])
def test_after_a_lost_machine_no_batch_is_missing(serve, saved_at):
    server = serve()
    optimizer, model = joined(server)
    actions = once(saved_at, optimizer.checkpoint), once(30, lambda: (server.lose_memory(), server.start()))
    with optimizer, pytest.warns(hogwild.HogwildWarning, match="restored"):
        train(optimizer, model, 1, lambda place: [each(place) for each in actions])
    assert ledger_of(server)[:20] == [1] * 20 and set(ledger_of(server)[20:]) <= {1, 2}


def test_a_client_written_from_the_protocol_takes_and_commits_batches(server):
    with RawClient(server.address, "sharing") as client:
        client.register(1)
        place = client.join(staleness="plain").member | {"number": 0, "length": 2, "is_inside": True, "seq": 1}
        epoch = client.ask("share", **place, start=b"")["epoch"]
        wanted = [1, 1, epoch["first"], epoch["first"] + 2]
        reply = client.ask("share", **place, epoch_id=epoch["id"], wanted=wanted)
        assert reply["batches"] == [1]
        assert client.push([1], 2, commit=[reply["generation"] + 1, 1, 1, wanted])["code"] == "revoked"
        for _ in range(2):
            assert client.push([1], 3, commit=[reply["generation"], 1, 1, wanted])["batches"] == [2]
        assert client.push([1], 4, commit=[reply["generation"], 3, 2, wanted])["code"] == "malformed"
        assert client.ask("share", **place, holding=[2, 2])["code"] == "malformed"
        assert client.push([1], 4, commit=[reply["generation"], 2, 2, [5, 1, 1, 1000]])["batches"] == []
        assert client.ask("share", **place | {"seq": 5}, epoch_id=epoch["id"])["has_ended"]
        assert client.weights()[0] == -2


class Interrupted(Exception):
    pass


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 40), st.booleans()), max_size=12))
def test_a_take_that_is_paused_or_killed_at_any_line_leaves_each_batch_with_one_worker(tmp_path_factory, takes):
    folder = tmp_path_factory.mktemp("arena")
    spec, allocator = ModelSpec("SGD", (TensorSpec("w", (1,)),)), Allocator(folder)
    model = SharedModel.create(allocator, folder / "model", "model", spec, 0)
    counter, hands = batches.Counter(model.folder, allocator), []
    counter.skip_to(1)
    for index in range(4):
        model.words[at.RECORDS + index * at.RECORD_WORDS + at.ID] = index + 1
        hands.append(batches.Hand(WorkerSlot(model, index), counter, allocator))
        hands[-1].restart(1, 0)

    def take(hand, count):
        return hand.take(1, len(hand.from_position(0, [])), Wanted(count, count, 1, 1000))

    for worker, count, line, is_killed in takes:
        lines = iter(range(line, -999, -1))

        def trace(frame, event, _, lines=lines, is_killed=is_killed):
            if event == "line" and frame.f_code.co_name in ("take", "swap") and next(lines) == 0:
                if is_killed:
                    raise Interrupted
                take(hands[3], 2)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            take(hands[worker], count)
        except Interrupted:
            pass
        finally:
            sys.settrace(before)
        assert sorted(batch for hand in hands for batch in hand.from_position(0, [])) == list(
            range(1, counter.read()[0])
        )
