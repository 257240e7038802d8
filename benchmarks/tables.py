"""Tables on the servers, beside FBGEMM's on the CPU and torch's sparse ones. Needs 12 GB of shared memory.

A step is `zero_grad`, the forward pass, a backward pass from a given gradient, and the update. The contenders take
turns, with one thread and with two, on ids that are drawn afresh for each step. Each is shown at its better count.
Arguments name the parts to run; the default is all.
"""

import collections
import contextlib
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from common import duration, print_table
from fbgemm_avx import RowWiseKernel
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor, nn

import hogwild
from hogwild.engine.calls import bags
from hogwild.engine.memory import use_huge_pages
from hogwild.engine.slot import WorkerSlot
from hogwild.worker.client.queries import status
from hogwild.worker.transports.new_ids import NewIdsClient

WIDTH, BAGS, ROUNDS, STEPS = 64, 512, 6, 40
Step = Callable[[Tensor, Tensor], None]  # of this batch's ids and the next one's, each [tables, bags, ids a bag]
NAMES = (f"model-{number}" for number in itertools.count())


def scattered(ids: Tensor) -> Tensor:
    """Distinct numbers as distinct 64-bit ids."""
    return ids * 0x2545F4914F6CDD1D


class Bags(nn.ModuleList):
    def forward(self, ids: Tensor) -> Tensor:
        pooled = [table(own) for table, own in zip(self, ids, strict=True)]
        return torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0]


def stepper(model: Bags, optimizer: torch.optim.Optimizer, prefetch: bool = False) -> Step:
    gradient = torch.randn(BAGS, WIDTH * len(model))

    def step(ids: Tensor, following: Tensor) -> None:
        optimizer.zero_grad()
        model(ids).backward(gradient)
        for table, own in zip(model, following, strict=True) if prefetch else ():
            table.prefetch(own)
        optimizer.step()

    return step


def with_torch(tables: int, rows: int) -> Step:
    model = Bags(nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True) for _ in range(tables))
    return stepper(model, torch.optim.Adagrad(model.parameters()))


def with_fbgemm(tables: int, rows: int, size: int, row_wise: bool) -> Step:
    """It gets huge pages, as hogwild's tables do, and is spared its check of the ids."""
    rule = EmbOptimType.EXACT_ROWWISE_ADAGRAD if row_wise else EmbOptimType.EXACT_ADAGRAD
    specs = [(rows, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU)] * tables
    model = SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=rule, stochastic_rounding=False, bounds_check_mode=BoundsCheckMode.NONE
    )
    for array in (model.weights_host, model.momentum1_host):
        use_huge_pages(array.data_ptr(), array.nbytes)
    offsets, gradient = torch.arange(tables * BAGS + 1) * size, torch.randn(BAGS, WIDTH * tables)
    return lambda ids, _: model(ids.view(-1), offsets).backward(gradient)


def with_row_wise_fbgemm(rows: int, size: int) -> dict[str, Step]:
    """The last is at its best."""
    (step := with_fbgemm(1, rows, size, True))(ids := torch.zeros(1, BAGS, size, dtype=torch.int64), ids)
    if not (kernel := RowWiseKernel()).is_found:
        warnings.warn("FBGEMM's row-wise kernel is not the known one, so it may not be at its best", stacklevel=1)
        return {"FBGEMM": step}

    def encoded(in_avx: bool, ids: Tensor, following: Tensor) -> None:
        kernel.encode(in_avx)
        step(ids, following)

    return {"FBGEMM, as released": partial(encoded, False), "FBGEMM": partial(encoded, True)}


@contextlib.contextmanager
def with_hogwild(
    address: str, tables: int, rows: int, keyed: bool = False, max_rows: int | None = None, prefetch: bool = False,
    **options: object,
) -> Iterator[Step]:  # fmt: skip
    """A keyed table has all of its rows already."""
    make = partial(hogwild.KeyedEmbeddingBag, max_rows=max_rows) if keyed else partial(hogwild.EmbeddingBag, rows)
    model = Bags(make(WIDTH, mode="sum") for _ in range(tables))
    with hogwild.Adagrad(model, address=address, name=next(NAMES), **options) as optimizer:
        for table, ids in itertools.product(model, torch.arange(rows).split(100_000)) if keyed else ():
            table(scattered(ids)[None])
        yield stepper(model, optimizer, prefetch)


def times(contenders: dict[str, Step], draw: Callable[[str], Tensor]) -> dict[str, float]:
    seconds: dict[tuple[str, int], list[float]] = {}
    for _, threads, (name, step) in itertools.product(range(ROUNDS), (1, 2), contenders.items()):
        torch.set_num_threads(threads)
        for number, (ids, following) in enumerate(itertools.pairwise(draw(name) for _ in range(STEPS))):
            start = time.perf_counter()
            step(ids, following)
            if number >= 5:
                seconds.setdefault((name, threads), []).append(time.perf_counter() - start)
    return {name: min(median(seconds[name, threads]) for threads in (1, 2)) for name in contenders}


def drawer(tables: int, rows: int, size: int) -> Callable[[str], Tensor]:
    def draw(name: str) -> Tensor:
        ids = torch.randint(rows, (tables, BAGS, size))
        if "new" in name:
            ids[..., 0] = torch.randint(rows, 1 << 62, (tables, BAGS))
        return scattered(ids) if "keyed" in name else ids

    return draw


