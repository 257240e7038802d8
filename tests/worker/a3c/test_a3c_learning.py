"""The algorithm: its arithmetic against plain oracles, and learning against a real server."""

import numpy as np
import pytest
import torch
from a3c_worlds import SeedLog
from gymnasium import spaces
from torch import distributions
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hogwild
from hogwild import a3c
from hogwild._saved.export import state_dict
from hogwild._saved.reading import read_model
from hogwild.worker.a3c.agent import Agent
from hogwild.worker.a3c.environments import make_envs
from hogwild.worker.a3c.normalization import RunningMoments
from hogwild.worker.a3c.policies import policy_for
from hogwild.worker.a3c.rollouts import Player, advantages
from hogwild.worker.a3c.settings import OPTIMIZERS, resolve
from hogwild.worker.a3c.training import work
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.slow


def new_agent(settings):
    envs = make_envs(settings, settings.envs)
    return envs, Agent(envs.single_observation_space, envs.single_action_space, settings)


def test_advantages_are_the_weighted_sum_of_td_errors_to_the_episodes_end():
    rng, gamma, lam = np.random.default_rng(0), 0.9, 0.7
    rewards, values = rng.normal(size=(12, 5)), rng.normal(size=(13, 5))
    terminated = rng.random((12, 5)) < 0.15
    ended = terminated | (rng.random((12, 5)) < 0.15)
    expected = np.zeros((12, 5))
    for start, env in np.ndindex(12, 5):
        for t in range(start, 12):
            future = 0 if terminated[t, env] else values[t + 1, env]
            expected[start, env] += (gamma * lam) ** (t - start) * (rewards[t, env] + gamma * future - values[t, env])
            if ended[t, env]:
                break
    np.testing.assert_allclose(advantages(rewards, values, terminated, ended, gamma, lam), expected, atol=1e-5)


def test_running_moments_match_those_of_all_the_data():
    data = torch.from_numpy(np.random.default_rng(0).normal(50, 3, (200, 4)).astype(np.float32))
    moments = RunningMoments((4,))
    for batch in (*data.split([1, 60, 0, 139]), torch.full((2, 4), torch.nan)):
        moments.update(batch)
    torch.testing.assert_close(moments.mean, data.mean(0))
    torch.testing.assert_close(moments.variance, data.var(0, correction=0), rtol=1e-4, atol=0)


def test_categorical_draws_and_scores_agree_with_torch():
    policy, logits = policy_for(spaces.MultiDiscrete([2, 3])), torch.tensor([[0.0, 1, -1, 0, 2]]).repeat(20_000, 1)
    actions = torch.from_numpy(policy.draw(logits.numpy(), np.random.default_rng(0)))
    first, second = (distributions.Categorical(logits=part) for part in logits.split([2, 3], 1))
    torch.testing.assert_close(actions[:, 1].bincount() / 20_000, second.probs[0], atol=0.01, rtol=0)
    expected = first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1]), first.entropy() + second.entropy()
    torch.testing.assert_close(policy.score(logits, actions), expected)


def test_gaussian_draws_and_scores_agree_with_torch():
    policy = policy_for(spaces.Box(np.float32([-1, -np.inf]), np.float32([1, np.inf])))
    outputs = torch.tensor([[1.5, -2.0]]).repeat(20_000, 1)
    policy.log_std.data = torch.tensor([-1.0, 0.5])
    actions = torch.from_numpy(policy.draw(outputs.numpy(), np.random.default_rng(0)))
    normal = distributions.Normal(torch.tensor([np.tanh(1.5), -2.0]).float().expand(20_000, 2), policy.log_std.exp())
    torch.testing.assert_close(actions.mean(0), normal.mean[0], atol=0.04, rtol=0)
    torch.testing.assert_close(actions.std(0), normal.stddev[0], rtol=0.02, atol=0)
    torch.testing.assert_close(
        policy.score(outputs, actions), (normal.log_prob(actions).sum(1), normal.entropy().sum(1))
    )


def test_the_batched_pass_sees_the_memory_that_the_player_had():
    envs, agent = new_agent(resolve({"env": "a3c_worlds:Cue", "env_args": {"delay": 2}, "lstm": True, "envs": 3}))
    player, while_playing = Player(envs, agent, seed=0), []
    player.play(2)
    hook = agent.actor.register_forward_hook(lambda _, __, output: while_playing.append(output))
    rollout = player.play(9)
    hook.remove()
    outputs, _ = agent(rollout.observed, rollout.first, rollout.memory)
    assert rollout.first[:, 0].nonzero()[0].tolist() == [2, 6]
    torch.testing.assert_close(outputs[:-1], torch.stack(while_playing))
    blank, _ = agent([part[6:] for part in rollout.observed], rollout.first[6:], None)
    torch.testing.assert_close(outputs[6:], blank)


