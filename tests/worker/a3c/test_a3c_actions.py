"""Action masks, and bounds that stand for no bounds."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

from hogwild import a3c
from hogwild.worker.a3c.agent import Agent
from hogwild.worker.a3c.bounds import warn_of_doubtful_bounds
from hogwild.worker.a3c.masks import MaskReader
from hogwild.worker.a3c.policies import policy_for
from hogwild.worker.a3c.settings import from_json, resolve
from hogwild.worker.client.queries import status

PAIR = spaces.MultiDiscrete([2, 3])


def allowed_by(mask, space):
    return MaskReader(space).allowed({"action_mask": {0: mask}}, np.zeros(1, bool))[0].tolist()


def test_masked_draws_scores_and_gradients_are_those_of_the_allowed_options_alone():
    policy, allowed = policy_for(PAIR), np.tile([False, True, True, False, True], (5000, 1))
    row = torch.tensor([9.0, 1, -1, 9, 0], requires_grad=True)
    logits = row.repeat(5000, 1)
    assert policy.draw(logits.detach().numpy(), None, allowed)[0].tolist() == [1, 2]
    actions = torch.from_numpy(policy.draw(logits.detach().numpy(), np.random.default_rng(0), allowed))
    assert actions.unique(dim=0).tolist() == [[1, 0], [1, 2]]
    rest = distributions.Categorical(logits=row[[2, 4]])
    assert (actions[:, 1] == 0).float().mean().item() == pytest.approx(rest.probs[0].item(), abs=0.02)
    ours = torch.stack(policy.score(logits, actions, allowed))
    theirs = torch.stack([rest.log_prob(actions[:, 1] // 2), rest.entropy().expand(5000)])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.mean(), row) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (PAIR, (np.int8([0, 1]), [True, False, True]), [0, 1, 1, 0, 1]),
        (PAIR, torch.tensor([0.0, 1, 1, 0, 1]), [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0]]), [0, 1, 1, 0]),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), [False, True], [1, 0, 1, 1]),
    ],
)
def test_each_spelling_of_a_mask(space, mask, expected):
    assert allowed_by(mask, space) == expected


def test_a_choice_with_no_option_left_is_free_with_a_warning():
    with pytest.warns(UserWarning, match="allowed no action"):
        assert allowed_by([0, 0, 1, 0, 0], PAIR) == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "mask", [np.ones(4), np.ones(1), 1, ([1, 1, 1], [1, 1]), [0, 0, -np.inf, 0, 0], "11111", {"a": 1}, [None] * 5]
)
def test_a_mask_that_does_not_fit_is_refused(mask):
    with pytest.raises(ValueError, match=r"action_mask.* needs 5 flags.*lengths \[2, 3\]"):
        allowed_by(mask, PAIR)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_locked_door_is_never_tried(trained, address):
    name = trained("a3c_worlds:Doors", steps=2000, lr=0.01, gamma=0).name
    assert status(address)["models"][name]["metrics"]["entropy"]["last"] < 0.6  # it starts at about 0.8
    for greedy in (True, False):  # the best door is open 3 times in 4, so the best mean is 2.25
        assert a3c.evaluate(address=address, trust=True, name=name, episodes=100, greedy=greedy).mean_return > 1.8


def first_actions(space, settings):
    """What an untrained agent's mean action, and one a quarter more, come to."""
    agent = Agent(spaces.Discrete(1), space, settings)
    mean, _ = agent.act([torch.zeros(1, 1)], np.ones(1, bool), None, None)
    return agent.policy.for_env(np.concatenate([mean, mean + 0.25])).T.tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_largest_float_is_no_bound_on_either_side(dtype):
    most = np.finfo(dtype).max
    space = spaces.Box(dtype([-most, 5, -most, 10, 5]), dtype([most, most, -5, 30, np.inf]), dtype=dtype)
    assert first_actions(space, resolve({"env": "any"})) == [[0, 0.25], [5, 5.25], [-5, -5], [20, 22.5], [5, 5.25]]


def test_a_merely_huge_bound_is_none_unless_the_run_was_stored_with_it():
    space = spaces.Box(np.array([-1e10, 1e9, -3e38]), np.array([1e10, 3e9, 3e38]), dtype=np.float64)
    assert first_actions(space, resolve({"env": "any"})) == [[0, 0.25], [2e9, 2.25e9], [0, 0.25]]
    for stored in (resolve({}, saved={"env": "any"}), from_json(json.dumps({"env": "any"}))):
        assert first_actions(space, stored) == [[0, 2.5e9], [2e9, 2.25e9], [0, 0.25]]


@pytest.mark.parametrize(
    ("now", "before", "remedy"), [(1e6, 1e6, "raise --unb"), (1e30, 1e30, "train anew"), (1e6, 1e30, r"from 1e\+30")]
)
def test_a_doubtful_bound_gets_a_warning(now, before, remedy):
    with pytest.warns(UserWarning, match=remedy):
        warn_of_doubtful_bounds(spaces.Box(-1e10, 1e10), now, before)
