"""Workers that share batches, in threads of one process. A step adds to its batch's entries of a ledger."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import Flat, shared_copy

import hogwild


class Clerk:
    def __init__(self, at, entries=200, **options):
        self.model, self.at = Flat(entries), at
        self.optimizer = hogwild.SGD(self.model, lr=1.0, staleness="plain", **at, **options)

    def backward(self, entries):
        (-self.model.w[torch.as_tensor(entries)].sum()).backward()

    def step(self):
        with one_at_a_time:  # two pushes at the same moment can lose an element's update
            self.optimizer.step()
        self.optimizer.zero_grad()

    def enter(self, entries):
        self.backward(entries)
        self.step()

    def ledger(self, count):
        return shared_copy(self.model, self.at).w[:count].tolist()


one_at_a_time = threading.Lock()


def together(script, workers):
    """Calls `script(worker, rank)` in a thread for each. Returns the results."""
    barrier = threading.Barrier(len(workers))

    def run(rank):
        barrier.wait(60)
        return script(workers[rank], rank)

    with ThreadPoolExecutor(len(workers)) as threads:
        return [each.result(120) for each in [threads.submit(run, rank) for rank in range(len(workers))]]
