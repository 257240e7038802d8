"""What the benchmark of local steps and its tuning share: the example's GPT, the budget and the settings."""

import sys
from typing import NamedTuple

import torch
from common import ROOT
from torch import Tensor
from torch.nn.utils import parameters_to_vector

sys.path.append(str(ROOT / "examples"))

from gpt import GPT, Text, adamw

WORKERS, EVERY = 4, 25
GRADIENTS = 6400  # in a run, by all workers together
SLOWER = 4  # times as long, for a step of the slow worker


class Settings(NamedTuple):
    lr: float  # AdamW's. It is constant, so that a run may be compared with another at any point
    outer_lr: float = 1.0
    outer_momentum: float = 0.0


class Learner:
    """One worker's model, optimizer and batches. With the same seed and rank, every method gets the same ones."""

    def __init__(self, text: Text, lr: float, seed: int, rank: int) -> None:
        torch.manual_seed(seed)
        self.model = GPT(text.characters)
        self.optimizer = adamw(self.model, lr)
        self._text, self._batches = text, torch.Generator().manual_seed(1000 * (seed + 1) + rank)

    def batch(self) -> Tensor:
        return self._text.batch(self._batches)


@torch.no_grad()
def weights_of(model: GPT) -> Tensor:
    return parameters_to_vector(model.parameters())


@torch.no_grad()
def load(model: GPT, weights: Tensor) -> None:
    parameters = list(model.parameters())
    for parameter, values in zip(parameters, weights.split([each.numel() for each in parameters]), strict=True):
        parameter.copy_(values.view_as(parameter))


@torch.no_grad()
def held_out_loss(text: Text, weights: Tensor) -> float:
    load(model := GPT(text.characters), weights)
    parts = text.held_out.split(32)  # which stay in the cache
    return sum(float(model(part)) * len(part) for part in parts) / len(text.held_out)
