"""Each way to take an Adam step on shared weights. Each yields a function from a model to its `step`.

The remote peers get every advantage that their users could give them: fused Adam on the server, reused
buffers, and one flat tensor each way wherever that is quicker than a list.
"""

import contextlib
import functools
import multiprocessing
import os
import secrets
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zmq
from torch import Tensor, nn
from torch.distributed import rpc

import hogwild

Step = Callable[[], Any]
Maker = Iterator[Callable[[nn.Module], Step]]


class PeerServer:
    def start(self, weights: Any, threads: int) -> None:
        torch.set_num_threads(threads)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.weights = [torch.as_tensor(each).clone() for each in weights]
        self.optimizer = torch.optim.Adam(self.weights, fused=True)

    def step(self, gradients: list[Any]) -> list[Any]:
        for weights, gradient in zip(self.weights, gradients, strict=True):
            weights.grad = torch.as_tensor(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.weights if isinstance(gradients[0], Tensor) else [each.numpy() for each in self.weights]


def flat_step(model: nn.Module, start: Callable[[Tensor], Any], call: Callable[[Tensor], Tensor]) -> Step:
    parameters = list(model.parameters())
    weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(weights, parameters)  # they are now views of it
    gradient = torch.empty_like(weights)
    start(weights)
    return lambda: weights.copy_(call(torch.cat([p.grad.view(-1) for p in parameters], out=gradient)))


@contextlib.contextmanager
def ray_actor() -> Maker:
    import ray

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    paths = {"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}}
    ray.init(include_dashboard=False, log_to_driver=False, logging_level="ERROR", runtime_env=paths)
    actor = ray.remote(PeerServer).remote()
    yield lambda model: flat_step(
        model,
        lambda weights: ray.get(actor.start.remote([weights.numpy()], torch.get_num_threads())),
        lambda gradient: torch.from_numpy(ray.get(actor.step.remote([gradient.numpy()]))[0]),
    )
    ray.shutdown()


_rpc_server = PeerServer()


def _rpc_start(weights: list[Tensor], threads: int) -> None:
    _rpc_server.start(weights, threads)


def _rpc_step(gradients: list[Tensor]) -> list[Tensor]:
    return _rpc_server.step(gradients)


def _rpc_maker(model: nn.Module, flat: bool) -> Step:
    def start(weights: list[Tensor]) -> None:
        rpc.rpc_sync("server", _rpc_start, (weights, torch.get_num_threads()))

    def call(gradients: list[Tensor]) -> list[Tensor]:
        return rpc.rpc_sync("server", _rpc_step, (gradients,))

    if flat:
        return flat_step(model, lambda weights: start([weights]), lambda gradient: call([gradient])[0])
    parameters = list(model.parameters())
    start(weights := [parameter.detach() for parameter in parameters])
    return lambda: torch._foreach_copy_(weights, call([parameter.grad for parameter in parameters]))


def _join_rpc(rank: int, port: int, tcp_only: bool) -> None:
    warnings.filterwarnings("ignore", "You are using a Backend")
    os.environ |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    only = {"_transports": ["uv"], "_channels": ["basic"]} if tcp_only else {}
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=1, init_method=f"tcp://127.0.0.1:{port}", **only)
    rpc.init_rpc(("server", "worker")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        rpc.shutdown()  # serves until the worker calls it too


@contextlib.contextmanager
def torch_rpc(tcp_only: bool) -> Maker:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = multiprocessing.get_context("spawn").Process(target=_join_rpc, args=(0, port, tcp_only), daemon=True)
    server.start()
    _join_rpc(1, port, tcp_only)
    yield lambda model: _rpc_maker(model, flat=_elements(model) < 8_000_000)  # past that, malloc remaps it each time
    rpc.shutdown()
    server.join()


@contextlib.contextmanager
def shared_tensors(fused: bool) -> Maker:
    def make(model: nn.Module) -> Step:
        optimizer = torch.optim.Adam(model.share_memory().parameters(), fused=fused or None)
        for parameter in model.parameters():
            state = {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            optimizer.state[parameter] = {name: tensor.share_memory_() for name, tensor in state.items()}
        return optimizer.step

    yield make


@contextlib.contextmanager
def ours(transport: str, secret: bool = False) -> Maker:
    if secret:
        os.environ["HOGWILD_SECRET"] = secrets.token_hex(32)
    with hogwild.Server(bind="tcp://127.0.0.1:0" if transport == "wire" else None) as server:
        yield (
            lambda model: (
                hogwild.Adam(model, address=server.address, name=secrets.token_hex(4), transport=transport).step
            )
        )


def _elements(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@contextlib.contextmanager
def kernel_floor() -> Maker:
    from bare import bare_kernel

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield lambda model: bare_kernel("Adam", _elements(model), Path(folder), torch.get_num_threads())


@contextlib.contextmanager
def copy_floor() -> Maker:
    yield lambda model: functools.partial(np.copyto, *np.ones((2, _elements(model)), np.float32))


def _echo(listener: socket.socket, size: int) -> None:
    link, buffer = listener.accept()[0], bytearray(size)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while link.recv_into(buffer, size, socket.MSG_WAITALL):
        link.sendall(buffer)


@contextlib.contextmanager
def socket_floor() -> Maker:
    def make(model: nn.Module) -> Step:
        buffer = bytearray(4 * _elements(model))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            multiprocessing.get_context("fork").Process(target=_echo, args=(listener, len(buffer)), daemon=True).start()
            link = socket.create_connection(listener.getsockname())
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return lambda: (link.sendall(buffer), link.recv_into(buffer, len(buffer), socket.MSG_WAITALL))

    yield make


def _zmq_echo(address: str) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(address)
    while True:
        router.send_multipart(router.recv_multipart())


@contextlib.contextmanager
def header_floor() -> Maker:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/socket"
        multiprocessing.get_context("fork").Process(target=_zmq_echo, args=(address,), daemon=True).start()
        dealer = zmq.Context().socket(zmq.DEALER)
        dealer.connect(address)
        yield lambda _: lambda: (dealer.send(bytes(300)), dealer.recv())


CONTENDERS = {
    "Ray actor": ray_actor,
    "torch RPC": functools.partial(torch_rpc, False),
    "default": functools.partial(ours, "auto"),
    "shm": functools.partial(ours, "shm"),
    "torch RPC, TCP only": functools.partial(torch_rpc, True),
    "wire": functools.partial(ours, "wire"),
    "wire, secret on": functools.partial(ours, "wire", secret=True),
    "shared tensors, default Adam": functools.partial(shared_tensors, False),
    "shared tensors, fused Adam": functools.partial(shared_tensors, True),
    "direct": functools.partial(ours, "direct"),
    "floor: bare kernel": kernel_floor,
    "floor: memory copy": copy_floor,
    "floor: raw socket echo": socket_floor,
    "floor: libzmq header echo": header_floor,
}
