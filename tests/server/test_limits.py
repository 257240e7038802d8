"""What clients can make a server hold."""

import contextlib
import os
import resource
import socket
import time
from pathlib import Path

import msgpack
import pytest
from support import Flat, push, resident_bytes

import hogwild
from hogwild.engine.memory import Allocator
from hogwild.protocol import address, zmtp

pytestmark = pytest.mark.slow
MIB = 1 << 20


def connect(server, stack):
    return stack.enter_context(socket.create_connection(address.host_and_port(server.address), 5))


@pytest.mark.long
@pytest.mark.parametrize(("kind", "count"), [("header", 20), ("payload", 200)])
def test_stalled_frames_hold_a_bounded_memory_and_give_way(serve, kind, count):
    server = serve("--max-memory", "64M")
    store = msgpack.packb({"type": "store", "v": 2, "id": 1, "size": MIB, "model": "default", "arrays": []})
    stalled = zmtp.head(9 * MIB, 0) + bytes(8 * MIB) if kind == "header" else zmtp.opening(store, MIB) + bytes(MIB - 8)
    with hogwild.SGD(model := Flat(2 * MIB), lr=1, address=server.address, transport="wire") as optimizer:
        before = resident_bytes(server.process.pid, "RssAnon")
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                with contextlib.suppress(OSError):
                    connect(server, stack).sendall(zmtp.GREETING + zmtp.ready(b"DEALER") + stalled)
            assert server.model()
            assert resident_bytes(server.process.pid, "RssAnon") - before < 48 * MIB
            push(optimizer)
    assert model.w.eq(-1).all()


@pytest.mark.long
@pytest.mark.usefixtures("any_socket")
def test_idle_connections_take_neither_the_descriptors_nor_the_cpu(serve):
    def ticks():
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    server = serve(prefix=["prlimit", "--nofile=128"])
    pid = server.process.pid
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (128, 128)
    with hogwild.SGD(Flat(1), address=server.address) as optimizer, contextlib.ExitStack() as stack:
        for _ in range(300):
            connect(server, stack)
        before = ticks()
        time.sleep(0.5)
        assert ticks() - before < os.sysconf("SC_CLK_TCK") / 4  # spinning would take twice that
        optimizer.report(loss=1)
        optimizer.checkpoint()
        with hogwild.SGD(Flat(1), address=server.address, name="newcomer") as newcomer:
            push(newcomer)


def test_the_memory_limit_is_exact_without_a_walk_for_each_file(tmp_path, monkeypatch):
    allocator, walked, sizes = Allocator(tmp_path, 500 * 4096), [], Allocator._sizes
    monkeypatch.setattr(Allocator, "_sizes", lambda self: walked.extend(found := sizes(self)) or found)
    for number in range(500):
        allocator.allocate(tmp_path / str(number), 4096, "a test")
    assert len(walked) < 12 * 500
    with pytest.raises(hogwild.HogwildError, match="leaves 0"):
        allocator.allocate(tmp_path / "more", 1, "a test")
    (tmp_path / "0").unlink()
    allocator.allocate(tmp_path / "more", 4096, "a test")
