"""Reads the source of a script's hooks, for the attributes that they change only at certain steps or epochs.

With shared steps a worker may skip a `global_step`, and then `if global_step == 500: self.scale = 2` would miss it.
Whether the steps are shared must be settled before the first one, so running the hooks cannot tell.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
from collections.abc import Iterable, Iterator

_STEPS = frozenset({"global_step", "batch_idx"})
_STEPS_AND_EPOCHS = _STEPS | {"current_epoch", "epoch"}
_LIBRARIES = {"hogwild", "torch", "lightning", "transformers", "trl", "sentence_transformers", "builtins"}
_PICKING = ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.Mod  # not `>=`, which holds for whatever step comes next
_SET_BY_CALLS = dict.fromkeys(("train", "eval", "freeze", "unfreeze"), "training")
_REACH_EVERY_WORKER = {"requires_grad", "should_stop", "should_training_stop"}


class Hooks:
    def __init__(self, owners: Iterable[object]) -> None:
        bases = {base: None for each in owners for base in type(each).__mro__}
        self._classes = [each for each in bases if each.__module__.partition(".")[0] not in _LIBRARIES]
        self._definitions = functools.cache(lambda name: list(self._parse(name)))

    def first_change_at_a_step(self, hooks: Iterable[str]) -> str:
        """Returns the file and line of its condition, if there is one."""
        return next((line for line, _ in self._changes_under_conditions(hooks, _STEPS)), "")

    def changed_at_times(self, hooks: Iterable[str]) -> set[str]:
        """The names of the attributes that they set at certain steps or epochs."""
        return {name for _, names in self._changes_under_conditions(hooks, _STEPS_AND_EPOCHS) for name in names}

    def changed(self, hooks: Iterable[str]) -> set[str]:
        """The names of all that they set."""
        return self._set_in([function for name in hooks for _, function in self._definitions(name)])

    def _parse(self, name: str) -> Iterator[tuple[str, ast.AST]]:
        for found in filter(inspect.isfunction, (vars(each).get(name) for each in self._classes)):
            with contextlib.suppress(OSError, SyntaxError):  # it has no file, or a string spoils its indentation
                lines, first = inspect.getsourcelines(found)
                tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
                yield inspect.unwrap(found).__code__.co_filename, tree

    def _reached(self, names: Iterable[str]) -> list[tuple[str, ast.AST]]:
        """Those methods, and all that they name."""
        reached = sorted(names)
        for name in reached:
            reached += sorted(_names(function for _, function in self._definitions(name)).difference(reached))
        return [each for name in reached for each in self._definitions(name)]

    def _changes_under_conditions(self, hooks: Iterable[str], counts: frozenset[str]) -> Iterator[tuple[str, set[str]]]:
        for file, function in self._reached(hooks):
            counters = _with_variables(counts, function)
            for node in (each for each in ast.walk(function) if isinstance(each, ast.If)):
                body: list[ast.AST] = [*node.body, *node.orelse]
                if any(isinstance(each, ast.Return) for each in body):  # so the rest depends on it too
                    body += (each for each in ast.walk(function) if getattr(each, "lineno", 0) > node.lineno)
                if _picks(node.test, counters) and (names := self._set_in(body)):
                    yield f"{file}:{node.lineno}", names

    def _set_in(self, body: list[ast.AST]) -> set[str]:
        names = set()
        for node in (*body, *(function for _, function in self._reached(_names(body)))):
            for each in ast.walk(node):
                match each:
                    case ast.Attribute(attr=name, ctx=ast.Store()):
                        names.add(name)
                    case ast.Call(func=ast.Attribute(attr=method)) if method in _SET_BY_CALLS:
                        names.add(_SET_BY_CALLS[method])
                    case ast.Call(func=ast.Name(id="setattr"), args=[_, given, _]):
                        names.add(str(getattr(given, "value", "")))
        return names - _REACH_EVERY_WORKER


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in found} - {""}


def _with_variables(counts: frozenset[str], function: ast.AST) -> set[str]:
    """And those that are worked out from them."""
    counters = set(counts)
    for each in ast.walk(function):
        if isinstance(each, ast.Assign) and not isinstance(each.value, ast.Call) and _names([each.value]) & counters:
            counters |= {target.id for target in each.targets if isinstance(target, ast.Name)}
    return counters


def _picks(test: ast.AST, counters: set[str]) -> bool:
    for each in ast.walk(test):
        operators = each.ops if isinstance(each, ast.Compare) else [each.op] if isinstance(each, ast.BinOp) else []
        if any(isinstance(op, _PICKING) for op in operators) and _names([each]) & counters:
            return True
    return False
