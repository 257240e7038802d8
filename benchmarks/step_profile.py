"""Where the time of a step goes, with one torch thread. Part of `make bench`."""

import contextlib
import io
import multiprocessing
import socket
import tempfile
import time
from typing import Any

import numpy as np
import torch
from common import duration, make_model, print_table, time_steps

import hogwild
from hogwild.engine.calls import copies, push_copy
from hogwild.engine.slot import WorkerSlot
from hogwild.server.main import serve
from hogwild.server.settings import Settings

STEPS = {"tiny": 2000, "mid": 200, "large": 40}  # the first quarter is warm-up
KERNEL, COPIES = range(2)
spent = multiprocessing.RawArray("d", 2)  # seconds, added to by worker and server


def clock(module: Any, name: str, account: int) -> None:
    function = getattr(module, name)

    def clocked(*args: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **keywords)
        spent[account] += time.perf_counter() - start
        return result

    setattr(module, name, clocked)


def serve_quietly(bind: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        serve(Settings(bind=bind), None)


def profile(address: str, transport: str, size: str) -> list[str]:
    model, readings = make_model(size), []
    with hogwild.Adam(model, address=address, name=f"{transport}-{size}", transport=transport) as optimizer:
        seconds = time_steps(model, lambda: (optimizer.step(), readings.append(spent[:])), STEPS[size])
    parts = np.diff(readings, axis=0)[STEPS[size] // 4 :]
    totals = np.array(seconds[-len(parts) :])
    shares = np.median(np.column_stack([parts, totals - parts.sum(axis=1)]) / totals[:, None], axis=0)
    return [f"`{transport}`, {size}", duration(np.median(totals)), *(f"{share:.0%}" for share in shares)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    clock(WorkerSlot, "push", KERNEL)
    clock(push_copy, "copy_push", COPIES)
    for name in ("write_request", "read_reply", "copy_to_bases"):
        clock(copies, name, COPIES)
    with contextlib.ExitStack() as cleanup:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            tcp = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        ipc = f"ipc://{cleanup.enter_context(tempfile.TemporaryDirectory())}/socket"
        for bind in (tcp, ipc):
            server = multiprocessing.get_context("fork").Process(target=serve_quietly, args=(bind,))
            server.start()
            cleanup.callback(server.join)
            cleanup.callback(server.terminate)
        addresses = {"journaled": ipc, "direct": ipc, "shm": ipc, "wire": tcp}
        rows = [profile(address, transport, size) for transport, address in addresses.items() for size in STEPS]
    print_table(["", "a step", "kernel", "copies", "Python, sockets and waking up"], rows)
