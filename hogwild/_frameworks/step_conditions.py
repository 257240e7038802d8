"""Finds a script that needs each worker to see every step, as under DDP.

With shared steps a worker may skip a `global_step`, or see it twice. Then `if global_step == 500: self.scale = 2` would
miss it. Whether the steps are shared must be settled before the first one, so this reads the hooks' source.
"""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator

_COUNTERS = {"global_step", "batch_idx"}
_LIBRARIES = {"hogwild", "torch", "lightning", "transformers", "trl", "sentence_transformers", "builtins"}
_PICKING = ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.Mod
_CHANGING_CALLS = {"setattr", "train", "eval", "freeze", "unfreeze"}
_REACH_EVERY_WORKER = {"requires_grad", "should_stop", "should_training_stop"}


def find_change_at_one_step(owners: Iterable[object], hooks: Iterable[str]) -> str:
    """Returns the file and line of a condition that has the script change an attribute at certain steps, if any."""
    for kind in map(type, owners):
        for name in _reached(kind, hooks):
            for file, function in _definitions(kind, name):
                counters = _counters_in(function)
                for node in (each for each in ast.walk(function) if isinstance(each, ast.If)):
                    if _picks_steps(node.test, counters) and _changes(kind, [*node.body, *node.orelse]):
                        return f"{file}:{node.lineno}"
    return ""


def _definitions(kind: type, name: str) -> Iterator[tuple[str, ast.AST]]:
    """The script's own, in the class and its bases."""
    for base in kind.__mro__:
        if inspect.isfunction(found := vars(base).get(name)) and base.__module__.partition(".")[0] not in _LIBRARIES:
            with contextlib.suppress(OSError, SyntaxError):  # it has no file, or a string spoils its indentation
                lines, first = inspect.getsourcelines(found)
                tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
                yield inspect.unwrap(found).__code__.co_filename, tree


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in found} - {""}


def _reached(kind: type, names: Iterable[str]) -> list[str]:
    """Those methods, and all that they name."""
    reached = sorted(names)
    for name in reached:
        reached += sorted(_names(function for _, function in _definitions(kind, name)).difference(reached))
    return reached


def _counters_in(function: ast.AST) -> set[str]:
    """With the variables that are worked out from them."""
    counters = set(_COUNTERS)
    for each in ast.walk(function):
        if isinstance(each, ast.Assign) and not isinstance(each.value, ast.Call) and _names([each.value]) & counters:
            counters |= {target.id for target in each.targets if isinstance(target, ast.Name)}
    return counters


def _picks_steps(test: ast.AST, counters: set[str]) -> bool:
    """`>=` does not, since it holds for whatever step a worker makes next."""
    for each in ast.walk(test):
        operators = each.ops if isinstance(each, ast.Compare) else [each.op] if isinstance(each, ast.BinOp) else []
        if any(isinstance(op, _PICKING) for op in operators) and _names([each]) & counters:
            return True
    return False


def _changes(kind: type, body: list[ast.stmt]) -> bool:
    called = (function for name in _reached(kind, _names(body)) for _, function in _definitions(kind, name))
    for each in (each for node in (*body, *called) for each in ast.walk(node)):
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store) and each.attr not in _REACH_EVERY_WORKER:
            return True
        if isinstance(each, ast.Call) and _names([each.func]) & _CHANGING_CALLS:
            return True
    return False
