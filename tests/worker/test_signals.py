"""Signal handlers, Ctrl-C and other threads, in the middle of a step."""

import concurrent.futures
import contextlib
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from commands import exported
from support import Flat, process_state, push, shared_copy, wait_until

import hogwild

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120, method="thread")]


@contextlib.contextmanager
def on_alarm(handler):
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def stall(server):
    """Holds the next request until the alarm goes."""
    server.process.send_signal(signal.SIGSTOP)
    signal.setitimer(signal.ITIMER_REAL, 0.3)


def wake(server):
    server.process.send_signal(signal.SIGCONT)


def unread_bytes(server):
    """The most that wait at any of its sockets."""
    port = f":{int(server.address.rpartition(':')[2]):04X}"
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return max(int(row[4].partition(":")[2], 16) for row in rows if row[1].endswith(port))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("transport", ["wire", "shm"])
def test_a_preempted_jobs_handler_may_report_save_stop_and_close(serve, count, transport):
    servers, model, seen = [serve() for _ in range(count)], Flat(9000), []
    at = {"address": ",".join(server.address for server in servers)}
    optimizer = hogwild.SGD(model, lr=1, momentum=1e-9, transport=transport, **at)

    def preempted():
        wake(servers[-1])
        optimizer.report_progress(counts={"signals": 1})
        optimizer.checkpoint()
        optimizer.stop()
        seen.extend([optimizer.stopped, optimizer.state_dict()["state"][0]["momentum_buffer"].unique().tolist()])
        for refused in (optimizer.step, optimizer.pull, optimizer.publish):
            with pytest.raises(hogwild.HogwildError, match="set a flag"):
                refused()
        optimizer.close()

    push(optimizer)
    with on_alarm(preempted):
        stall(servers[-1])
        push(optimizer)
    assert seen == [True, [1]]
    assert model.w.eq(-2).all()
    assert shared_copy(model, at).w.eq(-2).all()
    assert exported(",".join(str(server.directory) for server in servers))["w"].le(-1).all()
    assert [servers[0].model()[key] for key in ("counters", "workers")] == [{"signals": 1}, []]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:model 'default' at")
def test_a_handler_that_saves_while_its_step_waits_for_a_lost_server_saves_the_newest_weights(serve):
    server = serve()
    optimizer = hogwild.SGD(Flat(9000), lr=1, address=server.address, transport="wire")

    def preempted():
        server.start()
        optimizer.checkpoint("last")
        optimizer.close()

    optimizer.checkpoint()
    for _ in range(5):
        push(optimizer)
    server.lose_memory()
    with on_alarm(preempted):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        push(optimizer)
    assert exported(server.directory, "--checkpoint=last")["w"].unique().tolist() in ([-5], [-6])
    assert server.model()["workers"] == []


def test_reports_from_a_handler_at_any_moment_count_once_and_cost_no_push(via):
    chance, fired = random.Random(0), []
    with hogwild.SGD(model := Flat(100_000), lr=1, **via) as optimizer:
        with on_alarm(lambda: fired.append(optimizer.report_progress(counts={"n": 1}))):
            for step in range(1, 300):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 3e-4))
                push(optimizer)
                assert model.w.eq(-step).all()
        assert optimizer.report_progress().counters == {"n": len(fired)}


@pytest.mark.long
@pytest.mark.usefixtures("any_socket")
@pytest.mark.parametrize("size", [1, 8_000_000])
def test_a_frequent_signal_does_not_defeat_the_timeout(serve, size):
    server = serve()
    with hogwild.SGD(Flat(size), address=server.address, transport="wire", timeout=1) as optimizer:
        server.process.send_signal(signal.SIGSTOP)
        with on_alarm(lambda: None), pytest.raises(hogwild.UnreachableError):
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
            push(optimizer)
        wake(server)


@pytest.mark.long
@pytest.mark.parametrize("slow", [0, 1])
def test_ctrl_c_finishes_the_push_on_every_shard_and_a_second_abandons_it(serve, slow, caplog):
    servers, model = [serve(), serve()], Flat(8_000_000)
    at = {"address": ",".join(server.address for server in servers)}
    with hogwild.SGD(model, lr=1, transport="wire", **at) as optimizer, on_alarm(interrupt):
        stall(servers[slow])
        threading.Timer(2, wake, [servers[slow]]).start()
        with pytest.raises(KeyboardInterrupt):
            push(optimizer)
        assert shared_copy(model, at).w.eq(-1).all()
        stall(servers[slow])
        signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
        with pytest.raises(KeyboardInterrupt):
            push(optimizer)
        signal.setitimer(signal.ITIMER_REAL, 0)
        wake(servers[slow])
    assert "interrupt again" in caplog.text
    assert "only some shards" in caplog.text


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("tries", [150, pytest.param(1000, marks=pytest.mark.long)])
def test_wherever_ctrl_c_lands_the_shards_agree_and_nobody_loses_a_push(at, shards, count, tries):
    chance, at = random.Random(tries), at | {"address": ",".join(shards[:count]), "lr": 1, "staleness": "plain"}
    model, other = Flat(9000), hogwild.SGD(Flat(9000), **at)
    with other, hogwild.SGD(model, **at) as optimizer, on_alarm(interrupt):
        for _ in range(tries):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:  # the collector's callbacks may swallow it
                    push(optimizer)
                time.sleep(0.001)  # where its handler has yet to run
            optimizer.report()  # so that an abandoned push has landed, and races nothing
            push(other)
            push(optimizer)
            assert model.w.eq(-optimizer.version).all()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_in_another_thread_leaves_a_push_whole(serve, set_to_none):
    """The gradient is far larger than the sockets' buffers, so most of it is unsent while the server is paused."""
    server, model = serve(), Flat(8_000_000)
    with hogwild.SGD(model, lr=1, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process_state(server.process.pid) == "T")
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            try:
                step = threads.submit(optimizer.step)
                wait_until(lambda: unread_bytes(server) > 10_000)
                zeroing = threads.submit(optimizer.zero_grad, set_to_none)
                concurrent.futures.wait([zeroing], timeout=60 if set_to_none else 0.2)  # the latter waits for the step
                reused = torch.full((8_000_000,), 99.0)
                assert (step.done(), zeroing.done()) == (False, set_to_none)
            finally:
                wake(server)
            step.result(60), zeroing.result(60)
    assert model.w.eq(-2).all()
    assert reused.eq(99).all()
