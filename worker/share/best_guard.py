"""Reads the script, for a test such as `if loss < best:` above the save that it is making, and finds that score."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from hogwild.worker.script_source import Nodes, innermost, nodes_around, number_of, script_frames

_LEAST_INTERVAL = 1  # `now > last + 600` is a timer, and `score > best + 0.01` is not
_HIGHER = {ast.Gt: 1, ast.GtE: 1, ast.Lt: -1, ast.LtE: -1}
_CALLERS = 2  # that tell apart the uses of one early-stopping class
_COPIES = {"deepcopy", "clone"}


class Score(NamedTuple):
    value: float
    sign: int  # 1 if higher is better
    is_kept_in_memory: bool  # the model, and not only in a file
    test: str  # the same after a restart, and for each save that depends on it


class _Guard(NamedTuple):
    depth: int  # of the frame that has its variables
    score: ast.expr
    sign: int
    margins: list[ast.expr]
    alternatives: list[ast.expr]  # as in `or always_save`
    copies: bool
    test: str


def score_of_this_save() -> Score | None:
    """None unless the script saves because a score is its best yet."""
    frames = script_frames()
    for guard in _guards(tuple(map(nodes_around, frames))):
        frame = frames[guard.depth]
        is_timer = any(abs(number_of(each, frame) or 0) >= _LEAST_INTERVAL for each in guard.margins)
        is_forced = any(number_of(each, frame) for each in guard.alternatives)
        if not (is_timer or is_forced) and (value := number_of(guard.score, frame)) is not None:
            return Score(value, guard.sign, guard.copies, guard.test)
    return None


@functools.lru_cache(maxsize=256)
def _guards(stack: tuple[Nodes, ...]) -> list[_Guard]:
    """A flag such as `is_best` may have been set in a caller."""
    found, flags, branches = [], dict[str, int](), list[ast.AST]()
    for depth, nodes in enumerate(stack):
        if not (scope := innermost(nodes, ast.FunctionDef, ast.Module)):
            continue
        conditions = list(_conditions(nodes[nodes.index(scope) :]))
        branches += [each for *_, branch in conditions for each in branch]
        branches += filter(None, [innermost(nodes, ast.stmt)])
        tests = [each for test, sign, _ in conditions for each in _tests(test, sign, [])]
        flags |= {test.id: sign for test, sign, _ in tests if isinstance(test, ast.Name)}
        assignments = list(_assignments(scope))
        tests += [each for name, value in assignments if name in flags for each in _tests(value, flags[name], [])]
        names = {getattr(each, "attr", getattr(each, "id", "")) for node in branches for each in ast.walk(node)}
        for test, sign, alternatives in tests:
            for score, direction, margins in _compared_with_best(test, assignments):
                calls = filter(None, (innermost(each, ast.Call) for each in stack[depth + 1 : depth + _CALLERS + 1]))
                text, copies = "\n".join(map(ast.unparse, [test, *calls])), bool(names & _COPIES)
                found.append(_Guard(depth, score, sign * direction, margins, alternatives, copies, text))
    return found


def _conditions(nodes: Nodes) -> Iterator[tuple[ast.expr, int, list[ast.stmt]]]:
    """The tests that have led to the last node, each with -1 if it was false, and the statements that it let run."""
    for parent, child in zip(nodes, nodes[1:], strict=False):  # noqa: RUF007
        for field in ("body", "orelse"):
            if isinstance(block := getattr(parent, field, None), list) and child in block:
                if isinstance(parent, ast.If):
                    yield parent.test, 1 if field == "body" else -1, block
                    yield from _test_for_later_scores(parent) if field == "body" else ()
                for at, earlier in enumerate(block[: block.index(child)]):
                    if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return | ast.Continue):
                        yield earlier.test, -1, block[at + 1 :]


def _test_for_later_scores(first: ast.If) -> Iterator[tuple[ast.expr, int, list[ast.stmt]]]:
    """After `if best is None:`, an `elif` compares the scores. Of its branches, the one that sets `best` saves."""
    match first:
        case ast.If(ast.Compare(best, [ast.Is()], [ast.Constant(None)]), _, [ast.If() as later]):
            sets_it = any(name == ast.unparse(best) for each in later.body for name, _ in _assignments(each))
            yield later.test, 1 if sets_it else -1, first.body


def _tests(test: ast.expr, sign: int, alternatives: list[ast.expr]) -> Iterator[tuple[ast.expr, int, list[ast.expr]]]:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            yield from _tests(operand, -sign, alternatives)
        case ast.BoolOp(operator, values):
            others = values if isinstance(operator, ast.Or) and sign > 0 else []
            for each in values:
                yield from _tests(each, sign, [*alternatives, *(other for other in others if other is not each)])
        case _:
            yield test, sign, alternatives


def _assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(scope):
        for target in node.targets if isinstance(node, ast.Assign) else ():
            value = node.value  # type: ignore[attr-defined]
            is_parallel = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            pairs = zip(target.elts, value.elts, strict=False) if is_parallel else [(target, value)]  # type: ignore[attr-defined]
            yield from ((ast.unparse(name), each) for name, each in pairs)


def _compared_with_best(
    test: ast.expr, assignments: list[tuple[str, ast.expr]]
) -> Iterator[tuple[ast.expr, int, list[ast.expr]]]:
    """The term that is assigned to another, 1 if the test wants it higher, and the remaining terms."""
    match test:  # as in `loss <= min(losses)`
        case ast.Compare(score, [ast.Eq() | ast.Lt() | ast.LtE()], [ast.Call(ast.Name("min"), [_])]):
            yield _bare(score), -1, []
        case ast.Compare(score, [ast.Eq() | ast.Gt() | ast.GtE()], [ast.Call(ast.Name("max"), [_])]):
            yield _bare(score), 1, []
    if not (isinstance(test, ast.Compare) and len(test.ops) == 1 and (higher := _HIGHER.get(type(test.ops[0])))):
        return
    terms = {
        ast.unparse(node): (node, sign) for node, sign in [*_terms(test.left, 1), *_terms(test.comparators[0], -1)]
    }
    for best, value in assignments:
        is_extreme = isinstance(value, ast.Call) and ast.unparse(value.func) in ("min", "max")
        for new in value.args if isinstance(value, ast.Call) and is_extreme else [value]:
            if best in terms and (name := ast.unparse(_bare(new))) in terms and terms[name][1] != terms[best][1]:
                margins = [node for other, (node, _) in terms.items() if other not in (name, best)]
                yield terms[name][0], higher * terms[name][1], margins


def _terms(node: ast.expr, sign: int) -> Iterator[tuple[ast.expr, int]]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield from _terms(left, sign)
            yield from _terms(right, -sign if isinstance(operator, ast.Sub) else sign)
        case ast.BinOp(left, ast.Mult()):  # as in `best * 0.99`
            yield from _terms(left, sign)
        case _:
            yield _bare(node), sign


def _bare(node: ast.expr) -> ast.expr:
    match node:
        case ast.NamedExpr(ast.Name(name)):
            return ast.Name(name, ast.Load())
        case ast.Call(ast.Name("float"), [inner]) | ast.Call(ast.Attribute(inner, "item" | "detach" | "cpu"), []):
            return _bare(inner)
    return node
