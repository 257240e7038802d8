"""A store or an edit is applied exactly once, whenever its server is killed, and whether or not its worker returns."""

import concurrent.futures
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from edits import ADD, ASSIGN, MERGE, Change, assert_weights, edit, register, request, send_edit
from support import Flat, RawClient, process_state, push, wait_until
from variants import long

import hogwild
from hogwild.engine.calls import merging
from hogwild.engine.memory import Allocator, Mapping
from hogwild.engine.slot import WorkerSlot
from hogwild.protocol import codec, edits
from hogwild.protocol.messages import Ping, Wait
from hogwild.server import arrays
from hogwild.server.net.endpoint import Request

SIZE = 2_000_000


def returning(client, server):
    again = RawClient(server.address)
    again.member, again.seq = client.member, client.seq
    return again


def send(client, kind, value):
    """Takes every weight from `value` - 1 to `value`. Only a merge would go further if it were applied twice."""
    new = np.full(SIZE, value, "<f4")
    if kind == "store":
        client.seq = value
        return client.send("store", new.tobytes(), **client.member, seq=value, arrays=[[0, "weights"]])
    method, old = {"assign": (ASSIGN, new - 1), "add": (ADD, new - 1), "merge": (MERGE, new + 10)}[kind]
    return send_edit(client, Change(old + 1 if kind == "merge" else new, old, method), seq=value)


