"""Helpers that several test files share."""

import contextlib
import copy
import hashlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgpack
import numpy as np
import safetensors.torch
import torch
import zmq
from forked import Forked
from torch import nn
from zmq.utils import z85

import hogwild
from hogwild.worker.client.queries import status

HOGWILD = [sys.executable, "-m", "hogwild"]
ROOT = Path(__file__).parent.parent


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.01)
    return result


def cli(*arguments, **options):
    return subprocess.run([*HOGWILD, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options)


def exported(directory, *flags):
    with tempfile.TemporaryDirectory() as folder:
        result = cli("export", directory, file := Path(folder, "out.safetensors"), *flags)
        assert result.returncode == 0, result.stderr
        return dict(sorted(safetensors.torch.load(file.read_bytes()).items()))


def torchrun(*arguments, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


def error_line(result):
    """The one line that a failed command printed."""
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def alive(pid):
    return process_state(pid) not in (None, "Z")


def resident_bytes(pid, field="VmRSS"):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def free_port():
    """Below the range that outgoing connections draw from, so that none takes it while its server is down.

    For the same reason, each of pytest's processes has its own ports.
    """
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + process, 30_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", secrets.choice(ports)))
            return probe.getsockname()[1]


class ServerProcess:
    """`hogwild serve`, to be killed and started again on the same folder and address.

    With a `prefix`, even an empty one, it is run as a command rather than forked. Unless its saves are `automatic`, a
    test knows when they come.
    """

    def __init__(self, *flags, directory=None, bind=None, prefix=None, automatic=False):
        flags = flags if automatic else ("--checkpoint-every", 60, *flags)
        bind = bind or f"tcp://127.0.0.1:{free_port()}"
        self.flags, self.directory, self.address, self.prefix = list(map(str, flags)), directory, bind, prefix
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = None

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def arena(self):
        return Path(json.loads((self.directory / "server.json").read_text())["arena"])

    def start(self):
        before = self.log.count("ready at")
        folder = ["--dir", str(self.directory)] if self.directory else self._no_folder()
        arguments = ["serve", "--bind", self.address, *folder, *self.flags]
        if self.prefix is None:
            self.process = Forked(arguments, self._log.name)
        else:
            self.process = subprocess.Popen([*self.prefix, *HOGWILD, *arguments], stdout=self._log, stderr=self._log)
        wait_until(lambda: self.log.count("ready at") > before or self.process.poll() is not None, 180)
        assert self.process.poll() is None, self.log
        self.address = self.log.rpartition("ready at ")[2].split()[0]
        return self

    def _no_folder(self):
        """As `hogwild.Server()` has it, so that nothing is saved."""
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        return ["--dir", self._scratch.name, "--scratch", self._scratch.name]

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)

    def lose_memory(self):
        """What a machine crash does."""
        self.kill()
        shutil.rmtree(self.arena)

    def discard(self):
        if self.process:
            self.kill()
        self._log.close()

    def model(self, name="default"):
        return status(self.address, 30)["models"][name]


def model_status(at):
    return status(at["address"], 30)["models"][at["name"]]


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(5, 37), nn.Tanh(), nn.Linear(37, 3)).to(dtype)


class Flat(nn.Module):
    def __init__(self, *shape, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(shape, dtype=dtype))


def push(optimizer, value=1.0):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.full_like(parameter, value)
    optimizer.step()


def give_gradients(*models, scale=1.0):
    """The same random gradients for each model."""
    for twins in zip(*(model.parameters() for model in models), strict=True):
        gradient = scale * torch.randn(twins[0].shape, dtype=torch.float64)
        for parameter in twins:
            if parameter.requires_grad:
                parameter.grad = gradient.to(parameter, copy=True)


def assert_same(ours, theirs, **tolerance):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def values(model):
    return copy.deepcopy(dict(model.state_dict()))


def shared_copy(model, at):
    """A copy of the model holding the server's weights."""
    fresh = copy.deepcopy(model)
    hogwild.pull(fresh, address=at["address"], name=at.get("name", "default"))
    return fresh


