"""Who may connect, where a server may listen, and its limits."""

import os
import secrets
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from commands import cli, refusal_to_serve
from support import Flat, RawClient, error_line, free_port, push, resident_bytes, wait_until

import hogwild
from hogwild.protocol import limits
from hogwild.server.net import access
from hogwild.worker.client import connection, secret
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow


def test_a_bind_beyond_loopback_needs_a_secret_or_insecure():
    for bind in ("0.0.0.0:5555", "tcp://*:5555", "[::]:5555", "192.0.2.1:5555"):
        with pytest.raises(hogwild.AuthenticationError, match=r"keygen.*--insecure"):
            access.resolve(bind, secured=False)
    assert access.resolve("*:5555", secured=True) == "tcp://0.0.0.0:5555"
    assert access.resolve("localhost:5555", secured=False) == "tcp://127.0.0.1:5555"


def test_a_private_socket_is_its_users_alone():
    with hogwild.Server() as server:
        path = Path(server.address.removeprefix("ipc://"))
        arena = Path(status(server.address)["servers"][0]["shared_memory"])
        assert [stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (path, path.parent, arena)] == [0, 0, 0]


def test_only_the_secret_gets_in(serve, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "_HANDSHAKE_SECONDS", 0.2)
    open_server, key = serve(), cli("keygen").stdout
    monkeypatch.setenv("HOGWILD_SECRET", key.strip())
    server, keys = serve(), secret.from_environment()
    with pytest.raises(hogwild.AuthenticationError, match="another secret, or none"):
        status(open_server.address, 60)  # it does not wait that long
    monkeypatch.setenv("HOGWILD_SECRET", secrets.token_hex(32))
    with pytest.raises(hogwild.AuthenticationError, match="another secret"):
        hogwild.SGD(Flat(1), address=server.address, timeout=0.3)
    monkeypatch.delenv("HOGWILD_SECRET")
    assert "needs a secret" in error_line(cli("status", "--address", server.address, "--timeout", 0.3))

    with zmq.Context.instance().socket(zmq.DEALER) as stranger:  # it knows the server's public key, and no more
        stranger.linger, stranger.curve_serverkey = 0, keys.server_public
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            stranger.connect(server.address)
            assert refusals.poll(30_000)
            stranger.disable_monitor()

    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + key.strip().encode() + b"\r\n")
    monkeypatch.setenv("HOGWILD_SECRET_FILE", str(tmp_path / "secret"))
    model = Flat(400_000)
    with hogwild.SGD(model, lr=1, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        server.kill()
        server.start()
        push(optimizer)
    assert model.w.eq(-2).all()
    assert key.strip() not in server.log


@pytest.mark.parametrize(
    "variables", [{"HOGWILD_SECRET": ""}, {"HOGWILD_SECRET": "hunter2"}, {"HOGWILD_SECRET_FILE": "hunter2"}]
)
def test_an_unusable_secret_fails_closed_and_is_not_shown(variables, shm, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    line = refusal_to_serve("--bind", "127.0.0.1:0")
    assert "HOGWILD_SECRET" in line
    assert "hunter2" not in line


def test_a_port_folder_or_socket_in_use_is_one_clear_line(serve, shm, tmp_path):
    server, on_socket = serve(), serve(bind=f"ipc://{shm}/socket")
    (shm / "notes").write_text("precious")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(shm / "other"))
        other.listen()
        for bind in (server.address, on_socket.address, f"ipc://{shm}/other"):
            assert "already in use" in refusal_to_serve("--bind", bind)
    assert "exists" in refusal_to_serve("--bind", f"ipc://{shm}/notes")
    assert "another server" in refusal_to_serve("--bind", "127.0.0.1:0", "--dir", server.directory)
    with pytest.raises(hogwild.HogwildError, match="another server"):
        hogwild.Server(server.directory)
    assert (shm / "notes").read_text() == "precious"
    assert status(on_socket.address)["models"] == status(server.address)["models"] == {}
    assert len(list(shm.glob("hogwild-*"))) == 2


def test_an_unreachable_server_is_one_clear_line():
    address = f"tcp://127.0.0.1:{free_port()}"
    assert address in error_line(cli("status", "--address", address, "--timeout", 0.3))
    with pytest.raises(hogwild.UnreachableError, match=f"{address}.*refused"):
        hogwild.SGD(Flat(1), address=address, timeout=0.3)


def test_the_server_and_the_command_line_import_no_torch():
    code = (
        "import sys, hogwild._cli, hogwild.server.main, hogwild.worker.client.queries; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_no_name_becomes_a_path(serve, shm, tmp_path):
    server, name = serve(), "../../escaped\0/x"
    with hogwild.SGD(Flat(1), address=server.address, name=name) as optimizer:
        optimizer.report(**{name: 1})
    server.stop()
    assert server.start().model(name)["metrics"][name]["last"] == 1
    assert not [*tmp_path.parent.rglob("escaped*"), *shm.parent.glob("escaped*"), *shm.rglob("escaped*")]


def test_too_little_shared_memory_is_reported_before_training(serve, shm):
    server = serve("--max-memory", "17M")
    with pytest.raises(hogwild.LimitError, match=r"needs 24,000,064 bytes .* --max-memory"):
        hogwild.Adam(Flat(2_000_000), address=server.address)
    with pytest.raises(hogwild.LimitError, match="buffer needs"):
        hogwild.Adam(Flat(1_000_000), address=server.address, transport="shm")
    with hogwild.Adam(Flat(1_000_000), address=server.address) as first, pytest.warns(UserWarning, match="slower wire"):
        assert first.transport == "journaled"  # which needs half as much
        optimizer = hogwild.Adam(Flat(1_000_000), address=server.address, name="default")
    push(optimizer)
    assert (optimizer.transport, optimizer.version) == ("wire", 1)
    rows = shutil.disk_usage(shm).total // 4000 + 1
    with pytest.raises(hogwild.LimitError, match=r"needs [\d,]+ bytes .* --shm-size"):
        hogwild.SGD(hogwild.Embedding(rows, 1000), address=serve().address)


@pytest.mark.long
def test_limits_on_models_tensors_workers_and_metrics(serve):
    with RawClient(serve().address) as client:
        client.register(1)
        client.join()
        counts = {str(number): 1 for number in range(limits.REPORT_NAMES + 1)}
        assert client.ask("report", counts=counts, seq=1, **client.member)["code"] == "limit"
        tensors = [{"name": str(number), "shape": [0]} for number in range(limits.TENSORS + 1)]
        assert "65536" in client.ask("register", model="many", spec={"rule": "SGD", "tensors": tensors})["message"]
        joins = [client.ask("join", model="raw", token=token).get("code") for token in range(1, limits.WORKERS + 1)]
        assert joins == [None] * (limits.WORKERS - 1) + ["limit"]
        for number in range(1, limits.MODELS + 1):
            client.model = str(number)
            assert client.register(1).get("code") == ("limit" if number == limits.MODELS else None)


@pytest.mark.usefixtures("any_socket")
def test_a_client_that_never_reads_stalls_nobody_and_takes_little_memory(serve):
    server, model = serve(), Flat(5_000_000)
    with hogwild.SGD(model, lr=1, address=server.address, transport="wire") as optimizer:
        push(optimizer)
        before = resident_bytes(server.process.pid, "RssAnon")
        with RawClient(server.address, queue=1) as stuck:
            for _ in range(200):  # 4 GB of replies
                stuck.send("fetch", model="default", arrays=[[0, "weights"]])
            for _ in range(5):
                push(optimizer)
            assert resident_bytes(server.process.pid, "RssAnon") < before + (100 << 20)
    assert model.w.eq(-6).all()


@pytest.mark.long
@pytest.mark.usefixtures("any_socket")
def test_overload_is_backpressure_and_a_stalled_upload_gives_way(serve):
    server, model = serve("--max-memory", "24M"), Flat(1_000_000)  # room for one such upload at a time
    at = {"address": server.address, "name": "raw", "transport": "wire", "timeout": 2}
    with hogwild.SGD(model, lr=1, staleness="plain", **at) as optimizer:
        with RawClient(server.address) as stalled, RawClient(server.address) as other:
            header = {"v": 2, "type": "push", "id": 1, "size": 4_000_000, "table": b"", "groups": [], "model": "raw"}
            stalled.socket.send_multipart([msgpack.packb(header), bytes(1 << 20)])
            other.join()
            wait_until(lambda: other.push(np.zeros(1_000_000)).get("code") == "busy")
            push(optimizer)  # waits for longer than its timeout, since the server is answering
            assert stalled.receive()["code"] == "busy"
    assert model.w.eq(-1).all()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to hide or give away the server's memory")
@pytest.mark.parametrize("where", ["another container", "another user"])
def test_auto_falls_back_to_wire_when_the_memory_is_out_of_reach(serve, shm, where):
    if where == "another container":
        server = serve(prefix=["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(shm)])
    else:
        server = serve()
        with hogwild.SGD(Flat(3), address=server.address) as optimizer:
            assert optimizer.transport == "journaled"
        os.chown(next(shm.glob("*/model-*")), 65534, 65534)
    model = Flat(3)
    with hogwild.SGD(model, lr=1, address=server.address) as optimizer:
        push(optimizer)
        assert optimizer.transport == server.model()["workers"][0]["transport"] == "wire"
    assert model.w.eq(-1).all()
    for transport in ("shm", "direct", "journaled"):
        with pytest.raises(hogwild.HogwildError, match="use transport='wire'"):
            hogwild.SGD(model, address=server.address, transport=transport)
