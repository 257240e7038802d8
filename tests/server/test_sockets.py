"""Our own ZeroMQ framing: beside libzmq, on a stream cut anywhere, and against peers that are neither."""

import contextlib
import copy
import resource
import socket
import threading
import time
import warnings
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
import zmq
from links import dial, listening, read_until, shredder
from support import Flat, RawClient, assert_identical, give_gradients, push, resident_bytes, wait_until

import hogwild
from hogwild.protocol import limits
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow

# Written out from ZeroMQ's RFC 23.
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48)
HELLO = GREETING + b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"


def frame(body, more=False):
    return bytes([2 + more]) + len(body).to_bytes(8, "big") + body


def header(kind, **fields):
    return msgpack.packb({"v": 2, "type": kind, "id": 1, **fields})


@contextlib.contextmanager
def libzmq_relay(address):
    """So that each of our ends talks to libzmq. It also cuts every payload into several frames, one of them empty."""
    context, done = zmq.Context(), threading.Event()
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    port = front.bind_to_random_port("tcp://127.0.0.1")
    back.connect(address)

    def relay():
        while not done.is_set():
            for each in zmq.select([front, back], [], [], 0.05)[0]:
                frames = each.recv_multipart()
                if each is front:
                    peer = frames.pop(0)
                if payload := b"".join(frames[1:]):
                    frames[1:] = payload[:3], b"", payload[3:300], payload[300:], b""
                back.send_multipart(frames) if each is front else front.send_multipart([peer, *frames])

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        done.set()
        thread.join(30)
        context.destroy(0)


@pytest.fixture(scope="module")
def tcp_server(_own_environment):
    with hogwild.Server(bind="127.0.0.1:0") as server:
        yield server.address


@pytest.mark.long
@pytest.mark.parametrize("relay", [shredder, libzmq_relay])
@pytest.mark.parametrize("sizes", [[5, 0, 3], [600_001, 7], [3] * 1500], ids=["small", "several parts", "many tensors"])
def test_training_is_the_same_however_the_bytes_are_cut(tcp_server, relay, sizes):
    model = torch.nn.Sequential(*map(Flat, sizes))
    twin = copy.deepcopy(model)
    theirs = torch.optim.SGD(twin.parameters(), lr=1)
    with relay(tcp_server) as address:
        with hogwild.SGD(model, lr=1, address=address, name=f"{relay.__name__}{len(sizes)}", transport="wire") as ours:
            for step in range(3):
                give_gradients(model, twin)
                if step == 1:  # so that the reply is not laid out like the request
                    model[0].w.grad = twin[0].w.grad = None
                ours.step()
                theirs.step()
                assert_identical(model.state_dict(), twin.state_dict())
            assert ours._replica.client.shards[0].connection.repeats == 0


def test_requests_that_come_together_are_all_answered(tcp_server):
    with dial(tcp_server) as link:
        link.sendall(HELLO + b"".join(frame(header("describe", model="none", id=n)) for n in range(1, 4001)))
        assert read_until(link, b"\xa2id" + msgpack.packb(4000) + b"\xa6server").count(b"description") == 4000


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        GREETING.replace(b"\x03\x00NULL", b"\x01\x05NULL")[:11],
        GREETING.replace(b"NULL\0", b"PLAIN"),
        HELLO.replace(b"DEALER", b"STREAM"),
        GREETING + frame(header("status")),
        HELLO + b"\x02" + (limits.FRAME_BYTES + 1).to_bytes(8, "big"),
    ],
    ids=["HTTP", "old ZMTP", "another mechanism", "another socket type", "no READY", "a huge frame"],
)
def test_a_peer_that_is_no_dealer_is_hung_up_on(tcp_server, opening):
    with dial(tcp_server) as link:
        link.sendall(opening)
        assert b"info" not in read_until(link, b"info")
    assert status(tcp_server)["servers"]


@pytest.mark.long
def test_libzmq_heartbeats_are_answered(tcp_server):
    with zmq.Context.instance().socket(zmq.DEALER) as client:
        client.linger, client.heartbeat_ivl, client.heartbeat_timeout = 0, 20, 1000
        with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as drops:
            client.connect(tcp_server)
            client.send(header("status"))
            assert client.poll(30_000)
            assert not drops.poll(1500)
            client.disable_monitor()


