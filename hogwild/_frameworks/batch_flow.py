"""Reads the script, to tell whether a call's arguments come from an evaluation loop, and not from the training.

Running it cannot tell: a count of the training's samples is a number like any other.
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from hogwild.worker.script_source import Nodes, innermost, line_of, nodes_around, nodes_at, script_frames

Stack = dict[tuple[int, CodeType], int]  # each frame's offset. Frames themselves would keep their tensors alive

_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_NO_DATA, _COLLECTS = {"device", "dtype"}, {"append", "extend", "update", "add"}


def _key(frame: FrameType) -> tuple[int, CodeType]:
    return id(frame), frame.f_code


def current_stack() -> Stack:
    return {_key(frame): frame.f_lasti for frame in script_frames()}


def is_from_evaluation(evaluation: Stack, training: Stack) -> bool:
    """For the script's innermost call. Those were the stacks as the script took a batch of each kind."""
    frames = script_frames()
    if (depth := next((n for n, frame in enumerate(frames) if _key(frame) in evaluation), None)) is None:
        return not frames
    key, code = _key(frames[depth]), frames[depth].f_code
    trained = nodes_at(code, training[key]) if key in training else ()
    return _reaches(nodes_at(code, evaluation[key]), trained, tuple(map(nodes_around, frames[depth::-1])))


@functools.lru_cache(maxsize=256)
def _reaches(evaluated: Nodes, trained: Nodes, calls: tuple[Nodes, ...]) -> bool:
    """`calls` go inwards from the innermost frame that was there for the evaluation."""
    if not (all(calls) and (source := _taker(evaluated))):
        return False
    scope, lines = list(_in_scope(innermost(evaluated, ast.FunctionDef) or evaluated[0])), _lines(source, calls[0])
    since = [node for node in scope if line_of(node) in lines]
    before = [node for node in scope if line_of(node) not in lines]
    own = set(_totals(before)) | (_targets(ast.walk(training)) if (training := _taker(trained)) else set())
    own = _computed_from(own, [node for node in before if not isinstance(node, ast.Expr)])
    whole = _targets(getattr(source, "generators", [source])) | set(_totals(ast.walk(source)))
    assignments = (node for node in since if not isinstance(node, ast.AugAssign))
    own -= whole.union(*(_targets([node]) - _names(_flow(node)[1]) for node in assignments))
    return _is_passed_on(whole, since, calls) and not _is_passed_on(own, since, calls)


def _taker(nodes: Nodes) -> ast.AST | None:
    """The loop that took a batch, or the statement that got one or a result of it."""
    statement = innermost(nodes, ast.stmt)
    return statement if isinstance(statement, ast.Assign | ast.For) else innermost(nodes, *_COMPREHENSIONS)


def _lines(source: ast.AST, call: Nodes) -> range:
    last = max(vars(each)["end_lineno"] for each in (source, innermost(call, ast.stmt) or source))
    return range(vars(source)["lineno"], last + 1)


def _totals(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.AugAssign(target):
                yield from _changed(target)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments)) if method in _COLLECTS:
                yield from _changed(owner) if _names(arguments) else ()


def _targets(nodes: Iterable[ast.AST]) -> set[str]:
    assigned = (each for node in nodes if not isinstance(node, ast.Expr) for each in _flow(node)[0])
    return {name for each in assigned for name in _changed(each)}


def _changed(target: ast.AST) -> set[str]:
    return _changed(target.value) if isinstance(target, ast.Subscript) else _names([target])


def _is_passed_on(names: set[str], region: list[ast.AST], calls: tuple[Nodes, ...]) -> bool:
    is_passed = False
    for depth, nodes in enumerate(calls):
        if depth:
            region = list(ast.walk(innermost(nodes, ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS) or nodes[0]))
            parameters = {each.arg for each in region if isinstance(each, ast.arg)}
            names = names | parameters if is_passed else names - parameters
        names = _computed_from(names, region)
        is_passed = bool(names & _names(_given(nodes)))
    return is_passed


def _given(nodes: Nodes) -> list[ast.AST]:
    """With `map`, the call is made as its result is unpacked."""
    if isinstance(call := innermost(nodes, ast.Call), ast.Call):
        return [*call.args, *call.keywords]
    return list(_flow(innermost(nodes, ast.stmt) or nodes[0])[1])


def _computed_from(names: set[str], region: list[ast.AST]) -> set[str]:
    flows = [(set().union(*map(_changed, targets)), _names(sources)) for targets, sources in map(_flow, region)]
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
        case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments)) if method in _COLLECTS:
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
