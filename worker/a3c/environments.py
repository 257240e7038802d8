"""Batches of environments, all of which reset on the step after an episode ends."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from hogwild.worker.a3c import atari
from hogwild.worker.a3c.masks import EnvsWithMasks
from hogwild.worker.a3c.references import import_source
from hogwild.worker.a3c.settings import Settings, UsageError, looks_like_atari, suggestion


def make_envs(settings: Settings, count: int, *, render: bool = False) -> VectorEnv:
    arguments: dict[str, Any] = settings.env_args | ({"render_mode": "rgb_array"} if render else {})
    with _errors_explained(settings):
        source = _find(settings.env)
        if not isinstance(source, EnvSpec):
            return EnvsWithMasks([lambda: _with_scalar_rewards(source(**arguments))] * count)
        if atari.shows_a_screen(source, settings):
            return atari.make_games(source, settings, count)
        # Gymnasium's own batched environments are several times as fast, but take fewer arguments.
        if str(source.vector_entry_point).startswith("gymnasium.envs.classic_control") and not arguments:
            return gym.make_vec(source, count)
        return EnvsWithMasks([lambda: _with_scalar_rewards(gym.make(source, **arguments))] * count)


def make_atari_screen(settings: Settings) -> tuple[VectorEnv, float] | None:
    """For an Atari game, a copy that shows the whole screen in colour, to be played in step with it, and its rate."""
    source = _find(settings.env)
    if not isinstance(source, EnvSpec) or not atari.shows_a_screen(source, settings):
        return None
    screen = atari.make_games(source, settings, 1, img_height=210, img_width=160, grayscale=False, stack_num=1)
    return screen, 60 / atari.frames_a_step(source, settings)


def time_limit(envs: VectorEnv, settings: Settings) -> int | None:
    """A number of steps by which the environment is known to end its episodes."""
    if isinstance(envs, EnvsWithMasks):
        with contextlib.suppress(AttributeError):
            return envs.envs[0].get_wrapper_attr("_max_episode_steps")  # TimeLimit has no public name for it
    source = _find(settings.env)
    if not isinstance(source, EnvSpec):
        return None
    return atari.longest_game(source, settings) if atari.is_a_game(source) else source.max_episode_steps


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(f'{what} needs the {extra} extra: in hogwild\'s folder, run pip install ".[{extra}]"')


def _with_scalar_rewards(env: gym.Env) -> gym.Env:
    """Gymnasium wraps only its own kind, and a factory may make anything with the same methods."""
    return gym.wrappers.TransformReward(env, _scalar) if isinstance(env, gym.Env) else env


def _scalar(reward: Any) -> Any:
    """Arithmetic on an action often leaves the reward in an array of one, which a batch of environments refuses."""
    if isinstance(reward, float | int):
        return reward
    if (values := np.asarray(reward)).size != 1:
        raise UsageError(f"the environment gave a reward of shape {values.shape}: return one number, such as their sum")
    return values.item()


def _find(env: str) -> EnvSpec | Callable[..., gym.Env]:
    source, _, name = env.rpartition(":")
    if source and source != "ale_py":
        factory = getattr(import_source(source), name, None)
        if callable(factory):
            return factory
    if name not in gym.registry:
        try:
            importlib.import_module("ale_py")  # which registers the Atari games
        except ImportError:
            if looks_like_atari(name):
                raise missing_extra(name, "atari") from None
    if name not in gym.registry:
        hint = suggestion(name, list(gym.registry)) or "; name your own as module:Env-v0 or file.py:factory"
        raise UsageError(f"unknown environment {env!r}{hint}")
    return gym.registry[name]


@contextlib.contextmanager
def _errors_explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        if "box2d" in str(error).lower():
            raise missing_extra(settings.env, "box2d") from None
        raise UsageError(f"cannot make {settings.env}: {error}") from None
    except (gym.error.Error, ImportError, TypeError) as error:
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise UsageError(f"cannot make {settings.env}: {cause}") from error
