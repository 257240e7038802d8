"""A stream of 50 million ids that come and go, with `steps_to_live` and without. Needs 6 GB of shared memory.

Each step has 1,024 bags of 8 ids. Half of the ids are new, and the rest are drawn from the latest million. The two
tables take turns.
"""

import argparse
import contextlib
import time

import torch
from common import duration, print_table

import hogwild
from hogwild.worker.client.queries import status

WIDTH, BAGS, NEW, RECENT = 16, 1024, 4096, 1_000_000
STEPS_TO_LIVE, STEPS_A_TURN, PARTS = 500, 25, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=50_000_000)
    turns = parser.parse_args().ids // (NEW * STEPS_A_TURN * PARTS) + 1
    torch.set_num_threads(1)
    gradient, newest, lines, totals = torch.randn(BAGS, WIDTH), 0, [], {"kept": 0.0, "expiring": 0.0}

    def batch() -> torch.Tensor:
        nonlocal newest
        newest += NEW
        numbers = torch.cat(
            [torch.arange(newest - NEW, newest), torch.randint(max(newest - RECENT, 0), newest, (NEW,))]
        )
        return (numbers * 0x2545F4914F6CDD1D).view(BAGS, -1)

    with contextlib.ExitStack() as stack:
        runs = {}
        for name, life in zip(totals, (None, STEPS_TO_LIVE), strict=True):
            address = stack.enter_context(hogwild.Server()).address
            table = hogwild.KeyedEmbeddingBag(WIDTH, mode="sum", steps_to_live=life, in_state_dict=False)
            runs[name] = table, stack.enter_context(hogwild.Adagrad(table, row_wise=True, address=address)), address
        for _ in range(PARTS):
            seconds = dict.fromkeys(runs, 0.0)
            for _ in range(turns):
                batches = [batch() for _ in range(STEPS_A_TURN)]
                for name, (table, optimizer, _) in runs.items():
                    began = time.perf_counter()
                    for ids in batches:
                        optimizer.zero_grad()
                        table(ids).backward(gradient)
                        optimizer.step()
                    seconds[name] += time.perf_counter() - began
            sizes = [f"{status(address)['models']['default']['bytes'] / 1e6:,.0f} MB" for *_, address in runs.values()]
            step = duration(seconds["kept"] / turns / STEPS_A_TURN)
            lines.append([f"{newest / 1e6:.0f}M", *sizes, step, f"{seconds['expiring'] / seconds['kept']:.2f}"])
            totals = {name: total + seconds[name] for name, total in totals.items()}
    print_table(["ids so far", "memory without", "with", "a step without", "with, over that"], lines)
    print(f"over the whole stream: {totals['expiring'] / totals['kept']:.2f}")


if __name__ == "__main__":
    main()
