"""Playing a trained agent, and filming it."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hogwild.worker.a3c.agent import Agent
from hogwild.worker.a3c.environments import make_atari_screen, make_envs, missing_extra, time_limit
from hogwild.worker.a3c.notices import Notices
from hogwild.worker.a3c.rollouts import Player, Rollout
from hogwild.worker.a3c.settings import Settings, UsageError
from hogwild.worker.warn import warn

_MOST_ENVS = 16
_MOST_STEPS = 30_000  # half an hour of Atari is 27,000
_MOST_FRAMES = 3_000  # a GIF is held in memory until it ends
_VIDEO_FORMATS = (".mp4", ".gif")


def play_episodes(
    settings: Settings,
    load: Callable[[Agent], Any],
    episodes: int,
    *,
    seed: int,
    greedy: bool,
    video: Path | None,
    max_steps: int | None,
) -> tuple[list[float], int]:
    """The returns of an agent whose weights `load` fills in, and how many of those episodes were cut short.

    A video shows the first episode.
    """
    count = 1 if video else min(episodes, _MOST_ENVS)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # a training run may be using the other cores
        if video:
            _check_can_record(video)
            for driver in {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - set(os.environ):
                os.environ[driver] = "dummy"  # or pygame complains on a host with no screen
                stack.callback(os.environ.pop, driver)
        envs = stack.enter_context(contextlib.closing(make_envs(settings, count, render=bool(video))))
        agent = Agent(envs.single_observation_space, envs.single_action_space, settings).eval()
        load(agent)
        player = Player(envs, agent, seed, greedy=greedy)
        own_limit = time_limit(envs, settings)
        series = _Series(player, episodes, max_steps or max(own_limit or 0, _MOST_STEPS))
        if video:
            _film_episode(series, settings, seed, video, max_steps or own_limit or _MOST_FRAMES)
        while len(series.returns) < episodes:
            series.step()
    if not series.any_reward_believed:
        raise UsageError("every reward was NaN, infinite or too large, so there is no return. Mend or rescale them")
    if series.cut_short:
        warn(
            f"{series.cut_short} of {episodes} episodes had not ended at the limit of {series.limit:,} steps, and were "
            "cut short with their returns so far. Set the limit with --max-steps (max_steps in Python)"
        )
    return series.returns, series.cut_short


class _Series:
    """A number of episodes, played a step at a time, none for longer than `limit`."""

    def __init__(self, player: Player, episodes: int, limit: int) -> None:
        self.player, self.limit = player, limit
        self.returns: list[float] = []
        self.cut_short = 0
        self.any_reward_believed = False
        count = player.envs.num_envs
        # Each environment owes a fixed number. Taking the first to finish would favour short episodes.
        self._owed = np.bincount(np.arange(episodes) % count, minlength=count)
        self._counting = self._owed > 0
        self._notices = Notices()

    def step(self) -> Rollout:
        player = self.player
        if not self._counting.any():  # not every batch can reset one environment, so those cut short have waited
            player.restart()
            self._counting = self._owed > 0
        step = player.play(1)
        self._check_rewards(step)
        for index, episode_return, _ in step.episodes:
            if self._counting[index]:
                self._record(index, episode_return)
        for index in (self._counting & (player.lengths >= self.limit)).nonzero()[0].tolist():
            self._record(index, float(player.returns[index]))
            self._counting[index] = False
            self.cut_short += 1
        return step

    def _record(self, index: int, episode_return: float) -> None:
        self.returns.append(episode_return)
        self._owed[index] -= 1
        self._counting[index] = self._owed[index] > 0

    def _check_rewards(self, step: Rollout) -> None:
        self.any_reward_believed = self.any_reward_believed or bool((step.believed & step.played).any())
        if not step.believed.all():
            self._notices.once(
                "reward",
                f"skipped a reward of {step.rewards[~step.believed][0]:.3g}: one that is NaN or beyond ±1e18 counts as "
                "0 in its episode's return. Check how the environment computes rewards",
            )


def _check_can_record(path: Path) -> None:
    if path.suffix.lower() not in _VIDEO_FORMATS:
        raise UsageError(f"cannot record to {path}: the name must end in {' or '.join(_VIDEO_FORMATS)}")
    try:
        import imageio  # noqa: F401
        import imageio_ffmpeg  # type: ignore  # noqa: F401
    except ImportError:
        raise missing_extra("recording a video", "video") from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()  # ffmpeg would fail later, and less clearly
    except OSError as error:
        raise UsageError(f"cannot record to {path}: {error.strerror}") from None


def _film_episode(series: _Series, settings: Settings, seed: int, path: Path, most_frames: int) -> None:
    import imageio.v2 as imageio

    player = series.player
    with _camera(player.envs, settings, seed) as (frame_after, fps):
        options: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
        if path.suffix.lower() == ".gif":
            options = {"duration": 1000 / fps, "loop": 0}
        with imageio.get_writer(path, **options) as writer:
            for _ in range(most_frames):
                step = series.step()
                writer.append_data(frame_after(player.agent.policy.for_env(step.actions[0])))
                if series.returns:
                    return
    warn(
        f"the video stops at its limit of {most_frames:,} steps, before the episode's end. "
        "For a longer one, pass --max-steps (max_steps in Python)"
    )


@contextlib.contextmanager
def _camera(envs: Any, settings: Settings, seed: int) -> Iterator[tuple[Callable[[np.ndarray], Any], float]]:
    """A function from the action just taken to a picture of its result, and the frame rate."""
    if atari := make_atari_screen(settings):
        screen, fps = atari
        with contextlib.closing(screen):
            screen.reset(seed=seed)  # the same seed and actions give the same game
            yield lambda action: screen.step(action)[0][0, 0], fps
    elif "rgb_array" in envs.metadata.get("render_modes", ()):
        yield lambda _: envs.render()[0], envs.metadata.get("render_fps", 30)
    else:
        raise UsageError(f"cannot record {settings.env}: it has no rgb_array render mode")
