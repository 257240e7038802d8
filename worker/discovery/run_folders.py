"""The folder under `runs/` of a run that was given none. A job that is restarted finds its own again."""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hogwild.protocol.errors import HogwildError
from hogwild.worker import job

ROOT = Path("runs")
_FORMAT = 1


class _Owner(msgspec.Struct):
    """The file `job.json`."""

    format: int
    command: str  # a hash, since arguments may hold secrets
    job: str
    allocation: str
    requeues: int  # as of the last start in this folder


def _safe_label(label: str) -> str:
    return "".join(character if character.isalnum() or character in "-_" else "_" for character in label)[-100:]


def _new(label: str) -> Path:
    stem = f"{_safe_label(label)}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = itertools.chain([ROOT / stem], (ROOT / f"{stem}-{number}" for number in itertools.count(2)))
    try:
        ROOT.mkdir(exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := next(folders)).mkdir(mode=0o700)
                return folder
    except OSError as error:
        raise HogwildError(
            f"cannot make a folder for this run in {ROOT.absolute()}: {error.strerror}. Name one that can be written,"
            " with --dir or HOGWILD_DIR"
        ) from None


def earlier(label: str) -> list[Path]:
    """Oldest first."""
    found = ROOT.glob(f"{_safe_label(label)}-{'[0-9]' * 8}-{'[0-9]' * 6}*")
    return sorted(found, key=lambda path: [part.zfill(9) for part in path.name.split("-")])


def of_job(label: str, command: Sequence[str], job_id: str = "") -> Path:
    """`job_id` is for a launcher that restarts its workers, and keeps that id as it does."""
    digest = hashlib.sha256(ascii(list(command)).encode()).hexdigest()[:16]
    ours = _Owner(_FORMAT, digest, job_id, job.allocation(), job.requeues())
    owners = {}
    for folder in earlier(label) if job.attempt() or ours.requeues else ():
        with contextlib.suppress(FileNotFoundError, PermissionError, msgspec.DecodeError):
            owners[folder] = msgspec.json.decode((folder / "job.json").read_bytes(), type=_Owner)
    alike = {
        path: each for path, each in owners.items() if (each.command, each.allocation) == (digest, ours.allocation)
    }
    restarted = [path for path, each in alike.items() if job.attempt() and each == ours]
    # A batch script may run one command several times. After a requeue, each takes the first folder not yet resumed.
    requeued = [path for path, each in alike.items() if each.requeues < ours.requeues]
    folder = next(iter(restarted[::-1] + requeued), None) or _new(label)
    if job_id or ours.allocation:
        (draft := folder / "job.new").touch(mode=0o600)
        draft.write_bytes(msgspec.json.encode(ours))
        draft.replace(folder / "job.json")
    return folder
