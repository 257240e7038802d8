"""A classification task whose workers hold unlike data."""

import copy
from typing import Self

import numpy as np
import torch
from tasks import Classification


class DirichletSplit(Classification):
    """Each class is divided among the workers in shares that are drawn from a Dirichlet distribution."""

    def __init__(self, whole: Classification, concentration: float) -> None:
        vars(self).update(vars(whole))
        self.name, self._concentration = f"{whole.name}, Dirichlet {concentration}", concentration

    def part(self, seed: int, rank: int, workers: int) -> Self:
        images, labels = self._train
        generator, owners = np.random.default_rng(seed), np.zeros(len(labels), np.int64)
        while np.bincount(owners, minlength=workers).min() == 0:  # every worker needs something to train on
            for label in labels.unique():
                members, shares = (labels == label).numpy(), generator.dirichlet([self._concentration] * workers)
                owners[members] = generator.choice(workers, members.sum(), p=shares)
        part, own = copy.copy(self), torch.from_numpy(owners == rank)
        part._train = images[own], labels[own]
        return part
