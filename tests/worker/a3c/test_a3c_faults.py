"""Rewards and observations that are NaN, infinite or huge."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from hogwild import a3c
from hogwild.worker.a3c.environments import make_envs
from hogwild.worker.a3c.normalization import SensorMoments
from hogwild.worker.a3c.rewards import RewardScreen
from hogwild.worker.a3c.rollouts import advantages
from hogwild.worker.a3c.settings import resolve
from hogwild.worker.a3c.spaces import Part
from hogwild.worker.client.queries import status

pytestmark = pytest.mark.filterwarnings("ignore:.*(sensor|reward)")


def readings(batches=12):
    """[batch, reading, element]"""
    return np.random.default_rng(0).normal(50, 3, (batches, 60, 2))


def after(batches, bound=np.inf):
    """The statistics of these batches, and a function that standardises with them."""
    part = Part((), spaces.Box(-bound, bound, (2,), np.float64))
    moments = SensorMoments(part)
    for batch in batches:
        moments.update(torch.from_numpy(part.read(batch)))
    return moments, lambda *values: moments.standardize(torch.from_numpy(part.read(np.array([values]))))[0].tolist()


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf, 1e6, -1e10, 1e20, np.finfo(np.float32).max, 1e300])
@pytest.mark.parametrize(
    "where",
    [np.s_[0, 0], np.s_[7, 5], np.s_[:, :40], np.s_[0], np.s_[5:7]],
    ids=["very first", "later", "two in three", "whole first batch", "a burst"],
)
def test_faulty_readings_leave_the_statistics_of_the_rest(fault, where):
    data = readings()
    data[..., 1][where] = fault
    with pytest.warns(UserWarning, match="sensor") if where != 0 else warnings.catch_warnings():
        moments, _ = after(data)
    np.testing.assert_allclose(moments.mean[0], data[..., 0].mean(), rtol=1e-5)
    np.testing.assert_allclose(moments.variance[0], data[..., 0].var(), rtol=1e-4)
    assert (moments.mean[1].item(), moments.variance[1].sqrt().item()) == pytest.approx((50, 3), abs=1)


def test_a_glitch_in_the_first_batch_is_measured_from_the_other_readings():
    data = readings(1) + 5000
    data[0, 0, 1] = 1e5
    assert after(data)[1](5050, 5053) == pytest.approx([0, 1], abs=0.3)


def test_a_code_for_no_reading_is_forgotten_even_if_it_came_first():
    data = readings()
    data[0, :, 1] = data[:, :20, 1] = 1e10
    assert after(data)[1](50, 53) == pytest.approx([0, 1], abs=0.3)


def test_what_the_network_reads_for_a_fault():
    data = readings()
    data[..., 1] = np.inf
    _, standardize = after(data)
    assert standardize(np.nan, np.inf) == [0, 1]
    assert standardize(-1e300, np.nan) == [-10, 0]


@pytest.mark.parametrize(("before", "later"), [(1, 1e6), (1e9, 1), (0, 1e12)])
def test_a_real_change_of_scale_is_followed(before, later):
    data = readings(40)
    data[:5] *= before
    data[5:] *= later
    assert after(data)[1](53 * later, 47 * later) == pytest.approx([1, -1], abs=0.3)


@pytest.mark.filterwarnings("error")
def test_sparse_and_large_sensors_are_not_taken_for_faulty():
    data = readings() * 1e5
    data[:, 10:, 0] = data[..., 1] = 0
    data[6:, 0, 1] = 5000  # within the declared bounds
    moments, _ = after(data, bound=5000)
    np.testing.assert_allclose(moments.variance, data.var((0, 1)), rtol=1e-4)


def test_a_giant_reward_is_believed_if_it_is_usual_or_keeps_coming():
    screen, rewards = RewardScreen(wary=True), np.array([1, 0, -2, -1e9, 1e38, np.nan])
    with pytest.warns(UserWarning, match="keep coming"):
        verdicts = [screen.believed(rewards).tolist() for _ in range(5)]
    assert verdicts == [[True] * 3 + [False] * 3] * 3 + [[True] * 4 + [False] * 2] * 2
    assert RewardScreen(wary=True).believed(np.array([0, 1e9, 3e9])).all()


def first_rewards(monkeypatch, reward):
    def make():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: reward)

    monkeypatch.setitem(gym.registry, "Boxed-v0", gym.envs.registration.EnvSpec("Boxed-v0", make))
    envs = make_envs(resolve({"env": "Boxed-v0"}), 2)
    envs.reset(seed=0)
    return envs.step(np.zeros(2, int))[1].tolist()


@pytest.mark.parametrize("reward", [np.float32(2.5), np.array([2.5]), np.array([[2.5]]), [2.5], torch.tensor([2.5])])
def test_a_reward_may_be_an_array_of_one(monkeypatch, reward):
    assert first_rewards(monkeypatch, reward) == [2.5, 2.5]


def test_several_rewards_for_one_step_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"reward of shape \(2,\): return one number"):
        first_rewards(monkeypatch, np.ones(2))


def test_a_skipped_step_splits_its_rollout_in_two():
    rng, never = np.random.default_rng(0), np.zeros((7, 1), bool)
    rewards, values = rng.normal(size=(7, 1)), rng.normal(size=(8, 1))
    before, later = (advantages(rewards[t : t + 3], values[t : t + 4], never[:3], never[:3], 0.9, 0.8) for t in (0, 4))
    rewards[3] = np.nan
    whole = advantages(rewards, values, never, never, 0.9, 0.8, np.isnan(rewards))
    np.testing.assert_array_equal(whole, [*before, [0], *later])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "given", "best"),
    [
        ({"reward": "nan", "period": 4}, {}, 3),  # in every rollout and every episode
        ({"reward": "1e10", "start": 20}, {}, 4),
        ({"reading": "nan", "period": 3}, {"lstm": True}, 4),
        ({"reading": "-1e300", "period": 3, "offset": -0.5}, {"normalize_observations": False}, 4),
    ],
)
def test_it_warns_once_and_learns_in_spite_of_faults(trained, address, faults, given, best):
    with pytest.warns(UserWarning, match="skipped" if "reward" in faults else "'sensors' held") as said:
        settings = trained("a3c_worlds:Faulty", env_args=faults, gamma=0.5, lr=0.01, steps=4000, **given)
    assert len(said) == 1
    assert best - 0.5 < status(address)["models"][settings.name]["metrics"]["episode_return"]["mean"] <= best
    assert a3c.evaluate(address=address, trust=True, name=settings.name, greedy=True).returns == [best] * 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "given", "cause"),
    [
        ({"reward": "inf"}, {"steps": 20}, "every reward"),
        ({"reward": "1e38", "start": 9}, {"steps": 10**9}, "every reward"),
        ({"reward": "nan", "prize": 0, "period": 2}, {"steps": 40}, "every reward other than 0"),
        ({"reading": "nan", "blind": True}, {"steps": 20}, "every observed value"),
        ({"reward": "1e18"}, {"steps": 20, "normalize_rewards": False, "value_weight": 1e30}, "the gradient"),
    ],
)
def test_a_run_that_can_learn_nothing_fails(trained, faults, given, cause):
    with pytest.raises(ValueError, match=f"nothing was learned .*: {cause}"), warnings.catch_warnings(action="ignore"):
        trained("a3c_worlds:Faulty", env_args={"period": 1} | faults, envs=2, rollout=2, **given)
