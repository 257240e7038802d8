"""Distributions over actions. Each draws in numpy, which is quicker at this size, and scores in torch."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from hogwild.worker.a3c.bounds import has_real_bounds
from hogwild.worker.a3c.settings import UNBOUNDED_FROM
from hogwild.worker.a3c.spaces import check_action_space, choice_sizes


class Categorical(nn.Module):
    """One independent choice for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        super().__init__()
        self.space = space
        sizes = choice_sizes(space)
        self.inputs = sum(sizes)
        self.first_outputs = np.zeros(self.inputs)
        self.choices = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

    def draw(
        self, logits: np.ndarray, rng: np.random.Generator | None, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """A sample for each row, or with no `rng` the likeliest action."""
        if rng is not None:
            logits = logits + rng.gumbel(size=logits.shape)  # the largest of these is a sample of the softmax
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        return np.array([logits[:, choice].argmax(1) for choice in self.choices]).T

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        shaped = actions.reshape(len(actions), *(self.space.shape or ()))
        return (shaped + getattr(self.space, "start", 0)).astype(self.space.dtype)

    def score(self, logits: Tensor, actions: Tensor, allowed: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the entropy of the distribution it came from."""
        forbidden = None if allowed is None else torch.from_numpy(~allowed)
        if forbidden is not None:
            logits = logits.masked_fill(forbidden, -math.inf)
        log_probs = torch.cat([logits[..., choice].log_softmax(-1) for choice in self.choices], -1)
        if forbidden is not None:
            log_probs = log_probs.masked_fill(forbidden, 0)  # adds nothing to the entropy, where -inf would add NaN
        columns = actions + torch.tensor([choice.start for choice in self.choices])
        return log_probs.gather(-1, columns).sum(-1), -(log_probs.exp() * log_probs).sum(-1)


class Gaussian(nn.Module):
    """A diagonal normal with a learned spread. Where the space has real bounds, -1 and 1 stand for them."""

    def __init__(self, space: spaces.Box, unbounded_from: float) -> None:
        super().__init__()
        self.space = space
        self.inputs = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.inputs,), -0.5))
        bounded = has_real_bounds(space, unbounded_from)
        low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
        self.centre, self.radius = high / 2 + low / 2, high / 2 - low / 2
        # A mean that strays far past a bound has every sample clipped alike, and so stops learning.
        self.squashed = bounded.ravel()
        # Nor may it start there, as 0 would for a range from 5 upwards.
        self.first_outputs = np.where(bounded, 0, np.clip(0, space.low, space.high)).ravel()

    def draw(
        self, outputs: np.ndarray, rng: np.random.Generator | None, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        means = np.where(self.squashed, np.tanh(outputs), outputs)
        if rng is None:
            return means
        return means + np.exp(self.log_std.detach().numpy()) * rng.standard_normal(means.shape, np.float32)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.radius * actions.reshape(len(actions), *self.space.shape)
        return scaled.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def score(self, outputs: Tensor, actions: Tensor, allowed: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        means = outputs.tanh().where(torch.from_numpy(self.squashed), outputs)
        log_scale = self.log_std.sum() + self.inputs * math.log(2 * math.pi) / 2
        distances = ((actions - means) / self.log_std.exp()).square().sum(-1)
        return -distances / 2 - log_scale, (log_scale + self.inputs / 2).expand(distances.shape)


def policy_for(space: spaces.Space, unbounded_from: float = UNBOUNDED_FROM) -> Categorical | Gaussian:
    check_action_space(space)
    if isinstance(space, spaces.Box):
        return Gaussian(space, unbounded_from)
    return Categorical(space)  # type: ignore[arg-type]