@pytest.mark.parametrize(("truncate", "value"), [(True, 1 / (1 - 0.75)), (False, 1.0)])
def test_only_a_truncated_episode_is_bootstrapped(trained, address, truncate, value):
    arguments = {"length": 1, "truncate": truncate}
    settings = trained("a3c_worlds:Treadmill", env_args=arguments, gamma=0.75, normalize_rewards=False, steps=15_000)
    _, agent = new_agent(settings)
    hogwild.pull(agent, address=address, name=settings.name)
    assert agent([torch.ones(1, 1, 1)], np.ones((1, 1), bool), None)[1].item() == pytest.approx(value, abs=0.1)
    model = status(address)["models"][settings.name]
    assert model["counters"]["steps"] == model["metrics"]["episode_return"]["count"]  # resets are not steps
    assert model["metrics"]["lr"]["last"] < settings.lr / 100


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ({"observe": "vector", "act": "box"}, {}),
        ({"observe": "discrete", "act": "multi"}, {}),
        ({"observe": "image", "act": "discrete"}, {}),
        ({"observe": "dict", "act": "binary"}, {}),
        ({"observe": "discrete", "delay": 2}, {"lstm": True, "lr": 0.01}),
    ],
)
def test_it_learns_from_each_kind_of_space(trained, address, arguments, given):
    settings = trained("a3c_worlds:Cue-v0", env_args=arguments, steps=6000 * (1 + arguments.get("delay", 0)), **given)
    assert a3c.evaluate(address=address, trust=True, name=settings.name, episodes=50, greedy=True).returns == [1.0] * 50


@pytest.mark.filterwarnings("ignore:.*go on from the shared weights")  # the two workers share a process
def test_a_later_worker_gets_other_seeds_and_adds_to_the_same_statistics(tmp_path):
    SeedLog.seeds.clear()
    counts = []
    for budget in (300, 600):
        settings = resolve({"env": "a3c_worlds:SeedLog", "envs": 4, "steps": budget})
        with hogwild.Server(tmp_path) as server:
            work(settings, server.address)
        counts.append(int(state_dict(read_model(tmp_path))["observation_moments.0.count"]))
    assert len(set(SeedLog.seeds)) == len(SeedLog.seeds) == 8
    assert counts[1] == 2 * counts[0] > 0


def test_one_worker_with_one_seed_is_reproducible(trained, address):
    weights = []
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        _, agent = new_agent(trained("CartPole-v1", name=name, seed=seed, steps=3000))
        hogwild.pull(agent, address=address, name=name)
        weights.append(agent.actor.weight)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_moves_the_shared_weights_as_torchs_would(trained, address, optimizer):
    twins, pushes = [], []

    def record(ours, _, keywords):
        (group,) = ours.param_groups
        if not twins:
            twins.extend(parameter.detach().clone() for parameter in group["params"])
        pushes.append((keywords["lr"], [parameter.grad.clone() for parameter in group["params"]]))

    # A large epsilon tells SparseAdam from Adam, and AdamW's own weight decay sets it apart from both.
    arguments = {"momentum": 0.5} if optimizer == "SGD" else {"eps": 1e-3}
    with register_optimizer_step_pre_hook(record):
        settings = trained("CartPole-v1", optimizer=optimizer.lower(), optimizer_args=arguments, lr=0.02, steps=600)
    assert len(pushes) >= 5

    theirs = getattr(torch.optim, optimizer)(twins, **settings.optimizer_args)
    for lr, gradients in pushes:
        for twin, gradient in zip(twins, gradients, strict=True):
            twin.grad = gradient
        torch.nn.utils.clip_grad_norm_(twins, settings.clip_norm)
        for twin in twins if optimizer == "SparseAdam" else ():
            every_row = torch.arange(len(twin))[None]
            twin.grad = torch.sparse_coo_tensor(every_row, twin.grad, twin.shape, check_invariants=True)
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
    _, agent = new_agent(settings)
    hogwild.pull(agent, address=address, name=settings.name)
    torch.testing.assert_close(list(agent.parameters()), twins)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer_args": {"alpha": 1}}, "cannot make the Adam optimizer: .*alpha"),
        ({"network": "a3c_worlds:Absent"}, "no class or function named 'Absent'"),
        ({"network": "a3c_worlds:Treadmill"}, "must take one argument"),
    ],
)
def test_a_worker_names_what_it_cannot_build(trained, given, message):
    with pytest.raises(ValueError, match=message):
        trained("CartPole-v1", **given)


def test_atari_scores_are_not_clipped_and_can_be_filmed(trained, address, tmp_path):
    pytest.importorskip("ale_py")
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v2")
    short = {"max_num_frames_per_episode": 1000, "img_height": 42, "img_width": 42}
    settings = trained("ALE/MsPacman-v5", env_args=short, envs=1, rollout=50, steps=260)
    assert settings.clip_rewards
    score = status(address)["models"][settings.name]["metrics"]["episode_return"]["last"]
    assert score > 0 and score % 10 == 0  # a pellet is worth 10
    a3c.evaluate(address=address, trust=True, name=settings.name, episodes=1, video=tmp_path / "game.mp4")
    with imageio.get_reader(tmp_path / "game.mp4") as video:
        assert video.get_data(0).shape == (210, 160, 3)
        assert (video.get_data(0) != video.get_data(200)).any()
