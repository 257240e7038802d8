"""Notices where a script saves or copies its model, and lets a save that it repeats leave the file alone."""

import builtins
import functools
import inspect
import io
import itertools
import linecache
import os
import shutil
import traceback
import zlib
from collections.abc import Callable
from typing import Any

import safetensors.torch

from hogwild.worker import torch_internals
from hogwild.worker.script_source import script_frames
from hogwild.worker.warn import is_a_library

_DEPTH = 3  # of the script's calls, so that a helper which saves is told apart by its callers


def current_site() -> str:
    """Names the script's lines that are running by their text, so that it lasts through edits elsewhere."""
    own = [_line(frame.f_code.co_filename, frame.f_lineno) for frame in script_frames()[:_DEPTH]]
    return f"{zlib.crc32(ascii(own).encode()):08x}"


def _line(file: str, number: int) -> tuple[str, int]:
    """With how often it has come before, or its number if there is no source."""
    *before, text = [each.strip() for each in linecache.getlines(file)[:number]] or [""]
    return text, before.count(text) if text else number


def _path(file: Any) -> str:
    name = getattr(file, "name", None) if hasattr(file, "write") else file
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


def _is_our_own_write() -> bool:
    frames = itertools.takewhile(is_a_library, (frame for frame, _ in traceback.walk_stack(inspect.currentframe())))
    modules = {str(frame.f_globals.get("__name__")) for frame in frames} - {__name__}
    return any(module.startswith("hogwild.worker.") for module in modules)


@functools.cache
def watch_writers(
    keeps: Callable[[str, bool], bool], is_better: Callable[[str, bool], bool], note_renamed: Callable[[str], object]
) -> None:
    """From now on `torch.save`, safetensors and `shutil`'s copies leave a file alone if `keeps` says so.

    That is given the path, and whether there is a file to keep. Renaming what was last written counts as writing.
    `open`, any other renaming, and removals leave alone a file that `is_better`. That is told which are removals.
    """
    serialize, copy, plain_open, last_written = safetensors.torch.serialize_file, shutil.copyfile, open, ""

    def has_better(file: Any, is_a_removal: bool = False) -> bool:
        return os.path.isfile(path := _path(file)) and not _is_our_own_write() and is_better(path, is_a_removal)

    @functools.wraps(unlink := os.unlink)
    def unlink_unless_better(path: Any, **keywords: Any) -> None:
        return None if not keywords and has_better(path, True) else unlink(path, **keywords)

    @functools.wraps(plain_open)
    def open_unless_better(file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        if "w" in mode and has_better(file):
            keywords["opener"] = lambda *_: os.memfd_create("discarded")  # unlike /dev/null, it can be synced
        return plain_open(file, mode, *args, **keywords)

    def is_kept(file: Any) -> bool:
        nonlocal last_written
        path = _path(file)
        is_left = keeps(path, not hasattr(file, "write") and os.path.exists(path))  # opening it has emptied it
        last_written = "" if is_left else path
        return is_left

    def serialize_once(tensors: Any, filename: Any, *args: Any, **keywords: Any) -> Any:
        return None if is_kept(filename) else serialize(tensors, filename, *args, **keywords)

    @functools.wraps(copy)
    def copy_once(src: Any, dst: Any, **keywords: Any) -> Any:
        return dst if is_kept(dst) else copy(src, dst, **keywords)

    def once(rename: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(rename)
        def rename_once(src: Any, dst: Any, **keywords: Any) -> None:
            if last_written and not keywords and _path(src) == last_written:
                note_renamed(last_written)
                if is_kept(dst):
                    return unlink(src)
            elif not keywords and has_better(dst):
                return unlink(src)
            return rename(src, dst, **keywords)

        return rename_once

    torch_internals.redirect_saves(lambda file: os.devnull if is_kept(file) else file)
    vars(safetensors.torch)["serialize_file"], shutil.copyfile = serialize_once, copy_once
    vars(builtins)["open"] = vars(io)["open"] = open_unless_better
    vars(os).update(unlink=unlink_unless_better, remove=unlink_unless_better)
    vars(os).update(rename=once(os.rename), replace=once(os.replace))
