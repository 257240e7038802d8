"""Kills and pauses a server and its workers and cuts their links, then checks every push. `make soak`, as root.

Each worker takes 1 a push from a tensor of its own, so races lose nothing, and it checks after every step that
each element has moved by exactly 1. All of them also race on one tensor, which must stay in range.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from hosts import network
from support import ServerProcess, cli, resident_bytes

import hogwild

TRANSPORTS = ("wire", "wire", "shm", "direct", "journaled")
ELEMENTS = 100_000


def work(rank, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("error")  # any word of a lost push is a failure
    model = torch.nn.ParameterList([torch.zeros(ELEMENTS, dtype=torch.float64) for _ in range(len(TRANSPORTS) + 1)])
    mine, contested, log = model[rank], model[-1], folder / f"acknowledged-{rank}"
    optimizer = hogwild.SGD(model, lr=1, staleness="plain", transport=TRANSPORTS[rank], timeout=180)
    with optimizer, open(log, "ab", 0) as file:
        mine.grad, contested.grad = torch.ones_like(mine), torch.ones_like(contested)
        optimizer.step()  # by the end of this, anything that a killed predecessor had sent has landed
        file.write(b".")
        time.sleep(1)
        optimizer.pull()
        while not (folder / "finish").exists():
            before = mine.detach().clone()
            optimizer.step()
            file.write(b".")
            if not torch.equal(mine, before - 1):
                raise SystemExit(f"worker {rank}: a step moved its weights by {(mine - before).unique().tolist()}")
            time.sleep(0.05)


def soak(minutes, folder, hosts):
    address, chance, faults = f"tcp://{hosts[0].ip}:5555", random.Random(0), collections.Counter()
    server = ServerProcess(
        "--checkpoint-every", 20, "--lease", 8, directory=folder / "run", bind=address, prefix=hosts[0].prefix
    )
    worker_kills = [0] * len(TRANSPORTS)

    def start(rank):
        host = hosts[rank + 1] if TRANSPORTS[rank] == "wire" else hosts[0]
        command = [*host.prefix, sys.executable, __file__, "--rank", str(rank), "--folder", folder]
        return subprocess.Popen(command, env=os.environ | {"HOGWILD_ADDRESS": address})

    def pause(process):
        process.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(0.1, 12))
        process.send_signal(signal.SIGCONT)

    workers = []
    try:
        server.start()
        workers += [start(rank) for rank in range(len(TRANSPORTS))]
        end, most_memory = time.monotonic() + 60 * minutes, 0
        while time.monotonic() < end:
            time.sleep(chance.uniform(0.5, 4))
            assert [process.poll() for process in (server.process, *workers)] == [None] * 6, server.log[-2000:]
            most_memory = max(most_memory, resident_bytes(server.process.pid, "RssAnon"))
            kinds = ["kill server"] * 3 + ["stop server", "pause server", "kill worker", "pause worker", "cut link"]
            faults[fault := chance.choice(kinds)] += 1
            rank = chance.randrange(len(workers))
            if fault == "kill server":
                server.kill()
                server.start()
            elif fault == "stop server":
                assert server.stop() == 0
                server.start()
            elif fault == "kill worker":
                workers[rank].kill()
                workers[rank].wait(30)
                workers[rank] = start(rank)
                worker_kills[rank] += 1
            elif fault == "cut link":
                (host := chance.choice(hosts)).set_link(up=False)
                time.sleep(chance.uniform(0.1, 15))
                host.set_link(up=True)
            else:
                pause(server.process if fault == "pause server" else workers[rank])
        (folder / "finish").touch()
        assert [worker.wait(240) for worker in workers] == [0] * len(workers)
        assert server.stop() == 0
        assert "Traceback" not in server.log, server.log
        repaired = sum("repaired blocks: 0" not in line for line in server.log.splitlines() if "reattached" in line)
    finally:
        for worker in workers:
            worker.kill()
        server.discard()

    assert cli("export", folder / "run", folder / "model.pt").returncode == 0
    *own, contested = (-weights for weights in torch.load(folder / "model.pt").values())
    for rank, applied in enumerate(own):
        acknowledged, least, most = (
            (folder / f"acknowledged-{rank}").stat().st_size,
            int(applied.min()),
            int(applied.max()),
        )
        print(f"worker {rank} ({TRANSPORTS[rank]}), killed {worker_kills[rank]} times: {acknowledged} pushes", end=" ")
        print(f"acknowledged, {least} to {most} applied")
        assert 0 < acknowledged <= least <= most <= acknowledged + worker_kills[rank]  # each kill leaves one in doubt
    assert 0 < contested.min() <= contested.max() <= sum(applied.max() for applied in own) + sum(worker_kills)
    assert not os.listdir(os.environ["HOGWILD_SHM_DIR"])
    print(f"passed: {dict(faults)}; {repaired} restarts repaired a block; server heap at most {most_memory >> 20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.rank is not None:
        work(args.rank, args.folder)
    else:
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
            network(3) as hosts,
        ):
            os.environ |= {"HOGWILD_SECRET": cli("keygen").stdout.strip(), "HOGWILD_SHM_DIR": memory}
            soak(args.minutes, Path(folder), hosts)
