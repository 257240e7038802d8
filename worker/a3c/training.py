"""One A3C worker: play a few steps, compute one gradient, push it, and go on with the shared weights."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.errors import RejectedError
from hogwild.worker.a3c.agent import Agent
from hogwild.worker.a3c.bounds import warn_of_doubtful_bounds
from hogwild.worker.a3c.environments import make_envs
from hogwild.worker.a3c.rollouts import Player, Rollout, advantages, discounted_so_far
from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.a3c.skips import Skips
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
            optimizer.has_like_data = True  # long episodes could make its gradients look unlike the others'
            seed = worker_seed(settings.seed, optimizer.join_number)
            torch.manual_seed(seed)
            _train(Player(envs, agent, seed, wary=not settings.clip_rewards), optimizer, settings)


def _train(player: Player, optimizer: Any, settings: Settings) -> None:
    agent, tally, skips = player.agent, Tally(optimizer, settings), Skips()
    earlier = tally.earlier_settings or settings
    warn_of_doubtful_bounds(player.envs.single_action_space, settings.unbounded_from, earlier.unbounded_from)
    discounted = np.zeros((1, settings.envs), np.float32)
    updates = 0
    while not tally.finished():
        agent.eval()
        rollout = player.play(settings.rollout)
        rewards, skipped = _rewards_to_learn(rollout, settings, skips)
        discounted = discounted_so_far(rewards, rollout.played, discounted[-1], settings.gamma)
        learned = rollout.played & ~skipped
        figures = {}
        if agent.sees_nothing_in(rollout.observed):
            skips.note_blindness()
        elif skipped.any() and not learned.any():
            skips.note_no_rewards(rollout.rewards[skipped][0])
        else:
            lr = settings.lr * (max(0.0, 1 - tally.steps / settings.steps) if settings.anneal else 1.0)
            bonus = settings.entropy_weight * 0.5 ** (tally.steps / (settings.entropy_half_life or math.inf))
            agent.train()
            agent.zero_grad()
            loss, diagnostics = a3c_loss(agent, rollout, rewards, skipped, settings, bonus)
            loss.backward()
            try:
                optimizer.step(lr=lr)
            except RejectedError as error:
                skips.note_refusal(error)
                player.memory = None  # whatever spoilt the gradient may have reached it too
            else:
                # The statistics have just been read from the server, and the next step sends these changes back.
                if updates % _UPDATES_BETWEEN_STATISTICS == 0:
                    agent.update_statistics(rollout.observed, torch.from_numpy(discounted[learned]))
                updates += 1
                figures = diagnostics | {"lr": lr}
                if learned.any():
                    skips.note_success(rewards, skipped)
        tally.add(int(rollout.played.sum()), rollout.episodes, figures)
    skips.check_at_the_end()


def _rewards_to_learn(rollout: Rollout, settings: Settings, skips: Skips) -> tuple[np.ndarray, np.ndarray]:
    """The rewards, with 0 at the steps that must be skipped, and those steps."""
    rewards, skipped = rollout.rewards, ~rollout.believed
    if settings.clip_rewards:
        rewards, skipped = rewards.clip(-1, 1), np.isnan(rewards)
    if not rollout.believed.all():
        skips.note_rewards(rollout.rewards[skipped], rollout.rewards[~rollout.believed & ~skipped])
        rewards = np.where(skipped, 0, rewards)
    return rewards, skipped


def a3c_loss(
    agent: Agent, rollout: Rollout, rewards: np.ndarray, skipped: np.ndarray, settings: Settings, bonus: float
) -> tuple[Tensor, dict[str, float]]:
    """The loss of a whole rollout from one batched pass, and figures worth watching. `bonus` weights the entropy."""
    outputs, values = agent(rollout.observed, rollout.first, rollout.memory)
    log_probs, entropies = agent.policy.score(outputs[:-1], torch.from_numpy(rollout.actions), rollout.allowed)

    if agent.return_moments is not None:
        rewards = agent.return_moments.rescale(torch.from_numpy(rewards)).numpy()
    estimates = values.detach().numpy()
    gains = advantages(
        rewards, estimates, rollout.terminated, rollout.ended, settings.gamma, settings.gae_lambda, skipped
    )
    targets = torch.from_numpy(gains + estimates[:-1])
    learned = rollout.played & ~skipped
    if settings.normalize_advantages and learned.sum() > 1:
        gains = (gains - gains[learned].mean()) / (gains[learned].std() + 1e-8)

    weights = (learned / max(1, learned.sum())).astype(np.float32)  # a mean over those steps
    policy_loss = -(log_probs * torch.from_numpy(weights * gains)).sum()
    value_loss = ((values[:-1] - targets).square() * torch.from_numpy(weights)).sum()
    entropy = (entropies * torch.from_numpy(weights)).sum()
    loss = policy_loss + settings.value_weight * value_loss - bonus * entropy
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
            reseed=False,
            **settings.optimizer_args,
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make the {settings.optimizer} optimizer: {error}") from error