def test_an_endless_message_takes_no_memory(serve):
    server = serve()
    with dial(server.address) as link:
        link.sendall(HELLO + frame(header("status"), more=True))
        before = resident_bytes(server.process.pid, "RssAnon")
        for _ in range(200):
            link.sendall(frame(bytes(1 << 20), more=True))
        assert b"'size' is 0" in read_until(link, b"came")
        assert resident_bytes(server.process.pid, "RssAnon") < before + (20 << 20)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["hangs up", "stalls", "never reads"])
def test_a_payload_held_for_a_failed_client_gives_way(serve, fault):
    elements = 5_000_000  # more than the sockets' own buffers take
    server, model = serve("--max-memory", "100M"), Flat(elements)  # room for one such payload at a time
    with hogwild.SGD(model, lr=1, staleness="plain", address=server.address, name="raw", transport="wire") as optimizer:
        with RawClient(server.address) as member, dial(server.address) as link:
            table = np.array([0, 0, -1, elements]).tobytes()
            first = header("push", size=4 * elements, table=table, groups=[{"lr": 1.0}], seq=1, **member.join().member)
            link.sendall(HELLO + frame(first, more=True))
            if fault == "never reads":
                for offset in range(0, 4 * elements, 1 << 20):
                    link.sendall(frame(header("part", offset=offset), more=True) if offset else b"")
                    link.sendall(frame(bytes(min(4 * elements - offset, 1 << 20))))
                wait_until(lambda: server.model("raw")["version"])
            else:
                link.sendall(frame(bytes(1 << 20))[:1000])
            member.ask("status")
            if fault == "hangs up":
                link.close()
                wait_until(lambda: member.ask("status") and member.push(np.zeros(elements))["type"] == "done", 4)
            else:
                assert member.push(np.zeros(elements))["code"] == "busy"
            push(optimizer)
    assert model.w.eq(-1).all()


def test_a_server_out_of_descriptors_serves_again_when_they_are_back(serve):
    server = serve()
    pid = server.process.pid
    most = len(list(Path(f"/proc/{pid}/fd").iterdir())) + 5
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as shards:
        for _ in range(40):
            shards.enter_context(dial(server.address))
        wait_until(lambda: "cannot take a connection" in server.log)
    assert status(server.address, 60)["servers"][0]["pid"] == pid
    assert server.log.count("cannot take a connection") < 100


@pytest.mark.parametrize("answer", [b"SSH-2.0-OpenSSH\r\n", b"", HELLO], ids=["SSH", "hangs up", "a DEALER"])
def test_something_else_at_the_address_is_a_clear_error(answer):
    with listening(lambda link: link.sendall(answer) or link.recv(100)) as address:
        with pytest.raises(hogwild.AuthenticationError, match="not a hogwild server"):
            status(address, 0.3)


def test_a_server_that_always_hangs_up_runs_into_the_timeout():
    def converse(link):
        link.sendall(HELLO.replace(b"DEALER", b"ROUTER"))
        read_until(link, b"status")

    with listening(converse) as address, pytest.raises(hogwild.UnreachableError):
        status(address, 0.5)


def test_a_restart_between_two_steps_is_not_taken_for_a_repeat(serve):
    server, model = serve(), Flat(3)
    with hogwild.SGD(model, lr=1, address=server.address, transport="wire") as optimizer, warnings.catch_warnings():
        push(optimizer)
        server.kill()
        server.start()
        with RawClient(server.address, "default") as other:  # its id is gone, but no push of its own is in doubt
            link = optimizer._replica.client.shards[0]
            assert other.ask("leave", model="default", worker=link.worker, epoch=link.epoch, seq=9)["type"] == "done"
        time.sleep(0.15)  # forked servers are back sooner than real ones
        warnings.simplefilter("error")
        push(optimizer)
    assert model.w.eq(-2).all()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("bind", ["localhost:0", "[::1]:0", "ipc"])
@pytest.mark.usefixtures("any_socket")
def test_every_kind_of_address_carries_a_large_model(serve, shm, bind):
    if "[" in bind and not has_ipv6():
        pytest.skip("no IPv6 here")
    server, model = serve(bind=f"ipc://{shm}/socket" if bind == "ipc" else bind), Flat(3_000_001)
    with hogwild.SGD(model, lr=1, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        optimizer.pull()
    assert model.w.eq(-1).all()
