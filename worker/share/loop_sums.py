"""Reads the script, for what a loop sums and what each sum is divided by, as in `total / len(loader)`."""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hogwild.worker.script_source import Nodes, innermost, line_of

# A result of these is in proportion to the value that they are given.
_CONVERSIONS = {
    "float", "int", "double", "item", "cpu", "detach", "numpy", "sum", "stack", "cat", "tensor", "items", "values",
}  # fmt: skip
_COLLECTS = "append", "update"
_CARRIED = ast.Name, ast.Attribute, ast.Subscript, ast.BinOp  # a sum that starts from one goes on from earlier epochs


class Sum(NamedTuple):
    name: str  # a variable or an attribute, which may hold a dict of sums
    divisors: list[ast.expr]  # those that do not come from the loop
    counts: set[str]  # the other sums that it is divided by
    places: set[int | None]  # where the function returns it: in a tuple, or alone
    can_be_scaled: bool  # it is no list, and is used with no count that would stay as it is
    is_of_one_epoch: bool


class ScriptLoop(NamedTuple):
    iterable: ast.expr
    sums: list[Sum]


@functools.lru_cache(maxsize=256)
def loop_at(nodes: Nodes) -> ScriptLoop | None:
    """`nodes` lead to what takes a batch."""
    if not (statement := innermost(nodes, ast.stmt)):
        return None
    if isinstance(statement, ast.For):
        return ScriptLoop(statement.iter, list(_sums(statement, nodes)))
    for each in nodes[-1], *getattr(nodes[-1], "args", ()):
        if isinstance(each, ast.ListComp | ast.GeneratorExp):
            divisors, places = _uses({_name(each)}, _from_line(nodes, line_of(statement)))
            return ScriptLoop(each.generators[0].iter, [Sum(_name(each), divisors, set(), places, False, True)])
    return None


def divisors_in_caller(nodes: Nodes, places: set[int | None]) -> list[ast.expr]:
    """`nodes` lead to the call."""
    if not (places and (statement := innermost(nodes, ast.stmt))):
        return []
    if not (isinstance(statement, ast.Assign) and statement.value is nodes[-1]):
        return [divisor for dividend, divisor in _divisions(nodes) if dividend is nodes[-1]]
    parts = _parts(statement.targets[0])
    holders = {_name(parts[place]) for place in places & parts.keys()}
    divisors = _uses(holders, _from_line(nodes, (statement.end_lineno or 0) + 1))[0]
    return [each for each in divisors if _names(each).isdisjoint(_assigned(statement))]


def _sums(loop: ast.For, nodes: Nodes) -> Iterator[Sum]:
    inside, below = list(_in_order(loop)), _from_line(nodes, (loop.end_lineno or 0) + 1)
    terms = [(*found, node) for node in inside if (found := _added(node))]
    assigned = {name for node in inside if not _added(node) for name in _assigned(node)}
    averages = {name for name, term, _ in terms if name in _names(term)}
    lists = {name for name, _, node in terms if getattr(getattr(node, "func", None), "attr", "") in _COLLECTS}
    own = assigned | {name for name, *_ in terms}
    around = innermost(nodes[: nodes.index(loop)], ast.For, ast.While, ast.FunctionDef) or nodes[0]
    above = (node for node in _in_order(around) if line_of(node) < loop.lineno)
    reset = {
        name for node in above if not isinstance(getattr(node, "value", None), _CARRIED) for name in _assigned(node)
    }
    indices = {name for node in below if isinstance(node, ast.Subscript) for name in _names(node.slice)}
    unscaled = assigned | averages | lists | (own & indices)
    returned = {name for node in below if isinstance(node, ast.Return) for name in _names(node)}
    for name in dict.fromkeys(name for name, *_ in terms if name and name not in assigned | averages):
        divisors, places = _uses({name}, below)
        divisors += [each for added, term, _ in terms if added == name for each in _divisors_of_term(term, own)]
        used_with = set().union(*map(_names, divisors), returned & _enumerated(loop) if places else ())
        can_be_scaled = name not in unscaled and used_with.isdisjoint(unscaled | (own - reset))
        from_outside = [each for each in divisors if own.isdisjoint(_names(each))]
        yield Sum(name, from_outside, used_with & own, places, can_be_scaled, name in reset)


def _parts(node: ast.expr) -> dict[int | None, ast.expr]:
    return dict([(None, node), *enumerate(getattr(node, "elts", ()))])


def _enumerated(loop: ast.For) -> set[str]:
    is_enumerated = "enumerate" in _names(loop.iter) and isinstance(loop.target, ast.Tuple)
    return _names(vars(loop.target)["elts"][0]) if is_enumerated else set()


def _from_line(nodes: Nodes, line: int) -> list[ast.AST]:
    return [node for node in _in_order(innermost(nodes, ast.FunctionDef) or nodes[0]) if line_of(node) >= line]


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """As they run, and only those of this scope."""
    children = sorted(ast.iter_child_nodes(node), key=lambda each: not isinstance(each, ast.comprehension))
    binds_first = isinstance(node, ast.For | ast.comprehension)
    yield from [node] if binds_first else ()
    for child in children:
        yield from () if isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda) else _in_order(child)
    yield from () if binds_first else [node]


def _name(node: ast.AST) -> str:
    match node:
        case ast.Subscript(value):
            return _name(value)
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, attribute) if name := _name(owner):
            return f"{name}.{attribute}"
        case ast.Name(name):
            return name
        case ast.ListComp() | ast.GeneratorExp():
            return ast.unparse(node)
    return ""


def _names(node: ast.AST) -> set[str]:
    return set(map(_name, ast.walk(node))) - {""}


def _added(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The sum, and the term."""
    match node:
        case ast.AugAssign(target, ast.Add(), term) | ast.Call(ast.Attribute(target, "append" | "add_"), [term]):
            return _name(target), term
        case ast.Call(ast.Attribute(meter, "update"), [term, *_]):  # the usual `AverageMeter`
            return f"{_name(meter)}.sum", term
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


def _uses(names: set[str], below: list[ast.AST]) -> tuple[list[ast.expr], set[int | None]]:
    """What they are divided by, in terms of what is known above, and where they are returned."""
    holders, later, divisors, places = set(names), _Later(), [], set[int | None]()
    for node in below:
        for dividend, divisor in _divisions([node]):
            if holders & _in_proportion(dividend):
                divisors.append(later.visit(copy.deepcopy(divisor)))
        targets, value = _assigned(node), getattr(node, "iter", None) or getattr(node, "value", None)
        if isinstance(node, ast.Return) and value:
            places.update(place for place, part in _parts(value).items() if holders & _in_proportion(part))
        if not (targets and value):
            continue
        if holders & _in_proportion(value):
            holders.update(targets)
        elif not (_added(node) or isinstance(getattr(node, "op", None), ast.Mult)):
            holders.difference_update(targets)
        is_plain = isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets)
        later.values |= dict.fromkeys(targets, later.visit(copy.deepcopy(value)) if is_plain else ast.Constant(None))
    return divisors, places


class _Later(ast.NodeTransformer):
    """Replaces the variables that are set below the loop by their values."""

    def __init__(self) -> None:
        self.values: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node)