def show(title: str, found: dict[str, float], *bases: str) -> None:
    print_table(
        [title, "a step", *(f"÷ {base}" for base in bases)],
        (
            [name, duration(seconds), *(f"{seconds / found[base]:.2f}" for base in bases)]
            for name, seconds in found.items()
        ),
    )


def one_bag(address: str, row_wise: bool) -> None:
    rows = 1_000_000
    kinds = {"hogwild": {}, "keyed": {"keyed": True}, "keyed, with `max_rows`": {"keyed": True, "max_rows": rows}}
    if row_wise:
        kinds |= {"keyed, an id in 8 new": {"keyed": True}}
        kinds |= {f"`{name}`": {"transport": name} for name in ("direct", "shm", "wire")}
    with contextlib.ExitStack() as stack:
        if row_wise:
            contenders = with_row_wise_fbgemm(rows, 8)
        else:
            contenders = {"FBGEMM": with_fbgemm(1, rows, 8, False), "torch": with_torch(1, rows)}
        for name, options in kinds.items():
            contenders[name] = stack.enter_context(with_hogwild(address, 1, rows, row_wise=row_wise, **options))
        found = times(contenders, drawer(1, rows, 8))
    show("row-wise Adagrad" if row_wise else "Adagrad", found, "FBGEMM", "keyed")


def many_tables(address: str) -> None:
    tables, rows = 26, 100_000
    kinds = {"hogwild": {}, "keyed": {"keyed": True}, "`wire`": {"transport": "wire"}}
    kinds["`wire`, with `prefetch`"] = {"transport": "wire", "prefetch": True}
    with contextlib.ExitStack() as stack:
        contenders = {"torch": with_torch(tables, rows), "FBGEMM": with_fbgemm(tables, rows, 1, False)}
        for name, options in kinds.items():
            contenders[name] = stack.enter_context(with_hogwild(address, tables, rows, **options))
        found = times(contenders, drawer(tables, rows, 1))
    print_table(
        ["26 tables", "a step", "torch's time over it"],
        ([name, duration(seconds), f"{found['torch'] / seconds:.2f}"] for name, seconds in found.items()),
    )


def profile(address: str, name: str, tables: int, rows: int, size: int) -> None:
    """Where a keyed step's time goes, on two threads."""
    stages = {
        "finding and pooling rows": (bags, "pool"),
        "waiting for new rows": (NewIdsClient, "ask"),
        "copying gradients from autograd": (bags, "gather"),
        "summing them by id": (bags, "scatter"),
        "the update": (WorkerSlot, "push"),
    }
    steps, draw = list[collections.Counter[str]](), drawer(tables, rows, size)

    def timed(stage: str, function: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **keywords: object) -> object:
            start, result = time.perf_counter(), function(*args, **keywords)
            steps[-1][stage] += time.perf_counter() - start
            return result

        return call

    torch.set_num_threads(2)
    with contextlib.ExitStack() as stack:
        step = timed("all", stack.enter_context(with_hogwild(address, tables, rows, True, row_wise=tables == 1)))
        for stage, (owner, attribute) in stages.items():
            stack.enter_context(mock.patch.object(owner, attribute, timed(stage, getattr(owner, attribute))))
        for _ in range(ROUNDS * STEPS):
            steps.append(spent := collections.Counter[str]())
            step(ids := draw(name), ids)
            spent["Python and torch"] = 2 * spent["all"] - spent.total()
    shown = *stages, "Python and torch", "all"
    print_table([name, "a step"], ([stage, duration(median(each[stage] for each in steps))] for stage in shown))


def growth(address: str, keyed: bool) -> None:
    sizes, contenders, facts = {"2M": 2_000_000, "20M": 20_000_000}, {}, {}
    arena, kind = Path(status(address)["servers"][0]["shared_memory"]), "keyed" if keyed else "fixed"

    def used() -> int:
        return sum(512 * path.stat().st_blocks for path in arena.rglob("*"))

    def draw(name: str) -> Tensor:
        return drawer(1, sizes[name], 8)(kind)

    with contextlib.ExitStack() as stack:
        for name, rows in sizes.items():
            before, start = used(), time.monotonic()
            most = rows if keyed else None
            contenders[name] = stack.enter_context(with_hogwild(address, 1, rows, keyed, most, row_wise=True))
            contenders[name](draw(name), draw(name))
            ready = time.monotonic() - start
            while list(arena.glob("*/init-*")):
                time.sleep(0.01)
            whole = time.monotonic() - start
            facts[name] = duration(ready), duration(whole), f"{(used() - before) / rows - 4 * (WIDTH + 1):.1f}"
        found = times(contenders, draw)
    print_table(
        [kind, "first step done", "all rows there", "bytes a row beyond values and state", "a step", "÷ 2M"],
        ([name, *facts[name], duration(found[name]), f"{found[name] / found['2M']:.2f}"] for name in sizes),
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    parts = (
        (one_bag, True), (one_bag, False), (many_tables,), (profile, "keyed, an id in 8 new", 1, 1_000_000, 8),
        (profile, "26 keyed tables", 26, 100_000, 1), (growth, False), (growth, True),
    )  # fmt: skip
    for part, *arguments in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with hogwild.Server() as server:
                part(server.address, *arguments)
