"""A place in the training, kept as a note of the model, and so saved and rolled back with the weights.

Where the workers share their steps, worker 0's is the job's. Otherwise each has its own, as all had in format 1.
"""

import base64
import contextlib
import io
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from hogwild.protocol import limits
from hogwild.protocol.errors import CheckpointError

FORMAT = 2
_PREFIX = "bookmark/"
_START = "bookmark-start"  # where the job began, for its workers that come late
_ROOM = limits.NOTE_LENGTH - 4096  # for the states, beside the rest

# By a name that users would know: how to get a state, and how to load it.
Holders = Mapping[str, tuple[Callable[[], Any], Callable[[Any], object]]]


class Bookmark(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    job: str = ""
    workers: int = 1
    is_shared: bool = False
    origin: str = ""  # the framework's checkpoint that the job was told to start from
    seed: int | None = None  # of the samplers that split the data, if the steps are not shared
    data_seeds: list[int] = msgspec.field(default_factory=list)  # of the generators that an own part is drawn with
    stream: int = 0  # a digest of the one that every worker reads, if there is one
    reached: tuple[int, int, int] = (-1, 0, 0)  # with an own part: a `barriers.Point`, which others may wait for
    steps: int = 0
    sent_since: list[int] = msgspec.field(default_factory=list)  # with an own part: each optimizer's later steps
    done: bool = False
    stopped: bool = False  # early, which ends the other workers' training too
    position: dict[str, int] = msgspec.field(default_factory=dict)  # in the framework's terms; empty before any step
    states: dict[str, str] = msgspec.field(default_factory=dict)  # empty text for one that could not be kept

    def as_note(self, rank: int, starts_job: bool = False) -> dict[str, str]:
        names = [f"{_PREFIX}{rank}", *([_START] if starts_job else [])]
        return dict.fromkeys(names, msgspec.json.encode(self).decode())

    def restore(self, holders: Holders) -> list[str]:
        """Returns the names of the states that are lost."""
        lost = []
        for name, text in self.states.items():
            if name not in holders:
                continue
            try:
                state = torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), "cpu", weights_only=True)
            except Exception:  # it is empty, or could be read only by running its code
                lost.append(name)
            else:
                holders[name][1](state)
        return lost


def read(notes: Mapping[str, str]) -> dict[int, Bookmark]:
    """By rank."""
    return {int(name.removeprefix(_PREFIX)): _decode(notes, name) for name in notes if name.startswith(_PREFIX)}


def read_start(notes: Mapping[str, str]) -> Bookmark | None:
    return _decode(notes, _START) if _START in notes else None


def _decode(notes: Mapping[str, str], name: str) -> Bookmark:
    if not any(notes[name].startswith(f'{{"format":{known},') for known in range(1, FORMAT + 1)):
        raise CheckpointError(f"the model's note {name!r} is not of format {FORMAT} or earlier; upgrade hogwild")
    return msgspec.json.decode(notes[name], type=Bookmark)


class Packer:
    def __init__(self) -> None:
        self._given_up: set[str] = set()  # they would be as large the next time, and as slow

    def pack(self, holders: Holders) -> dict[str, str]:
        """The first have first claim on the room."""
        packed, room = {}, _ROOM
        for name, (get, _) in holders.items():
            text = ""
            if name not in self._given_up:
                if not (state := get()):
                    continue
                with contextlib.suppress(Exception):  # pickling runs the user's code
                    torch.save(_without_numpy(state), file := io.BytesIO())
                    text = base64.b64encode(zlib.compress(file.getvalue(), 1)).decode()
            if not 0 < len(text) <= room:
                self._given_up.add(name)
                text = ""
            packed[name], room = text, room - len(text) - len(name)
        return packed


def _without_numpy(value: Any) -> Any:
    """Metrics and rates are often numpy's scalars, which `weights_only` refuses."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _without_numpy(each) for key, each in value.items()}
    return type(value)(map(_without_numpy, value)) if type(value) in (list, tuple) else value
