"""Kills, pauses and signals servers and workers in a seeded order, and checks every element against a ledger.

Eight workers train two models, one of them over two shards, on every transport. Each adds 1 a push to a *lane* of its
own: a dense tensor, and rows that alternate with the other lanes' in two tables. So races lose nothing, and each
element must equal its lane's count of acknowledged pushes. A worker checks that after every step.

Before each push a worker also decays another tensor of its lane by hand. The server adds that edit to the weights, so
they differ from the worker's own unless it was applied exactly once.

A reader of each model refreshes all the while. After each fault, a lane that it serves must lie between the ledger's
counts from before and after a refresh. In the end it must equal the export.

A killed worker leaves one push in doubt. Its successor takes another lane, and whoever next has that lane settles it.
"""

import argparse
import collections
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from faults import pause_server_in_an_edit, pause_server_in_any_block, repaired_blocks, stop_in_a_block
from support import ServerProcess, exported, free_port, wait_until

import hogwild

TRANSPORTS = "wire", "shm", "direct", "journaled"
WORKERS = [(name, transport) for name in ("whole", "sharded") for transport in TRANSPORTS]
TURNS = 3  # lanes for each worker
LANES, ELEMENTS, ROWS, WIDTH = len(TRANSPORTS) * TURNS, 30_001, 4000, 24
KEYED_ROWS, KEYED_WIDTH = 1000, 32  # rows of whole cache lines have a loop of their own
DECAYED = 10_001
processes = multiprocessing.get_context("forkserver")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.ParameterList(torch.zeros(ELEMENTS) for _ in range(LANES))
        self.decayed = torch.nn.ParameterList(torch.linspace(1, 2, DECAYED) for _ in range(LANES))
        self.table = hogwild.Embedding(LANES * ROWS, WIDTH, std=0.0)
        self.keyed = hogwild.KeyedEmbeddingBag(KEYED_WIDTH, std=0.0)


def lane_of(model, lane):
    ids = torch.arange(lane, LANES * ROWS, LANES)
    with torch.no_grad():
        return model.dense[lane].detach(), model.table(ids), model.keyed(ids[:KEYED_ROWS, None] << 40)


def work(name, transport, address, lane, ledger, finish):
    """`ledger` holds the lane's acknowledged pushes, whether one more is in doubt, and a sign of life."""
    torch.set_num_threads(1)
    logging.getLogger("hogwild").addFilter(lambda record: "resuming" not in record.msg)
    warnings.simplefilter("error")  # any word of a lost push is a failure
    model, ids, interruptible = Model(), torch.arange(lane, LANES * ROWS, LANES), []

    def add(dense, rows, bags):
        optimizer.zero_grad()
        model.keyed(ids[:KEYED_ROWS, None] << 40).backward(-bags)
        model.dense[lane].grad, model.decayed[lane].grad = -dense, torch.zeros(DECAYED)
        model.table.weight.grad = torch.sparse_coo_tensor(
            ids[None], -rows, model.table.weight.shape, is_coalesced=True, check_invariants=False
        )
        interruptible.append(True)
        optimizer.step()
        interruptible.clear()

    def check(allowed):
        found = {bound.item() for each in lane_of(model, lane) for bound in each.aminmax()}
        assert found <= set(allowed), f"lane {lane} of {name}, over {transport}, holds {found}, not {allowed}"
        return found

    def decay():
        weights = model.decayed[lane].data
        return weights.mul_(0.995 if weights[0] > 0.5 else 2).clone()

    def interrupt(*_):
        if interruptible:
            interruptible.clear()
            raise KeyboardInterrupt

    def report(*_):
        optimizer.report(signalled=1)
        optimizer.checkpoint()

    at = {"address": address, "name": name, "transport": transport, "timeout": 120}
    with hogwild.SGD(model, lr=1, staleness="plain", **at) as optimizer:
        found = check([ledger[0], ledger[0] + ledger[1]])
        assert len(found) == 1 or (name, transport) != ("whole", "journaled"), "a dead worker's push is not whole"
        ledger[1] = 1
        add(*(ledger[0] + 1 - each for each in lane_of(model, lane)))
        ledger[0] += 1
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGUSR1, report)
        ones = [torch.ones_like(each) for each in lane_of(model, lane)]
        while not finish.value:
            decayed, interrupted = decay(), False
            try:
                add(*ones)
                ledger[0] += 1
            except KeyboardInterrupt:  # that push is applied everywhere or nowhere
                interrupted = True
                optimizer.pull()
                (ledger[0],) = map(int, check([ledger[0], ledger[0] + 1]))
            check([ledger[0]])
            ratios = (model.decayed[lane].data / decayed).aminmax()
            assert model.decayed[lane].equal(decayed), f"lane {lane} of {name}, {transport}, {interrupted=}: {ratios}"
            ledger[2] += 1
        ledger[1] = 0


