"""Handwritten digits, and the classifier that the slow-link benchmark trains on them.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998): 1,797 images of 8 × 8.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

_images, _labels = load_digits(return_X_y=True)
_IMAGES, _LABELS = torch.tensor(_images, dtype=torch.float32) / 16, torch.tensor(_labels)
_IS_TEST = torch.arange(len(_LABELS)) % 5 == 0
TRAIN, TEST = (_IMAGES[~_IS_TEST], _LABELS[~_IS_TEST]), (_IMAGES[_IS_TEST], _LABELS[_IS_TEST])


def classifier(width: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def backward(model: nn.Module) -> None:
    images, labels = TRAIN
    batch = torch.randint(len(labels), (32,))
    model.zero_grad()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()


def accuracy(model: nn.Module) -> float:
    images, labels = TEST
    return (model(images).argmax(dim=1) == labels).float().mean().item()
