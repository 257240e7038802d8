"""`record.jsonl` in a run's folder: a line for each start of the run, and for the hyperparameters of each job in it.

Launchers, servers and workers all append to it. Only its user can read it, since arguments may hold secrets.
"""

import contextlib
import datetime
import fcntl
import json
import logging
import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it loads numpy, which would delay a launcher
    from hogwild.protocol.messages import Claim

log = logging.getLogger("hogwild")

FILE = "record.jsonl"
FORMAT = 1
VARIABLE = "HOGWILD_RECORD_DIR"  # names a launcher's folder to its workers, when the server has another
_HIDDEN = "<secret>"
_ASSIGNED_SECRET = re.compile(r"""(HOGWILD_SECRET=)(?:"[^"]*"|'[^']*'|\S+)""")


def own_versions() -> dict[str, str]:
    return {"hogwild": sys.modules["hogwild"].__version__, "python": platform.python_version()}


def start_of_this_process(**facts: object) -> dict[str, Any]:
    return {
        "event": "start",
        "command": _without_secret(sys.orig_argv),
        "directory": os.path.realpath("/proc/self/cwd"),  # which has an answer even if that was deleted
        "host": socket.gethostname(),
        **facts,
        "versions": own_versions() | {"system": f"{platform.system()} {platform.release()} {platform.machine()}"},
    }


def _without_secret(command: list[str]) -> list[str]:
    secrets = [os.environ.get("HOGWILD_SECRET", "")]
    with contextlib.suppress(KeyError, OSError, UnicodeError):
        if (file := Path(os.environ["HOGWILD_SECRET_FILE"])).is_file():
            secrets.append(file.read_text("utf-8-sig"))
    for secret in filter(None, map(str.strip, secrets)):
        command = [word.replace(secret, _HIDDEN) for word in command]
    return [_ASSIGNED_SECRET.sub(rf"\1{_HIDDEN}", word) for word in command]


def add_start(folder: Path, start: dict[str, Any]) -> None:
    _append(folder, start, only_once=False)


def add_optimizer(folder: Path, claim: "Claim") -> None:
    """Workers of one job that agree get one line."""
    hyperparameters = {name: _decoded(text) for name, text in claim.hyperparameters.items()}
    entry = {"event": "optimizer", "job": claim.job, "model": claim.model, "hyperparameters": hyperparameters}
    _append(folder, entry | {"versions": claim.versions}, only_once=True)


def _decoded(text: str) -> object:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _append(folder: Path, entry: dict[str, Any], only_once: bool) -> None:
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    ending = json.dumps(entry).removeprefix("{").encode() + b"\n"
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    try:
        with open(os.open(folder / FILE, flags, 0o600), "a+b") as file:
            if (found := os.fstat(file.fileno())).st_uid != os.geteuid():
                raise PermissionError(0, "it is another user's")
            if found.st_mode & 0o077:  # as after a copy
                os.fchmod(file.fileno(), 0o600)
            with contextlib.suppress(OSError):  # some network filesystems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            before = file.read()
            if not (only_once and ending in before):
                cut_short = b"\n" if before and not before.endswith(b"\n") else b""
                file.write(cut_short + f'{{"format": {FORMAT}, "time": "{now}", '.encode() + ending)
    except OSError as error:  # training matters more than its record
        log.warning("cannot add to %s: %s", folder / FILE, error.strerror)