class Worker:
    def __init__(self, number, addresses, finish):
        self.name, self.transport = WORKERS[number]
        self.address, self.finish = ",".join(addresses[: 1 + (self.name == "sharded")]), finish
        self.ledgers = {number % len(TRANSPORTS) * TURNS + turn: processes.RawArray("q", 3) for turn in range(TURNS)}
        self.turns = collections.deque(self.ledgers)
        self.start()

    def start(self):
        self.turns.rotate()
        self.ledger = self.ledgers[self.turns[0]]
        arguments = self.name, self.transport, self.address, self.turns[0], self.ledger, self.finish
        self.process = processes.Process(target=work, args=arguments, daemon=True)
        self.process.start()


class Cluster:
    def __init__(self, folder, seed):
        self.chance, self.finish, self.served = random.Random(seed), processes.RawValue("b"), []
        folders = (folder / f"shard-{number}" for number in range(2))
        self.servers = [ServerProcess("--threads", 4, directory=each, automatic=True).start() for each in folders]
        addresses = [server.address for server in self.servers]
        self.workers = [Worker(number, addresses, self.finish) for number in range(len(WORKERS))]
        self.readers = {
            worker.name: hogwild.Reader(Model(), worker.address, worker.name, every=0.5, timeout=180)
            for worker in self.workers[:: len(TRANSPORTS)]
        }

    def check_readers(self):
        before = [{lane: ledger[0] for lane, ledger in worker.ledgers.items()} for worker in self.workers]
        for reader in self.readers.values():
            reader.refresh()
        for worker, counts in zip(self.workers, before, strict=True):
            with self.readers[worker.name].model() as model:
                for lane, least in counts.items():
                    found = {bound.item() for each in lane_of(model, lane) for bound in each.aminmax()}
                    most = worker.ledgers[lane][0] + 1
                    assert least <= min(found) <= max(found) <= most, f"{worker.name}, {lane}: {found}, {least}, {most}"

    def wait_for_steps(self):
        for worker in self.workers:
            before = worker.ledger[2]
            wait_until(lambda: worker.ledger[2] > before or not worker.process.is_alive(), 180)  # noqa: B023
            assert worker.process.is_alive(), f"a worker failed; the first server said:\n{self.servers[0].log[-2000:]}"

    def kill_a_server(self):
        """Mostly while it is in the middle of a block or an edit, which chance alone would seldom hit."""
        server = self.chance.choice(self.servers)
        if aim := self.chance.choice([*[pause_server_in_any_block] * 2, pause_server_in_an_edit, None]):
            aim(server, 0.3)
        server.kill()
        return server

    def aim_at(self, worker):
        if getattr(worker, "transport", "") == "journaled" and all(
            each.process.poll() is None for each in self.servers
        ):
            stop_in_a_block(self.servers[0], worker.process.pid, 0.5)

    # The faults. Each returns how many processes it killed.

    def kill_server(self):
        """Again and again at times, so that a kill may land in a retry."""
        for _ in range(times := self.chance.choice([1, 1, 2, 3])):
            server = self.kill_a_server()
            server.start()
            time.sleep(self.chance.uniform(0, 0.06))
        return times

    def kill_then_stop_server(self):
        server = self.kill_a_server()
        address, server.address = server.address, f"tcp://127.0.0.1:{free_port()}"  # where no retry can reach it
        assert server.start().stop() == 0
        server.address = address
        server.start()
        return 1

    def stop_server(self):
        server = self.chance.choice(self.servers)
        assert server.stop() == 0
        server.start()
        return 0

    def kill_worker(self):
        """A `journaled` one more often, and in the middle of a block."""
        worker = self.chance.choice([*self.workers, *(each for each in self.workers if each.transport == "journaled")])
        self.aim_at(worker)
        worker.process.kill()
        worker.process.join(30)
        worker.start()
        return 1

    def kill_both(self):
        server = self.kill_a_server()
        self.kill_worker()
        server.start()
        return 2

    def pause(self):
        """Perhaps through a kill of a server."""
        paused = self.chance.choice([*self.servers, *self.workers])
        self.aim_at(paused)
        os.kill(paused.process.pid, signal.SIGSTOP)
        time.sleep(self.chance.uniform(0, 0.5))
        kills = self.kill_server() if paused in self.workers and self.chance.random() < 0.5 else 0
        os.kill(paused.process.pid, signal.SIGCONT)
        return kills

    def signal_workers(self):
        for worker in self.workers:
            os.kill(worker.process.pid, self.chance.choice([signal.SIGINT, signal.SIGINT, signal.SIGUSR1]))
        return 0

    def run(self, wanted):
        kinds = [self.kill_then_stop_server, self.stop_server, self.kill_worker, self.kill_both, self.pause]
        kinds += [self.kill_server] * 3 + [self.signal_workers] * 2
        kills, faults = 0, collections.Counter()
        while kills < wanted:
            for fault in self.chance.sample(kinds, len(kinds)):
                self.wait_for_steps()
                self.check_readers()
                time.sleep(self.chance.uniform(0, 0.02))
                kills += fault()
                faults[fault.__name__] += 1
        self.wait_for_steps()
        self.finish.value = True
        for worker in self.workers:
            worker.process.join(120)
            assert worker.process.exitcode == 0
        for reader in self.readers.values():
            reader.refresh()
            with reader, reader.model() as model:
                self.served.append(model.state_dict())
        for server in self.servers:
            assert server.stop() == 0
            assert "Traceback" not in server.log, server.log
        repaired = sum(map(repaired_blocks, self.servers))
        finished = sum(server.log.count("finished the last push") for server in self.servers)
        edits = sum(server.log.count("finished a publish or an edit") for server in self.servers)
        return (
            f"{kills} kills, {repaired} blocks repaired, {edits} edits and {finished} dead workers' pushes finished;"
            f" {dict(faults)}"
        )

    def check_exports(self):
        first, second = (str(server.directory) for server in self.servers)
        saved = {"whole": exported(first, "--name=whole"), "sharded": exported(f"{first},{second}", "--name=sharded")}
        for served, weights in zip(self.served, saved.values(), strict=True):
            assert served.keys() == weights.keys() and all(torch.equal(served[key], weights[key]) for key in served)
        for worker in self.workers:
            for lane, (acknowledged, in_doubt, _) in worker.ledgers.items():
                weights = saved[worker.name]
                keyed = weights["keyed.weight"][(weights["keyed.ids"] >> 40) % LANES == lane]
                assert len(keyed) == KEYED_ROWS or not acknowledged
                for values in (weights[f"dense.{lane}"], weights["table.weight"][lane::LANES], keyed):
                    assert ((acknowledged <= values) & (values <= acknowledged + in_doubt)).all()
        return sum(ledger[0] for worker in self.workers for ledger in worker.ledgers.values())

    def discard(self):
        for worker in self.workers:
            worker.process.kill()
        for server in self.servers:
            server.discard()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--secret", action="store_true", help="use libzmq's sockets")
    args = parser.parse_args()
    processes.set_forkserver_preload(
        ["chaos", "hogwild._cli", "hogwild.server.main", "hogwild.worker.optim.algorithms"]
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ |= {"HOGWILD_SHM_DIR": memory, "PYTHONPATH": os.pathsep.join(sys.path)}
        os.environ |= {"HOGWILD_SECRET": os.urandom(32).hex()} if args.secret else {}
        cluster = Cluster(Path(folder), args.seed)
        try:
            summary = cluster.run(args.kills)
        finally:
            cluster.discard()
        print(f"passed: {cluster.check_exports()} pushes acknowledged, {summary}")
        assert not os.listdir(memory)


if __name__ == "__main__":
    main()
