"""The encrypted records: against a client written from docs/protocol.md, and through a relay that tampers with them."""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import torch
from commands import cli
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from links import dial, listening, read_until, shredder
from support import Flat, RawClient, push, resident_bytes, wait_until

import hogwild
from hogwild.protocol import records
from hogwild.server.net.cipher_threads import CipherThreads
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow
OPENING = b"hogwild aes-gcm1"


@pytest.fixture
def server(serve, monkeypatch):
    monkeypatch.setenv("HOGWILD_SECRET", secrets.token_hex(32))
    return serve()


def exactly(link, count):
    data = b""
    while len(data) < count:
        if not (more := link.recv(count - len(data))):
            raise ConnectionError
        data += more
    return data


def read_record(link):
    head = exactly(link, 4)
    return head + exactly(link, int.from_bytes(head) % 2**31 + 16)


class RecordClient:
    def __init__(self, address):
        with RawClient(address) as curve:
            curve.socket.send(OPENING)
            self.ticket, own, theirs = msgpack.unpackb(curve.socket.recv())
        self.own, self.theirs, self.sent, self.received = AESGCM(own), AESGCM(theirs), 0, 0
        self.link = dial(address)
        self.link.sendall(OPENING + self.ticket)
        assert self.read() == b""

    def record(self, frame, more=False):
        head, self.sent = (len(frame) + more * 2**31).to_bytes(4), self.sent + 1
        return head + self.own.encrypt((self.sent - 1).to_bytes(12), frame, head)

    def read(self):
        record, self.received = read_record(self.link), self.received + 1
        return self.theirs.decrypt((self.received - 1).to_bytes(12), record[4:], record[:4])

    def message(self, kind, frames=(), **fields):
        header = msgpack.packb({"v": 2, "type": kind, "id": 1, "size": sum(map(len, frames)), **fields})
        return b"".join(self.record(each, number < len(frames)) for number, each in enumerate([header, *frames]))

    def ask(self, *args, **fields):
        self.link.sendall(self.message(*args, **fields))
        return msgpack.unpackb(self.read())


@pytest.mark.parametrize("elements", [100, 200_000])
def test_a_client_from_the_docs_and_a_zeromq_one_share_the_port(server, elements):
    weights, client = np.arange(elements, dtype="<f4").tobytes(), RecordClient(server.address)
    spec = {"rule": "SGD", "tensors": [{"name": "w", "shape": [elements]}]}
    with client.link, RawClient(server.address) as other:
        frames = weights[:3], b"", weights[3:], b""
        assert client.ask("register", frames, model="raw", spec=spec)["type"] == "description"
        assert other.weights().tobytes() == weights
        size, fetched = client.ask("fetch", model="raw", arrays=[[0, "weights"]])["size"], b""
        while len(fetched) < size:
            fetched += client.read()
        assert fetched == weights
        too_much = client.ask("register", [weights, bytes(8)], model="other", spec=spec, size=len(weights))
        assert (too_much["code"], client.ask("status")["type"]) == ("malformed", "info")


def test_a_ticket_works_once_and_needs_its_keys(server):
    client = RecordClient(server.address)
    with client.link:
        for opening in (OPENING + client.ticket + client.message("status"), OPENING + bytes(16), b"GET / HTTP/1.1\r\n"):
            with dial(server.address) as link:
                link.sendall(opening)
                assert read_until(link, b"never") == b""
        client.own, client.sent = client.theirs, 0  # as if its own records were sent back to the server
        client.link.sendall(client.message("status"))
        assert read_until(client.link, b"never") == b""


def test_a_read_only_secret_gets_a_read_only_session(server, monkeypatch):
    monkeypatch.setenv("HOGWILD_SECRET", cli("keygen", "--read-only").stdout)
    assert status(server.address)["models"] == {}
    with pytest.raises(hogwild.AuthenticationError, match="read-only"):
        hogwild.SGD(Flat(1), address=server.address)


def flipped(record, at):
    return record[:at] + bytes([record[at] ^ 0x80]) + record[at + 1 :]


FAULTS = {
    "altered": lambda one, following: [flipped(one, 100)],
    "altered tag": lambda one, following: [flipped(one, len(one) - 1)],
    "marked as last": lambda one, following: [flipped(one, 0)],
    "replayed": lambda one, following: [one, one],
    "reordered": lambda one, following: [following(), one],
    "left out": lambda one, following: [],
    "shortened": lambda one, following: [one[:-9]],
    "truncated": lambda one, following: [one[:5000], None],
}


