"""Atari games: from the options that an id registers to ALE's vector environment."""

import inspect
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper

from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.warn import warn

_USUAL_FRAMESKIP = 4
_USUAL_FRAMES = 108_000
_ENDLESS = 2**31 - 1
# Options of the single environment, with the values at which the vector one does the same without being told.
_IMPLIED = {"mode": (None,), "difficulty": (None, 0), "sound_obs": (False,), "obs_type": ("rgb", "grayscale")}


def is_a_game(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py")


def shows_a_screen(spec: EnvSpec, settings: Settings) -> bool:
    """Whether this is a game for the vector environment, which cannot show the console's memory."""
    return is_a_game(spec) and (_registered(spec, settings) | settings.env_args).get("obs_type") != "ram"


def make_games(spec: EnvSpec, settings: Settings, count: int, **overrides: Any) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    options = _options(spec, settings) | overrides
    accepted = inspect.signature(AtariVectorEnv).parameters
    beyond = [f"{key} = {options[key]!r}" for key in _IMPLIED if key in options and key not in accepted]
    if settings.registered_options:
        beyond += [f"the wrapper {wrapper.name}" for wrapper in spec.additional_wrappers]
    if beyond:
        raise UsageError(
            f"cannot make {settings.env}: ALE's vector environment cannot honour {', '.join(beyond)}. Write a function "
            "that calls gymnasium.make and preprocesses the frames, and name it as --env file.py:function"
        )
    if isinstance(skip := options["frameskip"], tuple | list):
        options["frameskip"] = _fixed(skip)
        warn(
            f"{settings.env} skips {skip[0]} to {skip[1] - 1} frames at random, which ALE's vector environment cannot, "
            f"so every step has {_fixed(skip)}. Choose for yourself with --env-arg frameskip=N"
        )
    game = options.pop("game")
    return _RepeatFirstFrame(AtariVectorEnv(game, count, autoreset_mode=AutoresetMode.NEXT_STEP, **options))


def frames_a_step(spec: EnvSpec, settings: Settings) -> int:
    return _fixed(_options(spec, settings)["frameskip"])


def longest_game(spec: EnvSpec, settings: Settings) -> int | None:
    """In steps, if there is a limit."""
    frames = _options(spec, settings)["max_num_frames_per_episode"]
    skip = frames_a_step(spec, settings) if shows_a_screen(spec, settings) else 1
    return None if frames == _ENDLESS else frames // skip + 1


def _registered(spec: EnvSpec, settings: Settings) -> dict[str, Any]:
    if not settings.registered_options:
        return {key: value for key, value in spec.kwargs.items() if key in ("game", "repeat_action_probability")}
    options = dict(spec.kwargs)
    if spec.max_episode_steps:
        frames = spec.max_episode_steps * _fixed(options.get("frameskip", _USUAL_FRAMESKIP))
        options["max_num_frames_per_episode"] = min(frames, options.get("max_num_frames_per_episode") or frames)
    if "NoFrameskip" in spec.id and options.get("frameskip") == 1:
        del options["frameskip"]  # such an id leaves the skipping to the agent's preprocessing
    return options


def _options(spec: EnvSpec, settings: Settings) -> dict[str, Any]:
    usual = {
        "repeat_action_probability": 0.25,  # as in the single environment; the vector one has none
        "frameskip": _USUAL_FRAMESKIP,
        "max_num_frames_per_episode": _USUAL_FRAMES,
        "reward_clipping": False,  # reports give the game's own score; the learner clips for itself
        "num_threads": 1,
    }
    options: dict[str, Any] = usual | _registered(spec, settings) | settings.env_args
    options.pop("render_mode", None)
    options["max_num_frames_per_episode"] = options["max_num_frames_per_episode"] or _ENDLESS
    return {key: value for key, value in options.items() if value not in _IMPLIED.get(key, ())}


def _fixed(frameskip: Any) -> Any:
    """The mean of a random skip, whose upper end is excluded."""
    return sum(frameskip) // 2 if isinstance(frameskip, tuple | list) else frameskip


class _RepeatFirstFrame(VectorObservationWrapper):
    """ALE pads a new game's stack with black frames, which once standardised would be huge outliers."""

    def observations(self, observations: np.ndarray) -> np.ndarray:
        for stack in observations:
            if not stack[0].any():
                blank = ~stack.reshape(len(stack), -1).any(1)
                stack[blank] = stack[blank.argmin()]
        return observations
