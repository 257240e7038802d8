"""Finds the place in the script's source that a frame has reached, and the values of its expressions there."""

import ast
import ctypes
import functools
import inspect
import itertools
import linecache
import math
import numbers
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from hogwild.worker.warn import is_a_library

Nodes = tuple[ast.AST, ...]

_PURE_CALLS = {"len", "float", "int", "min", "max", "size", "ceil"}


def script_frames() -> list[FrameType]:
    """This thread's, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if not is_a_library(frame)]


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has been edited since, or is a notebook's cell
        return None


@functools.lru_cache(maxsize=1024)
def _around(code: CodeType, file: str, offset: int) -> Nodes:
    line, last_line, column, last_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    tree = _parsed("".join(linecache.getlines(file)))
    if not (tree and line and last_line) or column is None or last_column is None:
        return ()

    def spans(node: ast.AST) -> bool:
        at = vars(node)
        begins_before = "lineno" in at and (at["lineno"], at["col_offset"]) <= (line, column)
        return begins_before and (last_line, last_column) <= (at["end_lineno"], at["end_col_offset"])

    found = tuple(filter(spans, ast.walk(tree)))
    return (tree, *found) if found else ()


def nodes_at(code: CodeType, offset: int) -> Nodes:
    """From the module down to the instruction at that offset. Empty with no source."""
    return _around(code, code.co_filename, offset)


def nodes_around(frame: FrameType) -> Nodes:
    return nodes_at(frame.f_code, frame.f_lasti)


def innermost(nodes: Nodes, *kinds: type[ast.AST]) -> ast.AST | None:
    return next((each for each in reversed(nodes) if isinstance(each, kinds)), None)


def line_of(node: ast.AST) -> int:
    return int(getattr(getattr(node, "target", node), "lineno", 0))  # a comprehension's `for` has none of its own


def value_of(expression: str, frame: FrameType) -> Any:
    """None if it has none yet."""
    try:
        return eval(expression, frame.f_globals, frame.f_locals)
    except (NameError, AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RuntimeError):
        return None


def number_of(node: ast.expr, frame: FrameType) -> float | None:
    """It makes none of the script's own calls."""
    for each in ast.walk(node):
        is_a_call = isinstance(each, ast.Call) and ast.unparse(each.func).rpartition(".")[2] not in _PURE_CALLS
        if is_a_call or isinstance(each, ast.NamedExpr | ast.Compare):
            return None
    value = value_of(ast.unparse(node), frame)
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return float(value) if isinstance(value, numbers.Real) and not math.isnan(value) else None


def assign(name: str, value: object, frame: FrameType) -> None:
    """To a variable or an attribute, as a debugger does."""
    owner, _, attribute = name.rpartition(".")
    if owner:
        setattr(value_of(owner, frame), attribute, value)
    elif name in (variables := frame.f_locals):
        variables[name] = value
        if sys.version_info < (3, 13):  # since then, that writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    else:
        frame.f_globals[name] = value
