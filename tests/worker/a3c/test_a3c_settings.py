"""Settings: how they combine, how people write them, and what is said when they are wrong."""

import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from hogwild import a3c
from hogwild.worker.a3c import training
from hogwild.worker.a3c.settings import Settings, read_file, resolve, to_toml


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1000000.0", '"1e6"', '"1_000_000"'])
def test_a_file_saved_on_windows_with_any_spelling_of_a_million(tmp_path, steps):
    path = tmp_path / "run.toml"
    path.write_bytes(f'\ufeffenv = "Acrobot-v1"\r\nsteps = {steps}\r\ntarget-return = -90\r\n'.encode())
    values = read_file(path)
    assert values == {"env": "Acrobot-v1", "steps": 1_000_000, "target_return": -90}
    assert type(values["steps"]) is int


def test_given_settings_override_the_preset_key_by_key():
    settings = resolve({"env": "PongNoFrameskip-v4", "lr": np.float32(0.5), "env_args": {"img_width": 50}})
    assert (settings.lr, settings.clip_rewards, settings.target_return) == (0.5, True, 18)
    assert (settings.env_args["img_height"], settings.env_args["img_width"]) == (42, 50)


def test_asking_for_steps_alone_drops_the_usual_target():
    assert resolve({"env": "CartPole-v1"}).target_return == 475
    assert resolve({"env": "CartPole-v1", "steps": 10}).target_return is None
    assert resolve({"env": "CartPole-v1", "steps": 10, "target_return": 9}).target_return == 9


def test_a_preset_shares_its_environments_among_the_workers():
    assert [resolve({"env": "CartPole-v1", "workers": n}).envs for n in (1, 2, 4, 16, 64)] == [32, 32, 16, 4, 4]
    assert resolve({"env": "CartPole-v1", "workers": 16, "envs": 7}).envs == 7
    assert resolve({"workers": 16}, saved={"env": "CartPole-v1", "envs": 32}).envs == 32


@pytest.mark.parametrize(("env", "lr"), [("CartPole-v1", 4e-3), ("Acrobot-v1", 2e-3), ("Pendulum-v1", 2e-3)])
def test_a_share_of_the_environments_lowers_the_rate_unless_either_is_given(env, lr):
    assert [resolve({"env": env, "workers": n}).lr for n in (1, 2, 8)] == [lr, lr, lr / 2]
    assert resolve({"env": env, "workers": 8, "envs": 32}).lr == lr
    assert resolve({"env": env, "workers": 8, "lr": 0.1}).lr == 0.1


def test_saved_settings_come_back_whole(tmp_path):
    settings = resolve({"env": "CartPole-v1", "steps": 10, "optimizer_args": {"betas": (0.5, 0.9)}})
    (tmp_path / "saved.toml").write_text(to_toml(settings))
    assert to_toml(resolve({}, saved=read_file(tmp_path / "saved.toml"))) == to_toml(settings)
    with pytest.raises(ValueError, match="holds a run on CartPole-v1, not Acrobot-v1"):
        resolve({"env": "Acrobot-v1"}, saved=read_file(tmp_path / "saved.toml"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gama": 0.9}, "unknown setting 'gama'; did you mean 'gamma'"),
        ({"learning_rate": 0.9}, "did you mean 'lr'"),
        ({"gamma": 1.5}, "gamma = 1.5: .* <= 1"),
        ({"steps": 2.5}, "steps = 2.5"),
        ({"workers": 0}, "workers = 0: .* >= 1"),
        ({"target_return": "nan"}, "finite"),
        ({"optimizer": "lion"}, "expected one of SGD, RMSprop, Adam"),
        ({"env_args": {"x": object()}}, "cannot be saved"),
        ({"config": "absent.toml"}, "cannot read absent.toml"),
        ({"env": None}, "no environment"),
        ({"env": "CartPol-v1"}, "unknown environment 'CartPol-v1'; did you mean 'CartPole-v1'"),
        ({"env": "absent_module:Thing-v0"}, "cannot import absent_module"),
        ({"env": lambda: None}, "top level of a .py file"),
        ({"env_args": {"gravity": 3}}, "cannot make CartPole-v1: .*'gravity'"),
        ({"env": "a3c_worlds:Cue", "env_args": {"act": "tuple"}}, "action space Tuple.*ActionWrapper"),
        ({"env": "a3c_worlds:Cue-v0", "env_args": {"observe": "text"}}, "Text .*'mission'.*ObservationWrapper"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        a3c.train(**{"env": "CartPole-v1", "dir": tmp_path / "run"} | given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "module", "extra"), [("ALE/Pong-v5", "ale_py", "atari"), ("LunarLander-v3", "Box2D", "box2d")]
)
def test_a_missing_extra_is_named_without_loading_torch(tmp_path, env, module, extra):
    script = f"import sys; sys.modules.update({module}=None, torch=None); from hogwild import a3c; a3c.train({env!r})"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert f'pip install ".[{extra}]"' in run.stderr.splitlines()[-1]


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[3] / "docs" / "a3c.md").read_text()
    assert [field.name for field in msgspec.structs.fields(Settings) if f"`{field.name}`" not in manual] == []


def test_an_optimizers_arguments_may_be_quoted():
    given = {"eps": " 1e-5", "betas": ["0.5", 0.9], "amsgrad": "False"}
    settings = resolve({"env": "CartPole-v1", "optimizer_args": given})
    assert settings.optimizer_args.items() >= {"eps": 1e-5, "amsgrad": False}.items()
    assert settings.optimizer_args["betas"] == [0.5, 0.9]
    with pytest.raises(ValueError, match="eps = 'small'"):
        resolve({"env": "CartPole-v1", "optimizer_args": {"eps": "small"}})


@pytest.mark.parametrize(("half_life", "expected"), [(10, [1, 0.5, 0.25, 0.125]), (0, [1] * 4)])
def test_the_entropy_bonus_may_fall_with_the_steps(at, monkeypatch, half_life, expected):
    bonuses, loss = [], training.a3c_loss
    monkeypatch.setattr(training, "a3c_loss", lambda *given: bonuses.append(given[-1]) or loss(*given))
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    sizes = {"env": "Pendulum-v1", "envs": 2, "rollout": 5, "steps": 40, "name": at["name"]}
    training.work(resolve(sizes | {"entropy_weight": 1, "entropy_half_life": half_life}), at["address"])
    assert bonuses == expected
