"""The learning tasks of the staleness benchmark, with hyperparameters that suit one worker.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (2017). Tiny Shakespeare was gathered by Andrej Karpathy, for char-rnn.
"""

import gzip
from pathlib import Path
from typing import Any, Protocol

import digits
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Examples = tuple[Tensor, Tensor]


class Task(Protocol):
    name: str
    measure: str
    sign: int  # 1 if a higher score is better, else -1
    gradients: int  # in a whole run, by all workers together
    rules: dict[str, dict[str, Any]]

    def model(self) -> nn.Module: ...

    def loss(self, model: nn.Module) -> Tensor:
        """On a random batch."""

    def score(self, model: nn.Module) -> float: ...


class Classification:
    measure, sign = "test accuracy, %", 1

    def __init__(
        self, name: str, train: Examples, test: Examples, width: int, gradients: int, sgd_lr: float, adam_lr: float
    ) -> None:
        self.name, self.gradients, self._train, self._test, self._width = name, gradients, train, test, width
        self.rules: dict[str, dict[str, Any]] = {"SGD": {"lr": sgd_lr, "momentum": 0.9}, "Adam": {"lr": adam_lr}}

    def model(self) -> nn.Module:
        inputs, width = self._train[0].shape[1], self._width
        return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 10))

    def loss(self, model: nn.Module) -> Tensor:
        images, labels = self._train
        batch = torch.randint(len(labels), (32,))
        return cross_entropy(model(images[batch]), labels[batch])

    @torch.no_grad()
    def score(self, model: nn.Module) -> float:
        images, labels = self._test
        return 100 * float((model(images).argmax(1) == labels).float().mean())


def small_digits() -> Task:
    return Classification("digits", digits.TRAIN, digits.TEST, 128, 800, 0.05, 0.003)


def fashion_examples(folder: Path) -> tuple[Examples, Examples]:
    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())[header:]), dtype=torch.uint8)

    def part(name: str) -> Examples:
        images, labels = read(f"{name}-images-idx3-ubyte.gz", 16), read(f"{name}-labels-idx1-ubyte.gz", 8)
        return images.view(-1, 784) / 255, labels.long()

    return part("train"), part("t10k")


def fashion(folder: Path) -> Task:
    return Classification("Fashion-MNIST", *fashion_examples(folder), 256, 6000, 0.03, 0.002)


_CONTEXT, _WIDTH = 32, 64


class _Transformer(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(characters, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, characters)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.characters(text) + self.positions.weight
        causal = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, causal, is_causal=True)
        return self.head(self.norm(hidden))


class Shakespeare:
    name, measure, sign, gradients = "Shakespeare", "held-out loss", -1, 3000

    def __init__(self, path: Path) -> None:
        alphabet, text = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
        self._characters, split = len(alphabet), len(text) * 9 // 10
        self._train = text[:split].unfold(0, _CONTEXT + 1, 1)
        self._test = text[split:].unfold(0, _CONTEXT + 1, _CONTEXT + 1)[:1000]
        self.rules: dict[str, dict[str, Any]] = {"Adam": {"lr": 0.004}}

    def model(self) -> nn.Module:
        return _Transformer(self._characters)

    def loss(self, model: nn.Module) -> Tensor:
        return _next_character_loss(model, self._train[torch.randint(len(self._train), (8,))])

    @torch.no_grad()
    def score(self, model: nn.Module) -> float:
        return float(_next_character_loss(model, self._test))


def _next_character_loss(model: nn.Module, passages: Tensor) -> Tensor:
    return cross_entropy(model(passages[:, :-1]).transpose(1, 2), passages[:, 1:])
