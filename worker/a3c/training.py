"""One A3C worker: play a few steps, compute one gradient, push it, and go on with the shared weights."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.worker.a3c.agent import Agent
from hogwild.worker.a3c.environments import make_envs
from hogwild.worker.a3c.rollouts import Player, Rollout, advantages, discounted_so_far
from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.a3c.tally import Tally
from hogwild.worker.optim import algorithms

# A step that writes the statistics does not read them, so most steps must leave them alone.
_UPDATES_BETWEEN_STATISTICS = 4


def work(settings: Settings, address: str | None = None) -> None:
    """Train in this process until the run ends, whichever worker ends it."""
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    with contextlib.closing(make_envs(settings, settings.envs)) as envs:
        agent = Agent(envs.single_observation_space, envs.single_action_space, settings)
        with _join(agent, settings, address) as optimizer:
            seed = worker_seed(settings.seed, optimizer.join_number)
            torch.manual_seed(seed)
            _train(Player(envs, agent, seed), optimizer, settings)


def _train(player: Player, optimizer: Any, settings: Settings) -> None:
    agent, tally = player.agent, Tally(optimizer, settings)
    discounted = np.zeros((1, settings.envs), np.float32)
    updates = 0
    while not tally.finished():
        agent.eval()
        rollout = player.play(settings.rollout)
        rewards = rollout.rewards.clip(-1, 1) if settings.clip_rewards else rollout.rewards

        agent.train()
        agent.zero_grad()
        loss, diagnostics = a3c_loss(agent, rollout, rewards, settings)
        loss.backward()
        remaining = max(0.0, 1 - tally.steps / settings.steps) if settings.anneal else 1.0
        optimizer.step(lr=settings.lr * remaining)

        # The statistics have just been read from the server, and the next step sends these changes back.
        discounted = discounted_so_far(rewards, rollout.played, discounted[-1], settings.gamma)
        if updates % _UPDATES_BETWEEN_STATISTICS == 0:
            agent.update_statistics(rollout.observed, torch.from_numpy(discounted[rollout.played]))
        updates += 1
        tally.add(int(rollout.played.sum()), rollout.episodes, diagnostics | {"lr": settings.lr * remaining})


def a3c_loss(
    agent: Agent, rollout: Rollout, rewards: np.ndarray, settings: Settings
) -> tuple[Tensor, dict[str, float]]:
    """The loss of a whole rollout from one batched pass, and figures worth watching."""
    outputs, values = agent(rollout.observed, rollout.first, rollout.memory)
    log_probs, entropies = agent.policy.score(outputs[:-1], torch.from_numpy(rollout.actions))

    if agent.return_moments is not None:
        rewards = agent.return_moments.rescale(torch.from_numpy(rewards)).numpy()
    estimates = values.detach().numpy()
    gains = advantages(rewards, estimates, rollout.terminated, rollout.ended, settings.gamma, settings.gae_lambda)
    targets = torch.from_numpy(gains + estimates[:-1])
    if settings.normalize_advantages and rollout.played.sum() > 1:
        gains = (gains - gains[rollout.played].mean()) / (gains[rollout.played].std() + 1e-8)

    weights = (rollout.played / max(1, rollout.played.sum())).astype(np.float32)  # a mean over played steps
    policy_loss = -(log_probs * torch.from_numpy(weights * gains)).sum()
    value_loss = ((values[:-1] - targets).square() * torch.from_numpy(weights)).sum()
    entropy = (entropies * torch.from_numpy(weights)).sum()
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
    return loss, {"value_loss": value_loss.item(), "entropy": entropy.item()}


def worker_seed(seed: int, joins: int) -> int:
    """Unrelated for each join, so that no two workers or restarts replay the same episodes."""
    return int(np.random.SeedSequence([seed, joins]).generate_state(1)[0] >> 2)  # Atari takes 31 bits


def _join(agent: Agent, settings: Settings, address: str | None) -> Any:
    try:
        return getattr(algorithms, settings.optimizer)(
            agent,
            lr=settings.lr,
            clip_norm=settings.clip_norm or None,
            address=address,
            name=settings.name,
            transport=settings.transport,
            staleness=settings.staleness,
            timeout=settings.timeout,
            **settings.optimizer_args,
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make the {settings.optimizer} optimizer: {error}") from error
