"""Lightning's checkpoints. Worker 0 saves the real ones.

A script goes on to load its best or last one in every worker, and the others cannot wait for worker 0's. So each
keeps its own, in a temporary folder.
"""

import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from hogwild.worker import worker_status


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hogwild-checkpoints-", dir=worker_status.scratch_folder())


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)]


class Saves:
    def __init__(self, rank: int) -> None:
        self._is_first = rank == 0
        self._placed_by_logger: set[str] = set()  # the callbacks' keys

    def prepare(self, trainer: Trainer) -> None:
        """Before the callbacks are set up."""
        for callback in savers(trainer):
            if callback.dirpath is None:
                self._placed_by_logger.add(callback.state_key)
            if not (self._is_first or self._is_private(callback.dirpath)):
                callback.dirpath = tempfile.mkdtemp(dir=_private_folder().name)
                callback.save_top_k, callback.save_last = min(abs(callback.save_top_k), 1), bool(callback.save_last)

    @staticmethod
    def _is_private(path: object) -> bool:
        return str(path).startswith(_private_folder().name)

    @staticmethod
    def _stand_in(path: str | Path) -> Path:
        name = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()
        return Path(_private_folder().name, "latest", f"{name}.ckpt")

    def to_write(self, path: str | Path) -> str | Path:
        """Of those at paths that the script chose, another worker keeps only the latest."""
        if self._is_first or self._is_private(path):
            return path
        shutil.rmtree(self._stand_in(path).parent, ignore_errors=True)
        return self._stand_in(path)

    def to_read(self, path: str | Path) -> str | Path:
        return path if self._is_first or not self._stand_in(path).exists() else self._stand_in(path)

    def to_remove(self, path: str | Path) -> str | Path:
        return path if self._is_first or self._is_private(path) else self._stand_in(path)

    def drop_others_records(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Worker 0's lists of its best files are of no use to another."""
        for callback in [] if self._is_first else savers(trainer):
            states = checkpoint.get("callbacks", {})
            if states.get(callback.state_key, {}).get("dirpath") != callback.dirpath:
                states.pop(callback.state_key, None)

    def loader(self, callback: ModelCheckpoint) -> Callable[[dict[str, Any]], None]:
        """For a restarted worker, whose logger has made a new folder."""

        def load(state: dict[str, Any]) -> None:
            best = state["best_model_path"] or state["last_model_path"]
            if self._is_first and best and get_filesystem(best).exists(best):
                if callback.state_key in self._placed_by_logger:
                    callback.dirpath = state["dirpath"]
                callback.load_state_dict(state)

        return load

    @staticmethod
    def taker(callback: ModelCheckpoint) -> Callable[[dict[str, Any]], None]:
        """For another worker, once worker 0 has finished: that one's best file is the job's, if it can be seen."""

        def take(state: dict[str, Any]) -> None:
            if (best := state["best_model_path"]) and get_filesystem(best).exists(best):
                callback.best_model_path, callback.best_model_score = best, state["best_model_score"]

        return take

    def make_sure_of_a_best(self, trainer: Trainer, stopped: bool) -> None:
        """A worker may have been stopped by another, or restarted, since it last validated."""
        for callback in [] if (self._is_first and not stopped) or trainer.fast_dev_run else savers(trainer):
            if callback.save_top_k and not callback.best_model_path:
                callback.best_model_path = os.path.join(str(callback.dirpath), "final.ckpt")
                trainer.save_checkpoint(callback.best_model_path, callback.save_weights_only)
