"""A worker of `hogwild.launch`. It takes the call from a private folder, and leaves its outcome there."""

import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from hogwild._launch.failures import USAGE_ERROR
from hogwild.protocol.errors import HogwildError
from hogwild.worker.job import rank

CALL, RESULT, FAILURE = "call", ".result", ".failure"
loading = False


def main() -> int:
    global loading
    folder, sys.path[:] = Path(sys.argv[1]), sys.argv[2:]
    del sys.argv[1:]
    try:
        loading = True
        function, args, dtype = pickle.loads((folder / CALL).read_bytes())
        loading = False
        if dtype:  # unpickling it has imported torch
            sys.modules["torch"].set_default_dtype(dtype)
        result = function(*args)
        _close_optimizers(failed=False)  # first, so that a model in the result holds the true weights
        _leave(folder / f"{rank()}{RESULT}", cloudpickle.dumps(result))
    except Exception as error:
        text = traceback.format_exc()
        _leave(folder / f"{rank()}{FAILURE}", _pickled(error, text))
        _close_optimizers(failed=True)
        print(text, end="", file=sys.stderr)  # for its log
        return USAGE_ERROR  # so that it is not restarted
    return 0


def _close_optimizers(failed: bool) -> None:
    if lifetime := sys.modules.get("hogwild.worker.optim.lifetime"):  # importing it would load torch
        lifetime.close_all(asked=not failed, failed=failed)


def _pickled(error: Exception, text: str) -> bytes:
    where = f"In worker {rank()}:\n{text}"
    try:
        error.add_note(where)
        pickle.loads(content := cloudpickle.dumps(error))
    except Exception:  # many exception classes cannot be rebuilt
        return pickle.dumps(HogwildError(where))
    return bytes(content)


def _leave(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)
