"""Imports one of our modules once a library has been, whether the script imports that before hogwild or after."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, library: str, ours: str) -> None:
        self._library, self._ours, self._is_finding = library, ours, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._library or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self._ours)

            vars(spec.loader)["exec_module"] = execute_both
        return spec


def import_after(library: str, ours: str) -> None:
    if library in sys.modules:
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _Finder(library, ours))