def train_beside_torch(model, rule, at, loss, steps=20, tolerance=None, **hyperparameters):
    """Trains the model with hogwild and a copy with torch on the same batches, and compares them."""
    twin = copy.deepcopy(model)
    theirs = getattr(torch.optim, rule)(twin.parameters(), **hyperparameters)
    with getattr(hogwild, rule)(model, **hyperparameters, **at) as ours:
        for step in range(steps):
            for each, optimizer in ((model, ours), (twin, theirs)):
                torch.manual_seed(step)
                optimizer.zero_grad()
                loss(each, step).backward()
                optimizer.step()
        assert_same(model, twin, **(tolerance or {}))
    assert_same(shared_copy(model, at), twin, **(tolerance or {}))
    return twin


def batch(step, shape=(8, 5)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(step))


def train(model, *optimizers, steps=range(3), inputs=batch, after=lambda model: None):
    for step in steps:
        model.zero_grad()
        (model(inputs(step)) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        after(model)


def agrees_with_torch(script, at, rule="SGD", **options):
    """`script(make)` must return the same, whether `make` gives torch's optimizer or hogwild's."""
    options, names = {"lr": 0.05} | options, (f"{at['name']}-{number}" for number in range(99))
    torch.manual_seed(0)
    expected = script(lambda model: getattr(torch.optim, rule)(model.parameters(), **options))
    with contextlib.ExitStack() as stack:
        torch.manual_seed(0)
        got = script(
            lambda model: stack.enter_context(getattr(hogwild, rule)(model, **options, **at | {"name": next(names)}))
        )
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


class RawClient:
    """Written from docs/protocol.md, with none of hogwild's code."""

    def __init__(self, address, model="raw", queue=1000):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo, self.socket.sndtimeo = 0, 30_000, 30_000
        self.socket.rcvhwm = queue
        if secret := os.environ.get("HOGWILD_SECRET"):
            server, own = (
                z85.encode(hashlib.sha256(f"{end}:{secret}".encode()).digest()) for end in ("server", "client")
            )
            self.socket.curve_serverkey = zmq.curve_public(server)
            self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_public(own), own
        self.socket.connect(address)
        self.model, self.member, self.seq, self.id = model, {}, 0, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, type, payload=b"", **fields):
        self.id += 1
        payload += bytes(-len(payload) % 8)
        header = {"v": 2, "type": type, "id": self.id, "size": len(payload), **fields}
        for offset in range(0, max(len(payload), 1), 1 << 20):
            frame = payload[offset : offset + (1 << 20)]
            part = {"v": 2, "type": "part", "id": self.id, "offset": offset}
            self.socket.send_multipart([msgpack.packb(part if offset else header), *([frame] if frame else [])])

    def receive(self):
        reply, payload = None, b""
        while reply is None or len(payload) < reply.get("size", 0):
            header, *frames = self.socket.recv_multipart()
            if (message := msgpack.unpackb(header))["type"] not in ("wait", "part"):
                reply, payload = message, b""
            payload += b"".join(frames)
        return reply | {"payload": payload}

    def ask(self, type, payload=b"", **fields):
        self.send(type, payload, **fields)
        return self.receive()

    def register(self, elements, rule="SGD", states=()):
        spec = {"rule": rule, "states": states, "tensors": [{"name": "w", "shape": [elements]}]}
        return self.ask("register", bytes(4 * elements), model=self.model, spec=spec)

    def join(self, **fields):
        joined = self.ask("join", model=self.model, token=int.from_bytes(os.urandom(6), "little"), **fields)
        self.member = {"model": self.model, "worker": joined["worker"], "epoch": joined["epoch"]}
        return self

    def send_push(self, gradient, seq=None, **fields):
        self.seq = seq or self.seq + 1
        table = np.array([0, 0, -1, len(gradient)], "<i8").tobytes()
        defaults = {"table": table, "groups": [{"lr": 1.0}], "seq": self.seq}
        self.send("push", np.asarray(gradient, "<f4").tobytes(), **(self.member | defaults | fields))

    def push(self, gradient, seq=None, **fields):
        self.send_push(gradient, seq, **fields)
        return self.receive()

    def weights(self):
        return np.frombuffer(self.ask("fetch", model=self.model, arrays=[[0, "weights"]])["payload"], "<f4")
