"""Finds the place in the script's source that a frame has reached."""

import ast
import functools
import inspect
import itertools
import linecache
import traceback
from types import CodeType, FrameType

from hogwild.worker.warn import is_a_library

Nodes = tuple[ast.AST, ...]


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
