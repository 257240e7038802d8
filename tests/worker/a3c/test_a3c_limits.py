"""Episodes that do not end, and the options that an Atari id registers."""

import argparse
import json

import gymnasium as gym
import pytest

from hogwild import a3c
from hogwild._cli import a3c as commands
from hogwild.worker.a3c import evaluation
from hogwild.worker.a3c.environments import make_envs, time_limit
from hogwild.worker.a3c.settings import resolve

pytestmark = pytest.mark.slow

ENDLESS = {"length": -1, "truncate": False}


@pytest.fixture
def register(monkeypatch):
    def add(name, entry_point, **fields):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, entry_point, **fields))

    return add


def test_endless_episodes_are_cut_short_and_begun_anew(trained, address, capsys):
    name = trained("a3c_worlds:Treadmill", env_args=ENDLESS, steps=1).name
    parser = argparse.ArgumentParser()
    commands.add_commands(parser.add_subparsers())
    args = parser.parse_args(
        f"eval --address {address} --name {name} --episodes 20 --max-steps 7 --json --trust".split()
    )
    with pytest.warns(UserWarning, match="20 of 20 episodes .* limit of 7 steps.*--max-steps"):
        args.run(args)
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["cut_short"]) == ([7] * 20, 20)


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize(("registered", "steps", "cut_short"), [(None, 10, 1), (10, 10, 0), (25, 25, 0)])
def test_the_usual_limit_yields_to_a_longer_time_limit(
    trained, address, register, monkeypatch, registered, steps, cut_short
):
    monkeypatch.setattr(evaluation, "_MOST_STEPS", 10)
    register("Treadmill-v0", "a3c_worlds:Treadmill", kwargs=ENDLESS, max_episode_steps=registered)
    result = a3c.evaluate(address=address, trust=True, name=trained("Treadmill-v0", steps=1).name, episodes=1)
    assert (result.returns, result.cut_short) == ([steps], cut_short)


def test_a_video_ends_with_the_episode_that_is_cut_short(trained, address, tmp_path):
    pytest.importorskip("pygame")
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v2")
    name = trained("MountainCar-v0", steps=1).name
    with pytest.warns(UserWarning, match="2 of 2 episodes"):
        result = a3c.evaluate(
            address=address, trust=True, name=name, episodes=2, max_steps=5, video=tmp_path / "car.mp4"
        )
    with imageio.get_reader(tmp_path / "car.mp4") as video:
        assert (video.count_frames(), result.returns) == (5, [-5, -5])


@pytest.fixture
def game(register):
    pytest.importorskip("ale_py")

    def make(name="Game-v0", env_args=None, stored=False, **options):
        if options:
            register(name, "ale_py.env:AtariEnv", kwargs={"game": "pong"} | options)
        given = {"env": name, "env_args": env_args or {}}
        settings = resolve({}, saved=given) if stored else resolve(given)
        return make_envs(settings, 1), settings

    return make


def frames_in_a_step(envs):
    before = envs.reset(seed=0)[1]["frame_number"].item()
    return envs.step(envs.action_space.sample())[4]["frame_number"].item() - before


@pytest.mark.parametrize(
    ("given", "frames", "actions"),
    [
        ({"frameskip": 1, "full_action_space": True}, 1, 18),
        ({"frameskip": 1, "full_action_space": True, "stored": True}, 4, 6),
        ({"frameskip": 2, "env_args": {"frameskip": 5}}, 5, 6),
        ({"name": "PongNoFrameskip-v4"}, 4, 6),
    ],
)
def test_an_atari_id_keeps_its_options(game, given, frames, actions):
    envs, _ = game(**given)
    assert (frames_in_a_step(envs), envs.single_action_space.n) == (frames, actions)


def test_atari_options_that_the_vector_environment_lacks(game):
    with pytest.warns(UserWarning, match="2 to 4 frames at random"):
        envs, settings = game("Pong-v4")
    assert frames_in_a_step(envs) == 3
    assert time_limit(envs, settings) >= 108_000 / 3
    assert game(obs_type="ram", mode=1)[0].single_observation_space.shape == (128,)
    with pytest.raises(ValueError, match=r"cannot honour mode = 1.*file\.py:function"):
        game(mode=1)
