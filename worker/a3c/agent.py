"""The model that workers share: normalisation, a network, an optional LSTM, a policy and a value."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from hogwild.worker.a3c.networks import initialized, make_network
from hogwild.worker.a3c.normalization import RunningMoments, SensorMoments, without_faults
from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.policies import policy_for
from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.a3c.spaces import LARGEST, Part, observation_parts

_LARGEST_RAW = 1e6

Memory = tuple[Tensor, Tensor] | None
"""The LSTM's state. None is a blank one, and all that an agent with no LSTM ever has."""


class Agent(nn.Module):
    def __init__(self, observations: spaces.Space, actions: spaces.Space, settings: Settings) -> None:
        super().__init__()
        self.parts = list(observation_parts(observations))
        self._notices = Notices()
        self.named_parts = isinstance(observations, spaces.Dict | spaces.Tuple)
        self.observation_moments = nn.ModuleList(_moments_for(part, settings) for part in self.parts)
        self.return_moments = RunningMoments((1,)) if settings.normalize_rewards else None

        shape = self._packed([part.shape for part in self.parts])
        self.network = make_network(shape, settings)
        # A small actor learns sooner when the critic's gradients leave it alone. Larger networks are shared.
        shared = settings.network or settings.lstm or any(part.image_axes for part in self.parts)
        self.critic_network = None if shared else make_network(shape, settings)
        width = self._count_features()
        self.lstm = nn.LSTMCell(width, settings.hidden) if settings.lstm else None
        width = settings.hidden if settings.lstm else width

        self.policy = policy_for(actions, settings.unbounded_from)
        self.actor = initialized(nn.Linear(width, self.policy.inputs), gain=0.01)  # starts near uniform
        self.actor.bias.data.copy_(torch.from_numpy(self.policy.first_outputs))
        self.critic = initialized(nn.Linear(width, 1), gain=1.0)

    def read(self, observations: Any) -> list[Tensor]:
        """A batch from the environments, as one tensor for each part of the observation."""
        return [torch.from_numpy(part.read(observations)) for part in self.parts]

    def sees_nothing_in(self, observed: list[Tensor]) -> bool:
        return all(part.has_had_faults for part in self.parts) and not any((x.abs() < LARGEST).any() for x in observed)

    @torch.no_grad()
    def act(
        self,
        observed: list[Tensor],
        first: np.ndarray,
        memory: Memory,
        rng: np.random.Generator | None,
        allowed: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Memory]:
        """One action for each environment. `first` marks those at the start of an episode."""
        features = self.network(self._inputs(observed))
        if self.lstm is not None:
            memory = self._remember(features, first, memory)
            features = memory[0]
        return self.policy.draw(self.actor(features).numpy(), rng, allowed), memory

    def forward(self, observed: list[Tensor], first: np.ndarray, memory: Memory) -> tuple[Tensor, Tensor]:
        """The policy's inputs and the values, for observations laid out as [time, environment, ...]."""
        inputs = self._inputs([part.flatten(0, 1) for part in observed])
        features = self.network(inputs).unflatten(0, first.shape)
        if self.lstm is not None:
            outputs = []
            for now, first_now in zip(features, first, strict=True):
                memory = self._remember(now, first_now, memory)
                outputs.append(memory[0])
            features = torch.stack(outputs)
        critic_features = features if self.critic_network is None else self.critic_network(inputs)
        return self.actor(features), self.critic(critic_features).view(first.shape)

    def update_statistics(self, observed: list[Tensor], discounted_returns: Tensor) -> None:
        for part, moments, values in zip(self.parts, self.observation_moments, observed, strict=True):
            if isinstance(moments, RunningMoments):
                moments.update(values.flatten(0, 1))
            elif not part.is_bytes and (large := values[values.abs() > _LARGEST_RAW].abs()).lt(LARGEST).any():
                self._notices.once(
                    "raw",
                    f"{part.label} held a value of size {large.min():.3g}, which swamps the rest. "
                    "Rescale that sensor, or leave --normalize-observations on",
                )
        if self.return_moments is not None:
            self.return_moments.update(discounted_returns.reshape(-1, 1))

    def _inputs(self, observed: list[Tensor]) -> Any:
        inputs = []
        for part, moments, values in zip(self.parts, self.observation_moments, observed, strict=True):
            if isinstance(moments, RunningMoments):
                inputs.append(moments.standardize(values))
            else:
                inputs.append(without_faults(values) if part.has_had_faults else values)
        return self._packed(inputs)

    def _packed(self, values: list[Any]) -> Any:
        if not self.named_parts:
            return values[0]
        return {part.name: value for part, value in zip(self.parts, values, strict=True)}

    def _remember(self, features: Tensor, first: np.ndarray, memory: Memory) -> tuple[Tensor, Tensor]:
        assert self.lstm is not None
        if memory is not None and first.any():
            fresh = torch.from_numpy(first)[:, None]
            memory = (memory[0].masked_fill(fresh, 0), memory[1].masked_fill(fresh, 0))  # times 0, a NaN would stay
        return self.lstm(features, memory)

    @torch.no_grad()
    def _count_features(self) -> int:
        features = self.network.eval()(self._packed([torch.zeros(2, *part.shape) for part in self.parts]))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise UsageError(f"the network must return one tensor of [batch, features]; a batch of 2 gave {found}")
        return features.shape[1]


def _moments_for(part: Part, settings: Settings) -> nn.Module:
    if part.categorical or not settings.normalize_observations:
        return nn.Identity()
    return SensorMoments(part)
