"""Reads the script, for what a loop sums and what each sum is divided by, as in `total / len(loader)`."""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hogwild.worker.script_source import Nodes, innermost

# A result of these is in proportion to the value that they are given.
_CONVERSIONS = {"float", "int", "double", "item", "cpu", "detach", "numpy", "sum", "stack", "tensor", "items", "values"}


class Sum(NamedTuple):
    name: str  # a variable or an attribute, which may hold a dict of sums
    is_a_list: bool  # of the terms
    divisors: list[ast.expr]  # those that do not come from the loop
    has_own_count: bool  # it is also divided by something that does, or divides something itself


@functools.lru_cache(maxsize=256)
def sums_of(nodes: Nodes) -> list[Sum]:
    """`nodes` lead to the head of the loop."""
    if not isinstance(loop := innermost(nodes, ast.stmt), ast.For):
        return []
    scope = innermost(nodes, ast.FunctionDef) or nodes[0]
    below = [node for node in _in_order(scope) if _line(node) > (loop.end_lineno or 0)]
    inside = list(_in_order(loop))
    terms = [(*found, node) for node in inside if (found := _added(node))]
    assigned = [name for node in inside if not _added(node) for name in _assigned(node)]
    own = {*assigned, *(name for name, *_ in terms)}
    counts = {name for node in inside + below for _, divisor in _divisions([node]) for name in _names(divisor)}
    sums = []
    for name in dict.fromkeys(name for name, *_ in terms if name not in assigned):
        added = [(term, node) for each, term, node in terms if each == name]
        if any(name in _names(term) for term, _ in added):  # a moving average
            continue
        is_a_list = any(isinstance(node, ast.Call) for _, node in added)
        divisors = list(_divisors(name, below))
        divisors += [] if is_a_list else [each for term, _ in added for each in _divisors_of_term(term, own)]
        if whole := [each for each in divisors if own.isdisjoint(_names(each))]:
            sums.append(Sum(name, is_a_list, whole, len(whole) < len(divisors) or name in counts))
    return sums


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """As they run, and only those of this scope."""
    children = sorted(ast.iter_child_nodes(node), key=lambda each: not isinstance(each, ast.comprehension))
    binds_first = isinstance(node, ast.For | ast.comprehension)
    yield from [node] if binds_first else ()
    for child in children:
        yield from () if isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda) else _in_order(child)
    yield from () if binds_first else [node]


def _line(node: ast.AST) -> int:
    return int(getattr(getattr(node, "target", node), "lineno", 0))  # a comprehension's `for` has none of its own


def _name(node: ast.AST) -> str:
    match node:
        case ast.Subscript(value):
            return _name(value)
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, attribute) if name := _name(owner):
            return f"{name}.{attribute}"
        case ast.Name(name):
            return name
    return ""


def _names(node: ast.AST) -> set[str]:
    return set(map(_name, ast.walk(node))) - {""}


def _added(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The sum, and the term."""
    match node:
        case ast.AugAssign(target, ast.Add(), term) | ast.Call(ast.Attribute(target, "append"), [term]):
            return _name(target), term
        case ast.Assign([target], ast.BinOp(left, ast.Add(), term)) if _name(target) in _in_proportion(left):
            return _name(target), term
    return None


def _assigned(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr | ast.For | ast.comprehension):
        return []
    targets: list[ast.expr] = node.targets if isinstance(node, ast.Assign) else [node.target]
    parts = (part for target in targets for part in ast.walk(target))
    return [name for part in parts if isinstance(getattr(part, "ctx", None), ast.Store) and (name := _name(part))]


def _in_proportion(node: ast.AST) -> set[str]:
    """The names that are its factors or terms."""
    match node:
        case ast.BinOp(left, ast.Mult() | ast.Add(), right):
            return _in_proportion(left) | _in_proportion(right)
        case ast.Call(ast.Name(call), [inner]) | ast.Call(ast.Attribute(inner, call), []) if call in _CONVERSIONS:
            return _in_proportion(inner)
        case ast.Call(ast.Attribute(_, call), [inner]) if call in _CONVERSIONS:
            return _in_proportion(inner)
        case ast.Call(ast.Attribute(inner, "get")):
            return _in_proportion(inner)
    return {_name(node)} - {""}


def _divisions(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in nodes:
        match node:
            case ast.BinOp(dividend, ast.Div(), divisor) | ast.AugAssign(dividend, ast.Div(), divisor):
                yield dividend, divisor


def _divisors_of_term(term: ast.expr, own: set[str]) -> Iterator[ast.expr]:
    """As in `mean += loss / len(loader)`."""
    if isinstance(term, ast.BinOp):
        yield from (divisor for _, divisor in _divisions([term]) if own.isdisjoint(_names(divisor)))


def _divisors(name: str, below: list[ast.AST]) -> Iterator[ast.expr]:
    """In terms of what is known as the loop ends."""
    holders, later = {name}, _Later()
    for node in below:
        for dividend, divisor in _divisions([node]):
            if holders & _in_proportion(dividend):
                yield later.visit(copy.deepcopy(divisor))
        targets, value = _assigned(node), getattr(node, "iter", None) or getattr(node, "value", None)
        if not (targets and value):
            continue
        if holders & _in_proportion(value):
            holders.update(targets)
        elif not (_added(node) or isinstance(getattr(node, "op", None), ast.Mult)):
            holders.difference_update(targets)
        is_plain = isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets)
        later.values |= dict.fromkeys(targets, later.visit(copy.deepcopy(value)) if is_plain else ast.Constant(None))


class _Later(ast.NodeTransformer):
    """Replaces the variables that are set below the loop by their values."""

    def __init__(self) -> None:
        self.values: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node)