def meddler(address, fault, is_upward, armed, seen, times=1):
    """Once `armed` is set, it spoils the first large record in one direction, on so many connections."""
    left = iter(range(times))

    def pump(source, sink, is_records, meddles):
        with contextlib.suppress(OSError):
            while data := read_record(source) if is_records else source.recv(1 << 16):
                seen.append(data)
                if is_due := meddles and armed.is_set() and len(data) > 100_000 and next(left, None) is not None:
                    meddles = False
                for each in FAULTS[fault](data, lambda: read_record(source)) if is_due else [data]:
                    sink.sendall(each) if each else sink.shutdown(socket.SHUT_RDWR)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def converse(link):
        with dial(address) as onward:
            if is_records := link.recv(1, socket.MSG_PEEK) == OPENING[:1]:
                onward.sendall(exactly(link, 32))
            back = onward, link, is_records, is_records and not is_upward
            threading.Thread(target=pump, args=back, daemon=True).start()
            pump(link, onward, is_records, is_records and is_upward)

    return listening(converse)


@pytest.mark.parametrize("is_upward", [True, False])
@pytest.mark.parametrize(
    "fault", [each if each == "altered" else pytest.param(each, marks=pytest.mark.long) for each in FAULTS]
)
def test_a_spoiled_record_ends_its_connection_and_the_push_counts_once(server, fault, is_upward):
    model, gradient, armed, seen = Flat(400_000), torch.rand(400_000), threading.Event(), []
    with (
        meddler(server.address, fault, is_upward, armed, seen) as address,
        hogwild.SGD(model, lr=1, address=address, transport="wire") as optimizer,
    ):
        armed.set()
        for _ in range(2):
            model.w.grad = gradient.clone()
            optimizer.step()
        assert (optimizer.version, optimizer._session.client.shards[0].connection.repeats) == (2, 1)
    assert torch.equal(model.w, -2 * gradient)
    assert not any(each in b"".join(seen) for each in (gradient[:4].numpy().tobytes(), b"default"))


@pytest.mark.long
def test_nothing_forged_reaches_the_model_even_if_the_step_fails(server):
    model, armed = Flat(400_000), threading.Event()
    with meddler(server.address, "altered", False, armed, [], times=10**6) as address:
        optimizer = hogwild.SGD(model, lr=1, address=address, transport="wire", timeout=1)
        armed.set()
        with pytest.raises(hogwild.UnreachableError):
            push(optimizer)
        assert model.w.eq(0).all()
        armed.clear()
        optimizer.close()


@pytest.mark.long
def test_training_is_the_same_however_the_bytes_and_tensors_are_cut(server):
    sizes = [1, 3, 8191, 8192, 70_001, 300_000, *[7000] * 12]
    model = torch.nn.ParameterList(torch.zeros(each) for each in sizes)
    gradients = [torch.rand(each) for each in sizes]
    with shredder(server.address) as address, hogwild.SGD(model, lr=1, address=address, transport="wire") as optimizer:
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert all(map(torch.equal, model, (-each for each in gradients)))


def test_many_large_pushes_at_once_each_get_their_own_reply(server):
    def train(number):
        model, gradient = Flat(700_001), torch.rand(700_001).mul(64).round()
        with hogwild.SGD(model, lr=1, address=server.address, name=str(number), transport="wire") as optimizer:
            for step in range(1, 16):
                model.w.grad = gradient
                optimizer.step()
                assert torch.equal(model.w, -step * gradient)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4), timeout=120))


def test_connections_are_worked_on_side_by_side():
    meeting, met = threading.Barrier(2), []

    class Connection:
        def before_work(self):
            pass

        def work(self):
            meeting.wait(30)

        def after_work(self):
            met.append(self)

    async def turn():
        with contextlib.closing(CipherThreads()) as threads:
            threads.add(Connection())
            threads.add(Connection())
            await asyncio.sleep(0)

    asyncio.run(turn())
    assert len(met) == 2


def test_the_key_changes_before_it_is_worn_out(monkeypatch):
    monkeypatch.setattr(records, "_RECORDS_PER_KEY", 2)
    sender = records.Encrypter(key := os.urandom(16))
    for number in range(5):
        sender.add(b"frame", False)
        sender.note_sent(len(record := bytes(sender.unsent)))
        assert AESGCM(key).decrypt((number % 2).to_bytes(12), record[4:], record[:4]) == b"frame"
        key = hmac.digest(key, b"next key\x01", "sha256")[:16] if number % 2 else key


@pytest.mark.long
def test_a_client_that_never_reads_takes_little_memory(server):
    with hogwild.SGD(model := Flat(5_000_000), lr=1, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        before, stuck = resident_bytes(server.process.pid, "RssAnon"), RecordClient(server.address)
        with stuck.link:
            for _ in range(200):  # 4 GB of replies
                stuck.link.sendall(stuck.message("fetch", model="default", arrays=[[0, "weights"]]))
            for _ in range(5):
                push(optimizer)
            assert resident_bytes(server.process.pid, "RssAnon") < before + (50 << 20)
    assert model.w.eq(-6).all()


@pytest.mark.long
def test_connections_leave_no_descriptors_behind(server):
    def descriptors():
        return len(os.listdir(f"/proc/{server.process.pid}/fd")), len(os.listdir("/proc/self/fd"))

    status(server.address)
    before = descriptors()
    for _ in range(40):
        status(server.address)
    wait_until(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)))
