"""Measuring staleness, and what each policy does about it."""

import concurrent.futures
import time

import pytest
from support import Flat, RawClient, model_status, push, shared_copy, wait_until

import hogwild


def pair(at, staleness):
    return [hogwild.SGD(Flat(1), lr=1, staleness=staleness, **at) for _ in range(2)]


def weight(optimizer):
    return optimizer.param_groups[0]["params"][0].item()


def test_every_push_is_measured(via):
    fast, slow = pair(via, "plain")
    for _ in range(5):
        push(fast)
    slow.report(a=1)  # hearing the version is not having the weights
    push(slow)
    push(slow)
    push(fast)
    model = model_status(via)
    assert [worker["staleness"] for worker in model["workers"]] == [
        {"last": 2, "mean": 2 / 6, "max": 2},
        {"last": 0, "mean": 2.5, "max": 5},
    ]
    assert model["staleness"]["histogram"][:4] == [6, 0, 1, 1]
    assert weight(fast) == -8


def test_a_push_past_the_limit_is_dropped_and_its_worker_told(via):
    fast, slow = pair(via, "drop:2")
    for missed in (2, 3):
        fast.pull()
        for _ in range(missed):
            push(fast)
        if missed == 2:
            push(slow, 10)
        else:
            with pytest.warns(UserWarning, match="too stale"):
                push(slow, 1000)
    assert (weight(slow), slow.version, slow.dropped, model_status(via)["dropped"]) == (-15, 6, 1, 1)
    push(slow)
    assert weight(slow) == -16


def test_scaling_shrinks_the_rate_which_adam_does_not_cancel(via):
    fast, slow = (hogwild.Adam(Flat(1), lr=1, staleness="scale", **via) for _ in range(2))
    for _ in range(3):
        push(fast)
    push(slow)
    assert weight(slow) == pytest.approx(-3 - 1 / 4)


def test_a_dropped_push_stays_dropped_and_a_policy_stays_through_a_crash(serve):
    server = serve()
    with hogwild.SGD(Flat(1), lr=1, staleness="drop:0", address=server.address, name="raw") as optimizer:
        push(optimizer)
        with RawClient(server.address) as client:
            assert client.join().push([5], 1, based_on=0)["dropped"]
        server.kill()
        with RawClient(server.start().address) as again:
            again.member = client.member
            assert again.push([5], 1, based_on=1)["dropped"]
            assert again.push([5], 2, based_on=0)["dropped"]
            assert (again.weights()[0], server.model("raw")["dropped"]) == (-1, 2)


def waiting(model):
    return [worker["pushes"] for worker in model["workers"] if worker["waiting"]]


@pytest.mark.long
@pytest.mark.parametrize("transport", ["wire", "shm"])
def test_the_leader_waits_past_its_timeout_and_through_a_crash_and_a_joiner_starts_level(serve, transport):
    server = serve("--patience", 600)
    at = {"address": server.address, "name": "default", "transport": transport, "timeout": 3}
    leader, slowest = pair(at, "bound:2")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(lambda: [push(leader) for _ in range(6)])
        try:
            wait_until(lambda: waiting(server.model()) == [3])
            time.sleep(3.5)
            server.kill()
            server.start()
            wait_until(lambda: waiting(server.model()) == [3])
            push(slowest)
            push(slowest)
            wait_until(lambda: waiting(server.model()) == [5])
            with hogwild.SGD(Flat(1), lr=1, **at) as joiner:
                push(slowest)
                assert waiting(server.model()) == [5]  # now for the joiner, who stands at 2
                push(joiner)
                wait_until(lambda: waiting(server.model()) == [6])
        finally:
            slowest.close()
        ahead.result(60)
    assert weight(leader) == shared_copy(Flat(1), at).w.item() == -10


@pytest.mark.parametrize("how", ["hung", "dead", "stopped"])
def test_nobody_blocks_the_leader_for_long(serve, how):
    server = serve("--patience", 0.2 if how == "hung" else 600)
    with hogwild.SGD(Flat(1), staleness="bound:0", address=server.address, name="raw") as leader:
        with RawClient(server.address) as other, concurrent.futures.ThreadPoolExecutor(1) as thread:
            other.join()
            ahead = thread.submit(lambda: [push(leader) for _ in range(5)])
            if how != "hung":
                wait_until(lambda: waiting(server.model("raw")) == [1])
                other.socket.close() if how == "dead" else other.ask("report", model="raw", stop=True)
            ahead.result(30)
            assert leader.version == 5


@pytest.mark.slow
def test_combinations_that_cannot_work_are_refused_at_start_up(at, shards):
    with pytest.raises(ValueError, match="direct"):
        hogwild.SGD(Flat(1), staleness="bound:1", transport="direct", **at)
    with pytest.raises(ValueError, match="shards"):
        hogwild.SGD(Flat(1), staleness="drop:1", address=",".join(shards))
    with hogwild.SGD(Flat(1), staleness="bound:1", **at):
        with pytest.raises(hogwild.MismatchError, match="direct"):
            hogwild.SGD(Flat(1), transport="direct", **at)
        with pytest.raises(hogwild.MismatchError, match="'bound:1', but this worker asks for 'scale'"):
            hogwild.SGD(Flat(1), staleness="scale", **at)
    with hogwild.SGD(Flat(1), staleness="scale", **at):
        assert model_status(at)["staleness"]["policy"] == "scale"
