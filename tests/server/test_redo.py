"""A store or an edit, whose server and worker are killed together."""

import signal
import time

import numpy as np
import pytest
from support import RawClient, process_state, wait_until

from hogwild.engine.memory import Mapping

SIZE = 6_000_000


def send(client, kind, value):
    values, client.seq = np.full(SIZE, value, "<f4").tobytes(), client.seq + 1
    if kind == "store":
        return client.send("store", values, **client.member, seq=client.seq, arrays=[[0, "weights"]])
    edits = [{"tensor": 0, "rows": -1, "elements": SIZE}]
    return client.send("edit", b"\xff" * (SIZE // 8) + values, **client.member, seq=client.seq, edits=edits)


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


@pytest.mark.parametrize("kind", ["store", "edit"])
def test_the_next_server_finishes_it(kind, serve):
    server = serve()
    with RawClient(server.address) as client:
        client.register(SIZE)
        value = kill_in_the_middle(server, client.join(), kind)
    with RawClient(server.start().address) as reader:
        assert np.unique(reader.weights()).tolist() == [value]
    assert (server.model("raw")["partial"], list(server.arena.glob("*/redo-*"))) == (0, [])


def test_with_no_room_for_a_copy_it_is_still_made_and_a_cut_is_counted(serve):
    server = serve("--max-memory", "36M")
    with RawClient(server.address) as client:
        client.register(SIZE)
        kill_in_the_middle(server, client.join(), "edit")
    assert server.start().model("raw")["partial"] == 1
    assert "part old and part new" in server.log
