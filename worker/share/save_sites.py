"""Notices where a script saves or copies its model, and lets a save that it repeats leave the file alone."""

import functools
import inspect
import linecache
import os
import shutil
import traceback
import zlib
from collections.abc import Callable
from typing import Any

import safetensors.torch

from hogwild.worker import torch_internals
from hogwild.worker.warn import is_a_library

_DEPTH = 3  # of the script's calls, so that a helper which saves is told apart by its callers


def current_site() -> str:
    """Names the script's lines that are running by their text, so that it lasts through edits elsewhere."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = [_line(frame.f_code.co_filename, line) for frame, line in frames if not is_a_library(frame)]
    return f"{zlib.crc32(ascii(own[:_DEPTH]).encode()):08x}"


def _line(file: str, number: int) -> tuple[str, int]:
    """With how often it has come before, or its number if there is no source."""
    *before, text = [each.strip() for each in linecache.getlines(file)[:number]] or [""]
    return text, before.count(text) if text else number


@functools.cache
def watch_writers(is_repeated: Callable[[], bool]) -> None:
    """From now on `torch.save`, safetensors and `shutil`'s copies ask `is_repeated`, and if so overwrite nothing."""
    serialize, copy = safetensors.torch.serialize_file, shutil.copyfile

    def is_kept(file: Any) -> bool:
        return is_repeated() and isinstance(file, str | os.PathLike) and os.path.exists(file)

    def serialize_once(tensors: Any, filename: Any, *args: Any, **keywords: Any) -> Any:
        return None if is_kept(filename) else serialize(tensors, filename, *args, **keywords)

    @functools.wraps(copy)
    def copy_once(src: Any, dst: Any, **keywords: Any) -> Any:
        return dst if is_kept(dst) else copy(src, dst, **keywords)

    torch_internals.redirect_saves(lambda file: os.devnull if is_kept(file) else file)
    vars(safetensors.torch)["serialize_file"], shutil.copyfile = serialize_once, copy_once
