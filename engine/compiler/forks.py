"""Spreads compiling over the cores. numba and LLVM each compile one thing at a time in a process."""

import ctypes
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import IO, TypeVar

Result = TypeVar("Result")
_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Linux then kills this process when the thread that started it ends, since nobody would read its result."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _start(job: Callable[[], object]) -> tuple[int, IO[bytes]]:
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, open(reading, "rb")
    try:
        end_with_parent()
        os.setsid()  # Linux divides a busy CPU among sessions, so in one session all the forks would get one share
        os.close(reading)
        with open(writing, "wb") as pipe:
            pickle.dump(job(), pipe)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs the first job here, and each other in a fork. If a fork fails, this process ends in the same way."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if a script ignores it, so do we, and then no fork has an exit code
    forks = [_start(job) for job in jobs[1:]]
    results = [jobs[0]()]
    for child, pipe in forks:
        with pipe:
            content = pipe.read()
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
            signal.raise_signal(-code)
        if code:
            os._exit(1)
        results.append(pickle.loads(content))
    return results
