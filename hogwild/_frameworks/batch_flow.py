"""Reads the script, to tell whether a call's arguments are computed from the batch of a loop that is running.

Running it cannot tell: a count of the training's samples is a number like any other.
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from types import FrameType

from hogwild.worker.script_source import Nodes, innermost, nodes_around, script_frames

Stack = list[tuple[FrameType, int]]  # each with the offset of its instruction, innermost first

_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_NO_DATA = {"device", "dtype"}


def current_stack() -> Stack:
    return [(frame, frame.f_lasti) for frame in script_frames()]


def is_of_the_batch(fetched_by: Stack) -> bool:
    """For the script's innermost call. `fetched_by` was the stack as the script took the batch."""
    frames, offsets = script_frames(), dict(fetched_by)
    if (depth := next((n for n, frame in enumerate(frames) if frame in offsets), None)) is None:
        return not frames
    fetch = nodes_around(frames[depth], offsets[frames[depth]])
    return _reaches(fetch, tuple(nodes_around(frame) for frame in frames[depth::-1]))


@functools.lru_cache(maxsize=256)
def _reaches(fetch: Nodes, calls: tuple[Nodes, ...]) -> bool:
    """`calls` go from the frame of the fetch inwards."""
    if not (all(calls) and (statement := innermost(fetch, ast.For, ast.Assign, *_COMPREHENSIONS))):
        return False
    is_a_loop = not isinstance(statement, ast.Assign)
    region = statement if is_a_loop else innermost(fetch, ast.For, ast.While, ast.FunctionDef) or fetch[0]
    of_batch = _names(each for part in getattr(statement, "generators", [statement]) for each in _flow(part)[0])
    assigned = _names(each for node in ast.walk(region) for each in _flow(node)[0])
    scope = innermost(fetch, ast.FunctionDef) or fetch[0]
    earlier_totals = _names(each.target for each in _in_scope(scope) if isinstance(each, ast.AugAssign)) - assigned
    return _is_passed_on(of_batch, region, calls) and not _is_passed_on(earlier_totals, region, calls)


def _is_passed_on(names: set[str], region: ast.AST, calls: tuple[Nodes, ...]) -> bool:
    is_passed = False
    for depth, nodes in enumerate(calls):
        if depth:
            region = innermost(nodes, ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS) or nodes[0]
            parameters = {each.arg for each in ast.walk(region) if isinstance(each, ast.arg)}
            names = names | parameters if is_passed else names - parameters
        names = _computed_from(names, region)
        call = innermost(nodes, ast.Call)
        is_passed = isinstance(call, ast.Call) and bool(names & _names([*call.args, *call.keywords]))
    return is_passed


def _computed_from(names: set[str], region: ast.AST) -> set[str]:
    flows = [tuple(map(_names, _flow(node))) for node in ast.walk(region)]
    while new := {name for targets, sources in flows if sources & names for name in targets} - names:
        names = names | new
    return names


def _flow(node: ast.AST) -> tuple[list[ast.expr], list[ast.expr]]:
    """What it changes, and from what."""
    match node:
        case ast.Assign(targets, value):
            return targets, [value]
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            return [node.target], [node.value]
        case ast.For() | ast.comprehension():
            return [node.target], [node.iter]
        case ast.Expr(ast.Call(ast.Attribute(owner), arguments)):  # such as `append`
            return [owner], arguments
    return [], []


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            found.add(f"self.{node.attr}")
        elif isinstance(node, ast.Name):
            found.add(node.id)
        elif not (isinstance(node, ast.Attribute) and node.attr in _NO_DATA):
            found |= _names(ast.iter_child_nodes(node))
    return found


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from _in_scope(child)