def kill_in_the_middle(server, client, kind):
    """Returns the value that was being written."""
    segment = Mapping(max(server.arena.glob("*/segment-*"), key=lambda path: path.stat().st_size)).bytes
    weights = segment[: len(segment) // 4 * 4].view(np.float32)
    for value in range(1, 200):
        send(client, kind, value)
        deadline = time.monotonic() + 60
        while value not in (weights[SIZE // 20], weights[SIZE - SIZE // 20]):
            assert time.monotonic() < deadline
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process_state(server.process.pid) == "T")
        if 0 < np.count_nonzero(weights == value) < SIZE:
            server.kill()
            return value
        server.process.send_signal(signal.SIGCONT)
        assert client.receive()["type"] == "done"
    raise AssertionError("never caught it in the middle")


@pytest.mark.parametrize("kind", ["store", "assign", "merge", "add"])
def test_the_next_server_finishes_it_and_a_retry_adds_nothing(kind, serve):
    server = serve()
    with RawClient(server.address) as client:
        client.register(SIZE)
        value = kill_in_the_middle(server, client.join(), kind)
    with returning(client, server.start()) as again:
        assert (again.weights() == value).all()
        send(again, kind, value)
        assert again.receive()["type"] == "done"
        assert (again.weights() == value).all()
    assert (server.model("raw")["partial"], list(server.arena.glob("*/redo-*"))) == (0, [])


@pytest.mark.parametrize(("kind", "memory"), [("assign", "14M"), ("merge", "20M")])
def test_with_no_room_in_shared_memory_the_copy_is_kept_on_disk(serve, kind, memory):
    server = serve("--max-memory", memory)
    with RawClient(server.address) as client:
        client.register(SIZE)
        value = kill_in_the_middle(server, client.join(), kind)
    assert len(list(server.directory.glob("*redo*"))) == 1
    with returning(client, server.start()) as again:
        assert ((again.weights() == value).all(), list(server.directory.glob("*redo*"))) == (True, [])
        send(again, kind, value)
        assert again.receive()["type"] == "done"
        assert (again.weights() == value).all()


def three_changes(client):
    """Of three methods and two types. Returns them, and the weights before and after."""
    drawn = np.random.default_rng(0).integers(-9, 9, (9, 5, 3)).astype("<f4")
    before = register(client, a=drawn[0], b=drawn[1], c=drawn[2].astype("<f8"))
    changes = [
        Change(drawn[3], drawn[4], MERGE, 0),
        Change(drawn[5], drawn[6], ASSIGN, 1),
        Change(drawn[7, :2].astype("<f8"), drawn[8, :2].astype("<f8"), ADD, 2, [1, 4]),
    ]
    return changes, before, [change.applied_to(each) for change, each in zip(changes, before, strict=True)]


# The call that the server is about to make, how many such calls come first, and whether the edit is safe by then.
POINTS = {
    "before its copy": (Allocator, "allocate", 0, False),
    "before its first change": (arrays, "edit", 0, True),
    "before its second change": (merging, "apply", 1, True),
    "before its last change": (merging, "apply", 2, True),
    "before it is marked done": (WorkerSlot, "record_outcome", 0, True),
    "before its reply": (Request, "reply", 0, True),
}


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("then", ["a restart", *long("a clean stop too")])
def test_an_edit_that_is_cut_short_between_two_steps_is_applied_once(gated, point, then):
    owner, name, passes, is_safe = POINTS[point]
    gate, server = gated(owner, name, passes=passes)
    with RawClient(server.address) as client:
        changes, before, after = three_changes(client)
        client.join()
        with gate.stuck_in(lambda: send_edit(client, *changes)):
            server.kill()
    if then == "a clean stop too":
        assert server.start().stop() == 0
    with returning(client, server.start()) as again:
        assert_weights(again, after if is_safe else before)
        again.member["epoch"] = again.ask("describe", model="raw")["epoch"]
        for _ in range(2):
            assert edit(again, *changes, seq=1)["type"] == "done"
            assert_weights(again, after)
    assert (server.model("raw")["partial"], list(server.arena.glob("*/redo-*"))) == (0, [])


@pytest.mark.parametrize("point", ["before its first change", "before its last change", "before its file goes"])
def test_a_final_edit_that_is_cut_short_is_finished(gated, point):
    owner, name, passes, _ = POINTS.get(point, (Path, "unlink", 0, True))
    gate, server = gated(owner, name, passes=passes)
    with RawClient(server.address) as client:
        changes, _, after = three_changes(client)
        edit(client.join(), *changes, final=True)
        with gate.stuck_in(lambda: client.send("leave", seq=2, **client.member)):
            server.kill()
    with returning(client, server.start()) as again:
        assert_weights(again, after)
        assert request(again, "leave")["type"] == "done"
        assert_weights(again, after)


def test_a_copy_that_arrives_while_a_large_merge_runs_waits_and_adds_nothing(gated):
    gate, server = gated(arrays, "edit")
    with RawClient(server.address) as client:
        client.register(SIZE)
        with returning(client.join(), server) as again:
            with gate.stuck_in(lambda: send(client, "add", 1)):
                send(again, "add", 1)
                again.socket.send(codec.encode(Ping(id=again.id)))
                assert type(codec.decode_reply(again.socket.recv())) is Wait
            assert again.receive()["type"] == client.receive()["type"] == "done"
        assert (client.weights() == 1).all()


def test_an_edit_whose_step_was_interrupted_is_not_sent_again_as_a_new_one(gated):
    (gate, server), model = gated(Request, "reply"), Flat(2)
    model.w.data += torch.tensor([100, 200])

    def interrupt_once_it_is_applied():
        with gate.stuck_in(lambda: None):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(1)  # a worker may put the interrupt off until it has the reply

    with hogwild.SGD(model, lr=0, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        expected, interrupted = model.w.data.mul_(0.995).clone(), threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt_once_it_is_applied)
            wait_until(gate.is_armed)
            try:
                push(optimizer)
            finally:
                interrupted.set()
        push(optimizer)
        assert model.w.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
@pytest.mark.parametrize("method", [MERGE, ADD])
def test_a_merge_goes_on_from_each_state_that_a_kill_can_leave(dtype, method):
    """Inside the kernel, where no gate can stand. Each element is noted as begun, then written, then noted as done."""
    before, new, old = np.random.default_rng(1).integers(-9, 9, (3, 4, 3)).astype(dtype)
    after, mask, start = Change(new, old, method).applied_to(before), new != old, 5
    change = edits.Change(0, None, mask, new[mask], old[mask], method)
    for number, place in enumerate(np.flatnonzero(mask)):
        for is_begun, is_written in [(False, False), (True, False), (True, True)]:
            weights, progress = before.flatten(), np.zeros(merging.PROGRESS_WORDS, np.int64)
            weights[: place + is_written] = after.flat[: place + is_written]
            progress[merging.POSITION] = 2 * (start + number) + is_begun
            progress.view(np.float64)[merging.OLD_VALUE] = before.flat[place] if is_begun else 1234
            for _ in range(2):
                merging.apply(change, weights, progress, start)
                assert weights.tolist() == after.flatten().tolist()
