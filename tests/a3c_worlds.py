"""Tiny environments whose best return is known, and a network of a user's own."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn


def _picture(cue, shape):
    picture = np.zeros(shape, np.uint8)
    picture[: shape[0] // 2] = 255 * cue
    return picture


# a space, and how it shows a cue of 0 or 1
OBSERVATIONS = {
    "vector": (spaces.Box(0, 2000, (2,)), lambda cue: np.array([1000 + cue, 7], np.float32)),
    "discrete": (spaces.Discrete(2, start=5), lambda cue: 5 + cue),
    "image": (spaces.Box(0, 255, (16, 14, 3), np.uint8), lambda cue: _picture(cue, (16, 14, 3))),
    "dict": (
        spaces.Dict(
            noise=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
            view=spaces.Box(0, 255, (6, 6), np.uint8),
        ),
        lambda cue: {"noise": (np.array([1, 2]), np.array([0, 1], np.int8)), "view": _picture(cue, (6, 6))},
    ),
    "text": (spaces.Dict(mission=spaces.Text(4)), lambda cue: {"mission": "go"}),
}

# a space, and whether an action answers the cue
ACTIONS = {
    "discrete": (spaces.Discrete(2, start=-1), lambda action, cue: action == cue - 1),
    "multi": (spaces.MultiDiscrete([2, 3]), lambda action, cue: list(action) == [cue, 2 * cue]),
    "binary": (spaces.MultiBinary(2), lambda action, cue: list(action) == [cue, 1 - cue]),
    "box": (spaces.Box(10, 30, (1,)), lambda action, cue: (action[0] > 20) == cue),
    "tuple": (spaces.Tuple([spaces.Discrete(2)]), None),
}


class Cue(gym.Env):
    """Shows a cue, hides it for `delay` steps, then pays 1 for the matching action. Guessing earns 0.5 at most."""

    def __init__(self, observe="vector", act="discrete", delay=0):
        self.observation_space, self.show = OBSERVATIONS[observe]
        self.action_space, self.answers = ACTIONS[act]
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.show(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        over = self.time > self.delay
        return self.show(0), float(over and self.answers(action, self.cue)), over, False, {}


class Treadmill(gym.Env):
    """Pays 1 a step for `length` steps, and then is either cut short or really over."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, length, truncate):
        self.length, self.truncate = length, truncate

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return 0, 1.0, over and not self.truncate, over and self.truncate, {}


class SeedLog(Cue):
    seeds: ClassVar[list[int]] = []

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seeds.append(seed)
        return super().reset(seed=seed)


class Faulty(gym.Env):
    """Four steps, each worth 1 for matching a cue. Every `period` steps from `start`, a fault replaces a number."""

    observation_space = spaces.Dict(sensors=spaces.Box(-np.finfo(float).max, np.finfo(float).max, (2,), np.float64))
    action_space = spaces.Discrete(2)

    def __init__(self, reward=None, reading=None, start=0, period=10**9, offset=500, blind=False, prize=1.0):
        self.faults = [None if fault is None else float(fault) for fault in (reward, reading)]  # given as text
        self.start, self.period, self.offset, self.blind, self.prize = start, period, offset, blind, prize
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.unless_faulty(self.prize * (action == self.cue), self.faults[0])
        self.time, self.steps = self.time + 1, self.steps + 1
        return self.observe(), reward, self.time == 4, False, {}

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        reading = self.unless_faulty(0.0, self.faults[1])
        return {"sensors": np.array([reading if self.blind else self.offset + self.cue, reading])}

    def unless_faulty(self, value, fault):
        due = self.steps >= self.start and (self.steps - self.start) % self.period == 0
        return fault if due and fault is not None else value


class Doors(gym.Env):
    """Locks one door of three at random, says which only in the mask, and fails if that one is tried."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, self.lock()

    def step(self, action):
        assert self.open[action + 1]
        self.time += 1
        over = self.time == 3
        return 0, float(action), over, False, {"action_mask": np.zeros(3)} if over else self.lock()

    def lock(self):
        self.open = np.arange(3) != self.np_random.integers(4)
        spelling = (np.array, np.int8, list, tuple)[self.np_random.integers(4)]
        return {} if self.open.all() else {"action_mask": spelling(self.open)}


class Narrow(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(shape[0], 11), nn.Tanh())


gym.register("Cue-v0", entry_point=Cue)
