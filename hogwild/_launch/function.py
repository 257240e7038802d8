"""`hogwild.launch`: a server and workers that each call a function."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hogwild._launch import function_worker, pickling, processes
from hogwild.protocol.errors import HogwildError
from hogwild.worker.discovery.server_process import python_command
from hogwild.worker.warn import warn

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    *args: Any,
    workers: int = 2,
    dir: str | os.PathLike[str] | None = None,
    restarts: int = 3,
) -> list[Result]:
    """Calls `function(*args)` in each of `workers` new processes, beside a server. Returns the results by rank.

    A hogwild optimizer made there finds the server by itself. The workers get copies of the arguments, and of whatever
    the function refers to. With `dir` the server saves there, and resumes from there. A worker that is killed is
    restarted, up to `restarts` times; an exception ends the run, and is raised here.
    """
    if not callable(function):
        raise ValueError(f"launch() takes a function, and then its arguments; got a {type(function).__name__}")
    if function_worker.loading:
        raise HogwildError(
            "launch() ran while a worker was importing its module: put it under `if __name__ == '__main__':`"
        )
    try:
        call = pickling.dumps((function, args, _default_dtype()))
    except (TypeError, pickle.PicklingError, HogwildError) as error:
        raise HogwildError(
            f"cannot send the function, its arguments and the variables that it uses to the workers: {error}."
            " Make that object inside the function"
        ) from error
    with tempfile.TemporaryDirectory(prefix="hogwild-launch-") as name:
        folder = Path(name)
        (folder / function_worker.CALL).write_bytes(call)
        command = python_command(function_worker.__name__, name, *map(str, sys.path))
        directory = None if dir is None else Path(dir)
        code = processes.launch(command, workers, directory=directory, restarts=restarts, raises_again=True)
        results = _results(folder, workers, code)
    if dir is None and all(result is None for result in results):
        warn("the workers trained copies, and nothing was kept: return the weights from the function, or give dir=")
    return results


def _default_dtype() -> Any:
    """If it has been changed. Without it, the function would build another model in a worker than it does here."""
    torch = sys.modules.get("torch")
    return torch.get_default_dtype() if torch and torch.get_default_dtype() != torch.float32 else None


def _results(folder: Path, workers: int, code: int) -> list[Any]:
    for failure in sorted(folder.glob(f"*{function_worker.FAILURE}"), key=lambda path: path.stat().st_mtime_ns):
        raise pickle.loads(failure.read_bytes())
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    files = [folder / f"{rank}{function_worker.RESULT}" for rank in range(workers)]
    if code or not all(file.exists() for file in files):
        raise HogwildError(f"a worker ended, with code {code}, before its function had returned; see its output above")
    return [pickle.loads(file.read_bytes()) for file in files]
