"""Tells the launcher how far this worker has got, which decides what follows if it ends."""

import contextlib
import os
import sys
from pathlib import Path

VARIABLE = "HOGWILD_STATUS_FILE"
TRAINING, SENDING, FINISHED = "training", "sending its last steps", "finished"
RAISED = "raised"  # it is exiting because of an exception, so a crash on its way out is not a reason to restart it
FAILED = "failed"  # the job's result would be wrong, whatever this worker exits with, and a restart would hide that

_SHARING, _ENDED = "sharing", "rank {} has ended"
_file = os.environ.get(VARIABLE)


def read(file: str | Path | None) -> str:
    """Empty if the worker has made no optimizer."""
    with contextlib.suppress(FileNotFoundError):
        return Path(file).read_text() if file else ""
    return ""


def count(event: str) -> int:
    """How often a line of text has been counted by this worker's processes, with this time. 0 with no launcher."""
    if not scratch_folder():
        return 0
    with open(f"{_file}.events", "a+b") as file:
        file.write(line := f"{event}\n".encode())
        file.seek(0)
        return file.readlines().count(line)


def scratch_folder() -> str | None:
    """One that the launcher removes, even after a kill."""
    return os.path.dirname(_file) if _file and os.path.exists(_file) else None


def note(status: str) -> None:
    if _file and read(_file) != FAILED:
        with contextlib.suppress(OSError):  # the launcher is gone
            Path(draft := f"{_file}.{os.getpid()}").write_text(status)
            os.replace(draft, _file)


def note_sharing() -> None:
    if folder := scratch_folder():
        with contextlib.suppress(OSError):
            Path(folder, _SHARING).touch()


def any_is_sharing(folder: Path) -> bool:
    """For the launcher: whether its job shares batches, and so has progress to show."""
    return (folder / _SHARING).exists()


def note_end(file: str, rank: int, has_failed: bool) -> None:
    """For the launcher, so that the other workers do not wait for it."""
    Path(draft := f"{file}.end").write_text(FAILED if has_failed else FINISHED)
    os.replace(draft, Path(file).with_name(_ENDED.format(rank)))


def end_of(rank: int) -> str:
    """FINISHED or FAILED. Empty while it runs, and with no launcher of ours."""
    return read(Path(folder, _ENDED.format(rank))) if (folder := scratch_folder()) else ""


def note_exception() -> None:
    """KeyboardInterrupt comes from a signal, and so counts as a kill."""
    if read(_file) == TRAINING and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        note(RAISED)


def forget_exception(file: str) -> None:
    """For the launcher, as it restarts a worker."""
    if read(file) == RAISED:
        Path(file).write_text(TRAINING)
