"""Finds the script's own functions that its hooks can reach, and parses them."""

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
import site
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = {
    "hogwild", "torch", "torchmetrics", "numpy", "lightning", "lightning_utilities", "transformers", "accelerate",
    "datasets", "peft", "trl", "sentence_transformers", *sys.stdlib_module_names - {"__main__"},
}  # fmt: skip
_INSTALLED = *site.getsitepackages(), site.getusersitepackages()

SET_BY_CALLS = dict.fromkeys(("train", "eval", "freeze", "unfreeze"), "training")  # the attribute that each sets
NOT_DATA = {"self", "pl_module", "model", "min", "max", "math", "np"}  # names that a step does not get from its batch


def _module_of(defined: object) -> str:
    return str(defined.__name__ if isinstance(defined, ModuleType) else getattr(defined, "__module__", "builtins"))


def _package_of(defined: object) -> str:
    return _module_of(defined).partition(".")[0]


def is_scripts(defined: object) -> bool:
    """For a class, a function or a module: whether it is from outside Python and the frameworks."""
    return _package_of(defined) not in _LIBRARIES


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in found} - {""}


@dataclasses.dataclass(frozen=True)
class Function:
    defined: FunctionType
    given: int = 0  # its first arguments, by `functools.partial`

    @functools.cached_property
    def tree(self) -> ast.AST | None:
        """None if it has no source, as under `python -c`."""
        with contextlib.suppress(OSError, SyntaxError):
            lines, first = inspect.getsourcelines(self.defined)
            source = "".join(lines)
            is_indented = source[0].isspace()  # dedenting would fail on a string that begins at the margin
            return ast.increment_lineno(ast.parse("if 1:\n" * is_indented + source), first - 1 - is_indented)
        return None

    @functools.cached_property
    def codes(self) -> list[CodeType]:
        """Its own, and those of the functions inside it."""
        codes = [self.defined.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
        return codes

    @functools.cached_property
    def names(self) -> set[str]:
        return {name for each in self.codes for name in (*each.co_names, *each.co_varnames, *each.co_freevars)}

    def outer_values(self) -> Iterator[tuple[str, object]]:
        """Those that it names, of its module and of the functions around it."""
        defined = self.defined
        yield from ((name, defined.__globals__[name]) for name in sorted(self.names & defined.__globals__.keys()))
        for name, cell in zip(defined.__code__.co_freevars, defined.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                yield name, cell.cell_contents


class ScriptCode:
    """A name stands for every function that has it, since which one is called depends on the values."""

    def __init__(self, owners: Collection[object]) -> None:
        self._packages = {_package_of(kind) for each in owners for kind in type(each).__mro__}
        self._by_name: dict[str, list[Function]] = collections.defaultdict(list)
        self._seen: dict[int, object] = {}
        self._read: set[Function] = set()
        for each in owners:
            self._add("", each, is_owner=True)

    def _is_own(self, defined: object) -> bool:
        """An installed package is a library, unless one of the hooks' owners is from it."""
        is_installed = str(getattr(sys.modules.get(_module_of(defined)), "__file__", "")).startswith(_INSTALLED)
        return is_scripts(defined) and (_package_of(defined) in self._packages or not is_installed)

    def _add(self, name: str, value: object, is_owner: bool = False) -> None:
        value = value.fget if isinstance(value, property) else value
        value, given = (value.func, len(value.args)) if isinstance(value, functools.partial) else (value, 0)
        value = value.__func__ if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod) else value
        if inspect.isfunction(value):
            if self._is_own(inner := inspect.unwrap(value)) and inspect.isfunction(inner):
                self._by_name[name] += {Function(inner, given)}.difference(self._by_name[name])
            return
        is_definition = isinstance(value, type | ModuleType)
        if not (is_owner or self._is_own(value if is_definition else type(value))):
            return
        if not is_definition and callable(value):
            self._add(name, inspect.getattr_static(value, "__call__"))
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            for kind in value.__mro__[1:] if isinstance(value, type) else () if is_definition else type(value).__mro__:
                self._add("", kind)
            for key, each in list(getattr(value, "__dict__", {}).items()):
                self._add(key, each)

    def named(self, names: Iterable[str]) -> list[Function]:
        return [each for name in sorted(names) for each in self._by_name.get(name, ())]

    def reached(self, names: Iterable[str]) -> list[Function]:
        """The functions with those names, and all that they name."""
        reached = list(dict.fromkeys(self.named(names)))
        for function in reached:
            if function not in self._read:
                self._read.add(function)
                for name, value in function.outer_values():
                    self._add(name, value)
            reached += [each for each in dict.fromkeys(self.named(function.names)) if each not in reached]
        return reached
