"""Names for the user's own code, such as `module:Name` or `file.py:Name`, that a fresh process can follow."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from hogwild.worker.a3c.settings import UsageError

_FILE_PREFIX = "_hogwild_file_"
_KNOWN = "gymnasium.envs.", "hogwild.worker.a3c.networks."
_loading: list[Path] = []
named_here: set[str] = set()  # the references that the user has given in this process


def reference_to(thing: Any) -> str:
    """The reference to a class or function; text is taken to be one already."""
    if isinstance(thing, str):
        source, _, name = thing.rpartition(":")
        # An absolute path lets a run be resumed or played from any folder.
        return f"{Path(source).resolve()}:{name}" if source.endswith(".py") else thing
    name = getattr(thing, "__qualname__", "")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not thing or not Path(file).is_file():
        raise UsageError(
            f"worker processes cannot import {name or type(thing).__name__ + ' objects'}: "
            "pass a class or function that is defined at the top level of a .py file"
        )
    return f"{Path(file).resolve() if module.__name__ == '__main__' else module.__name__}:{name}"


def check_trusted(references: Iterable[str | None]) -> None:
    """For those that a stored run names, since whoever made it could have named any code."""
    if foreign := [each for each in references if each and each not in named_here and not _is_known_class(each)]:
        raise UsageError(
            f"that run names {' and '.join(map(repr, foreign))}, and importing that runs its code. If you trust the"
            " run, add --trust (trust=True in Python)"
        )


def _is_known_class(reference: str) -> bool:
    """Or a registered id. Other things in the same modules could be made to run anything."""
    source, _, name = reference.rpartition(":")
    if source in ("", "ale_py"):
        return True
    if source.endswith(".py") or not f"{source}.".startswith(_KNOWN):
        return False
    found = getattr(import_source(source), name, None)
    return found is None or (isinstance(found, type) and f"{found.__module__}.".startswith(_KNOWN))


def import_source(source: str) -> ModuleType:
    """Import the part of a reference before its colon."""
    if source.endswith(".py"):
        return _import_file(Path(source).resolve())
    if os.getcwd() not in sys.path:  # `python -m` looks there, but an installed command does not
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(source)
    except ImportError as error:
        raise UsageError(f"cannot import {source}: {error}") from None


def refuse_while_importing() -> None:
    """Without this, an unguarded script would start workers that each start more workers."""
    if _loading:
        raise UsageError(f'{_loading[-1]} trains when imported: put that under `if __name__ == "__main__":`')


def _import_file(path: Path) -> ModuleType:
    name = _FILE_PREFIX + path.stem
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"cannot import {path}: there is no such file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the modules beside it
    _loading.append(path)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _loading.pop()
    return module
