"""How long a first start compiles, and how soon a killed server applies a push again. Part of `make bench`."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch
from common import duration, make_model, print_table, serving

import hogwild

SCRIPT = """if True:
    import time, hogwild, torch
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    began = time.monotonic()
    with hogwild.Server() as server, hogwild.Adam(model, address=server.address, {}) as optimizer:
        optimizer.step()
        print(time.monotonic() - began)
"""


def first_start(keywords: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", SCRIPT.format(keywords)], os.environ | {"NUMBA_CACHE_DIR": cache}
        runs = [subprocess.run(command, env=environment, capture_output=True, check=True) for _ in range(2)]
    return [f"`{keywords}`" if keywords else "none", *(duration(float(run.stdout)) for run in runs)]


def restart(label: str, table_rows: int) -> list[str]:
    model = torch.nn.Sequential(make_model("tiny"), hogwild.Embedding(table_rows, 1000, std=0))
    for parameter in model[0].parameters():
        parameter.grad = torch.ones_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        flags, seconds = ("--bind", f"ipc://{folder}/socket", "--dir", folder, "--scratch", folder), []
        for attempt in range(8):
            began = time.monotonic()
            with serving(*flags, "--checkpoint-every", 0) as (address, server):
                if not attempt:
                    optimizer = hogwild.Adam(model, address=address, transport="wire")
                optimizer.step()
                seconds.append(time.monotonic() - began)
                assert optimizer.version == attempt + 1
                optimizer.close() if attempt == 7 else server.kill()
    return [label, duration(median(seconds[1:])), duration(max(seconds[1:]))]


if __name__ == "__main__":
    cases = "", 'staleness="plain"', 'transport="wire"'
    print_table(["keywords", "to the first step, with nothing compiled", "from then on"], map(first_start, cases))
    print_table(
        ["parameters", "from the restart to the next step, median", "slowest"],
        [restart("17k", 1), restart("250M", 250_000)],
    )
