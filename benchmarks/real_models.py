"""One Adam step of models with buffers, clipping and half precision, beside torch's fused Adam. Part of `make bench`.

Everything has one thread. Where we clip, torch's step includes `clip_grad_norm_`.
"""

import argparse
import functools
import secrets
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from common import duration, print_table, time_steps
from torch import nn

import hogwild

TRANSPORTS = ("auto", "direct", "wire")
STEPS = 60  # a round; the first quarter is warm-up


def convolutions() -> nn.Module:
    """290k parameters in 80 tensors, and 60 buffers."""
    blocks = [(nn.Conv2d(40, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()) for _ in range(20)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def encoder(width: int, dtype: torch.dtype = torch.float32) -> nn.Module:
    """48 tensors: 790k parameters at a width of 128, and 3.2M at 256."""
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers).to(dtype)


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    clip_norm: float | None = None


CASES = {"20 convolutions with BatchNorm": Case(convolutions), "the same, clipped": Case(convolutions, 1.0)}
for _width in (128, 256):
    _half = functools.partial(encoder, _width, torch.bfloat16)
    CASES |= {
        f"encoder of width {_width}, clipped": Case(functools.partial(encoder, _width), 1.0),
        f"encoder of width {_width}, bfloat16": Case(_half),
        f"encoder of width {_width}, bfloat16, clipped": Case(_half, 1.0),
    }


def torch_step(model: nn.Module, clip_norm: float | None) -> Callable[[], object]:
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, fused=True)
    if clip_norm is None:
        return optimizer.step
    return lambda: (nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True), optimizer.step())


def flat_weights(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().float()


def run(case: Case, contender: str, address: str) -> tuple[float, torch.Tensor]:
    """The median step, and the final weights."""
    torch.manual_seed(0)
    model = case.make()
    if contender == "torch":
        seconds = time_steps(model, torch_step(model, case.clip_norm), STEPS)
    else:
        place = {"address": address, "name": secrets.token_hex(4), "transport": contender}
        with hogwild.Adam(model, clip_norm=case.clip_norm, **place) as optimizer:
            seconds = time_steps(model, optimizer.step, STEPS)
    return median(seconds[STEPS // 4 :]), flat_weights(model)


def race(case: Case, contenders: list[str], rounds: int) -> list[str]:
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    weights = {}
    with hogwild.Server(bind="tcp://127.0.0.1:0") as server:
        for number in range(rounds):
            for contender in contenders[:: -1 if number % 2 else 1]:
                seconds, weights[contender] = run(case, contender, server.address)
                times[contender].append(seconds)
    # In bfloat16 torch rounds the weights at every step, and we keep float32 ones.
    halved = next(case.make().parameters()).dtype == torch.bfloat16
    for ours in contenders[1:]:
        torch.testing.assert_close(weights[ours], weights["torch"], rtol=0, atol=0.05 if halved else 2e-5)
    theirs, *others = (median(times[contender]) for contender in contenders)
    return [duration(theirs), *(f"{duration(ours)}, {theirs / ours:.2f}×" for ours in others)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", nargs="+", default=list(TRANSPORTS), choices=TRANSPORTS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [[name, *race(case, ["torch", *args.transports], args.rounds)] for name, case in CASES.items()]
    print_table(["", "torch, fused Adam", *(f"`{name}`" for name in args.transports)], rows)
