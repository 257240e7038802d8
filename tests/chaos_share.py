"""Kills and pauses a server and the workers that share its batches, and checks a ledger of the samples.

The job goes from 2 workers to 8 and then to 3, on every transport that has a journal. The ledger is a table with a row
for each sample of each epoch, and a step adds its rate to the rows of its batches. So each row must end at the rate
that one process would have given it.
"""

import argparse
import collections
import contextlib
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
from support import ServerProcess, exported, wait_until
from torch.utils.data import DataLoader

import hogwild

TRANSPORTS = "journaled", "wire", "journaled", "shm"
SAMPLES, BATCH, MOST_EPOCHS = 3000, 3, 400
processes = multiprocessing.get_context("forkserver")


def rate(epoch):
    return 1 + epoch % 4


def work(address, number, steps, last_epoch):
    """Odd workers accumulate two batches by hand."""
    torch.set_num_threads(1)
    logging.getLogger("hogwild").addFilter(lambda record: "resuming" not in record.msg)
    warnings.simplefilter("error", hogwild.HogwildWarning)
    ledger, window = hogwild.Embedding(MOST_EPOCHS * SAMPLES, 16, std=0.0), 1 + number % 2
    at = {"address": address, "transport": TRANSPORTS[number % len(TRANSPORTS)], "timeout": 120}
    with hogwild.SGD(ledger, lr=1, staleness="plain", **at) as optimizer:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        loader = optimizer.share(DataLoader(range(SAMPLES), BATCH, shuffle=True))
        for epoch in range(MOST_EPOCHS):
            if epoch > last_epoch.value:
                break
            for count, samples in enumerate(loader, 1):
                (-ledger(epoch * SAMPLES + samples).sum()).backward()
                time.sleep(0.002)
                if count % window == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    steps.value += 1
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


class Job:
    def __init__(self, folder, seed):
        self.chance, self.last_epoch = random.Random(seed), processes.RawValue("q", MOST_EPOCHS)
        self.server = ServerProcess("--checkpoint-every=3", "--patience=1", directory=folder).start()
        self.steps, self.workers = processes.RawValue("q"), []

    def started(self, number):
        arguments = self.server.address, number, self.steps, self.last_epoch
        (process := processes.Process(target=work, args=arguments, daemon=True)).start()
        return process

    def resize(self, count):
        """Returns how many it killed."""
        self.workers += map(self.started, range(len(self.workers), count))
        gone, self.workers = self.workers[count:], self.workers[:count]
        for worker in gone:
            worker.kill()
        return len(gone)

    def wait_for_steps(self):
        enough = self.steps.value + self.chance.randrange(20, 200)
        wait_until(lambda: self.steps.value > enough or not all(each.is_alive() for each in self.workers), 180)
        assert all(each.is_alive() for each in self.workers), f"a worker failed; the server said:\n{self.server.log}"

    # The faults. Each returns how many processes it killed.

    def kill_worker(self):
        number = self.chance.randrange(len(self.workers))
        self.workers[number].kill()
        self.workers[number].join(30)
        self.workers[number] = self.started(number)
        return 1

    def kill_server(self):
        self.server.kill()
        self.server.start()
        return 1

    def kill_both(self):
        self.server.kill()
        self.kill_worker()
        self.server.start()
        return 2

    def stop_server(self):
        assert self.server.stop() == 0
        self.server.start()
        return 0

    def pause_worker(self):
        """Until the others have gone on to the next epoch without it, or for 4 s."""
        paused, epoch = self.chance.choice(self.workers), self.epoch
        os.kill(paused.pid, signal.SIGSTOP)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.epoch > epoch, 4)
        os.kill(paused.pid, signal.SIGCONT)
        return 0

    @property
    def epoch(self):
        return self.server.model()["progress"]["epoch"]

    def run(self, wanted):
        kinds = [*[self.kill_worker] * 4, *[self.kill_server] * 2, self.kill_both, self.stop_server, self.pause_worker]
        kills, faults = 0, collections.Counter()
        for third, count in enumerate((2, 8, 3), 1):
            kills += self.resize(count)
            while kills < wanted * third / 3:
                self.wait_for_steps()
                kills += (fault := self.chance.choice(kinds))()
                faults[fault.__name__] += 1
        self.last_epoch.value = self.epoch + 2
        for worker in self.workers:
            worker.join(180)
            assert worker.exitcode == 0
        partial = self.server.model()["partial"]
        assert self.server.stop() == 0 and "Traceback" not in self.server.log, self.server.log
        return kills, dict(faults), partial

    def wrong_samples(self):
        rows = exported(self.server.directory)["weight"].view(MOST_EPOCHS, SAMPLES, -1)
        rates = torch.tensor([rate(epoch) * (epoch <= self.last_epoch.value) for epoch in range(MOST_EPOCHS)])
        wrong = (rows != rates[:, None, None]).any(2).nonzero().tolist()
        return {(epoch, sample): rows[epoch, sample, 0].item() for epoch, sample in wrong}

    def discard(self):
        for worker in self.workers:
            worker.kill()
        self.server.discard()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    processes.set_forkserver_preload(
        ["chaos_share", "hogwild._cli", "hogwild.server.main", "hogwild.worker.optim.algorithms"]
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ |= {"HOGWILD_SHM_DIR": memory, "PYTHONPATH": os.pathsep.join(sys.path)}
        job = Job(Path(folder), args.seed)
        try:
            kills, faults, partial = job.run(args.kills)
        finally:
            job.discard()
        wrong = job.wrong_samples()
        # If a server dies in a push, and that push's worker dies too, the part that was applied is applied again.
        assert len(wrong) <= 2 * BATCH * partial, f"by epoch and sample: {wrong}"
        epochs = job.last_epoch.value + 1
        print(f"passed: {epochs} epochs of {SAMPLES} samples, {kills} kills, {partial} partial pushes; {faults}")


if __name__ == "__main__":
    main()
