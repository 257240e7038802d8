"""Playing a batch of environments, and what each step turned out to be worth.

An environment resets on the step after its episode ends. That step is idle: its action is ignored,
and nothing is learned from it. Its observation is the episode's last, so the value that a truncated
episode bootstraps from is simply the next one in the batch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from hogwild.worker.a3c.agent import Agent, Memory
from hogwild.worker.a3c.masks import MaskReader
from hogwild.worker.a3c.rewards import RewardScreen


@dataclass
class Rollout:
    """Arrays are [time, environment, ...]. `observed` and `first` also hold the time after the last step."""

    memory: Memory
    observed: list[Tensor]
    first: np.ndarray
    actions: np.ndarray
    allowed: np.ndarray | None  # by the action masks, if there were any
    rewards: np.ndarray
    believed: np.ndarray  # other rewards count as 0 in `episodes`
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated
    played: np.ndarray  # not idle
    episodes: list[tuple[int, float, int]]  # those that ended: environment, return and length


class Player:
    """Keeps episodes going from one rollout to the next."""

    def __init__(self, envs: VectorEnv, agent: Agent, seed: int, *, greedy: bool = False, wary: bool = False) -> None:
        self.envs, self.agent = envs, agent
        self.rng = None if greedy else np.random.default_rng([seed, 1])  # not the environments' stream
        self._masks, self._screen = MaskReader(envs.single_action_space), RewardScreen(wary=wary)
        self.restart(seed)

    def restart(self, seed: int | None = None) -> None:
        """Begin a new episode in every environment."""
        count = self.envs.num_envs
        observations, info = self.envs.reset(seed=seed)
        self.memory: Memory = None
        self.first, self.idle = np.ones(count, bool), np.zeros(count, bool)
        self.observed, self.allowed = self.agent.read(observations), self._masks.allowed(info, self.idle)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)

    def play(self, length: int) -> Rollout:
        memory, observed, first = self.memory, [self.observed], [self.first]
        steps, masks = [], []
        for _ in range(length):
            actions, self.memory = self.agent.act(self.observed, self.first, self.memory, self.rng, self.allowed)
            observations, rewards, terminated, truncated, info = self.envs.step(self.agent.policy.for_env(actions))
            played = ~self.idle
            ended = (terminated | truncated) & played
            steps.append((actions, np.where(played, rewards, 0), terminated & played, ended, played))
            masks.append(self.allowed)

            self.observed, self.first, self.idle = self.agent.read(observations), self.idle, ended
            self.allowed = self._masks.allowed(info, ended)
            observed.append(self.observed)
            first.append(self.first)
        parts = [torch.stack(part) for part in zip(*observed, strict=True)]
        actions, rewards, terminated, ended, played = map(np.array, zip(*steps, strict=True))
        believed = self._screen.believed(rewards)
        episodes = self._count(np.where(believed, rewards, 0), ended, played)
        return Rollout(
            memory,
            parts,
            np.array(first),
            actions,
            _stacked(masks),
            rewards,
            believed,
            terminated,
            ended,
            played,
            episodes,
        )

    def _count(self, rewards: np.ndarray, ended: np.ndarray, played: np.ndarray) -> list[tuple[int, float, int]]:
        episodes = []
        for t in range(len(rewards)):
            self.returns += rewards[t]
            self.lengths += played[t]
            for index in ended[t].nonzero()[0].tolist():
                episodes.append((index, float(self.returns[index]), int(self.lengths[index])))
                self.returns[index] = self.lengths[index] = 0
        return episodes


def _stacked(masks: list[np.ndarray | None]) -> np.ndarray | None:
    example = next((mask for mask in masks if mask is not None), None)
    return None if example is None else np.array([np.ones_like(example) if mask is None else mask for mask in masks])


def advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    lam: float,
    skipped: np.ndarray | None = None,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al., 2016). `values` has one more row than the rest.

    The steps before a `skipped` one bootstrap from its value, as if the rollout had ended there.
    """
    estimates = rewards + gamma * values[1:] * ~terminated - values[:-1]
    carried = gamma * lam * ~ended
    if skipped is not None:
        estimates[skipped] = carried[skipped] = 0
    for t in reversed(range(len(rewards) - 1)):
        estimates[t] += carried[t] * estimates[t + 1]
    return estimates.astype(np.float32)


def discounted_so_far(rewards: np.ndarray, played: np.ndarray, before: np.ndarray, gamma: float) -> np.ndarray:
    """Each episode's running discounted sum of rewards, whose spread is the scale for rewards."""
    sums = np.empty(rewards.shape, np.float32)
    for t in range(len(rewards)):
        before = sums[t] = (gamma * before + rewards[t]) * played[t]
    return sums
