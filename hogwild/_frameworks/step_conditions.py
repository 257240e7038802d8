"""Reads a script's hooks, for the attributes that they change only at certain steps or epochs.

With shared steps a worker may skip a `global_step`, and then `if global_step == 500: self.scale = 2` would miss it.
Whether the steps are shared must be settled before the first one, so running the hooks cannot tell.
"""

import ast
from collections.abc import Collection, Iterable, Iterator

from hogwild._frameworks import bytecode
from hogwild._frameworks.script_code import NOT_DATA, SET_BY_CALLS, Function, ScriptCode, names_in

_STEPS = frozenset({"global_step", "batch_idx"})
_STEPS_AND_EPOCHS = _STEPS | {"current_epoch", "epoch"}
_PICKING = ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.Mod  # not `>=`, which holds for whatever step comes next
_CHANGING_CALLS = {"append", "extend", "insert", "add", "update", "pop", "remove", "discard", "clear"}
_REACH_EVERY_WORKER = {"requires_grad", "should_stop", "should_training_stop", "param_groups"}


class Hooks:
    def __init__(self, owners: Collection[object], step_hooks: Iterable[str], epoch_hooks: Iterable[str]) -> None:
        self._code = code = ScriptCode(owners)
        self._of_steps, self._epoch_hooks = code.reached(step_hooks), list(epoch_hooks)
        self.functions = list(dict.fromkeys([*self._of_steps, *code.reached(epoch_hooks)]))
        self.read_in_steps = {name for each in self._of_steps for name in _read_in(each)}

    def first_change_at_a_step(self) -> str:
        """Returns the file and line of its condition, if there is one."""
        return next((line for line, _ in self._changes_under_conditions(self._of_steps, _STEPS)), "")

    def first_counter(self) -> str:
        """Returns the file and line where a step advances a count of its own, as for annealing, if one does."""
        used = {name for each in self._of_steps for name in (_computed_with(each.tree) if each.tree else each.names)}
        for each in self._of_steps:
            for line, name in _advanced_in(each.tree) if each.tree else bytecode.advanced_by(each):
                if name in used:
                    return f"{each.defined.__code__.co_filename}:{line}"
        return ""

    def carried_over(self) -> set[str]:
        """The names of what a step sets, and the next may read."""
        return (self._set_in([], self._of_steps) & self.read_in_steps) - {"training"}

    def changed_at_times(self) -> set[str]:
        """The names of the attributes that they set at certain steps or epochs."""
        found = self._changes_under_conditions(self.functions, _STEPS_AND_EPOCHS)
        return {name for _, names in found for name in names}

    def changed_between_steps(self) -> set[str]:
        """The names of all that the hooks for epochs set."""
        return self._set_in([], self._code.reached(self._epoch_hooks))

    def _changes_under_conditions(
        self, functions: list[Function], counts: frozenset[str]
    ) -> Iterator[tuple[str, set[str]]]:
        for function, counters in self._counters(functions, counts).items():
            code = function.defined.__code__
            if function.tree is None:  # so any change may be under any condition
                picks = bytecode.has_picking(function, counters)
                if picks and (names := self._set_in([], [function, *self._code.reached(function.names)])):
                    yield f"{code.co_filename}:{code.co_firstlineno}", names
                continue
            for line, body in _under_conditions(function.tree, counters):
                if names := self._set_in(body, self._code.reached(names_in(body)), _globals_in(function.tree)):
                    yield f"{code.co_filename}:{line}", names

    def _counters(self, functions: list[Function], counts: frozenset[str]) -> dict[Function, set[str]]:
        """In each, the names of the counts, and of the variables and parameters that they are passed on to."""
        found, size = {each: set(counts) for each in functions}, 0
        while size < (size := sum(map(len, found.values()))):
            for function, counters in found.items():
                if function.tree is None:
                    for each in self._code.named(function.names) if function.names & counters else ():
                        found.get(each, set()).update(each.defined.__code__.co_varnames)
                    continue
                for node in ast.walk(function.tree):
                    match node:
                        case ast.Assign(targets=targets, value=value) if _is_from(value, counters):
                            counters |= {getattr(each, "attr", getattr(each, "id", "")) for each in targets}
                        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                            for each in self._code.named([name]):
                                found.get(each, set()).update(_parameters_given(each, node, counters))
        return found

    def _set_in(self, body: list[ast.AST], called: list[Function], declared: Iterable[str] = ()) -> set[str]:
        names = {name for each in called if each.tree is None for name in bytecode.stored_by(each)}
        parts = [(each, set(declared)) for each in body] + [(f.tree, _globals_in(f.tree)) for f in called if f.tree]
        for node, outer in ((node, outer) for part, outer in parts for node in ast.walk(part)):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    names.add(name)
                case ast.Name(id=name, ctx=ast.Store()) if name in outer:
                    names.add(name)
                case ast.Call(func=ast.Attribute(attr=method)) if method in SET_BY_CALLS:
                    names.add(SET_BY_CALLS[method])
                case ast.Call(func=ast.Name(id="setattr"), args=[_, given, _]):
                    names.add(str(getattr(given, "value", "")))
            # A container that the steps only add to is a log.
            names |= {_changed_container(node)} & self.read_in_steps
        return names - _REACH_EVERY_WORKER


def _under_conditions(function: ast.AST, counters: set[str]) -> Iterator[tuple[int, list[ast.AST]]]:
    """The line of each condition that picks certain counts, with the code that depends on it."""
    for node in ast.walk(function):
        match node:
            case ast.If(test=test) | ast.While(test=test) if _picks(test, counters):
                body: list[ast.AST] = [*node.body, *node.orelse]
                if any(isinstance(each, ast.Return | ast.Continue) for each in body):  # so the rest depends on it too
                    body += (each for each in ast.walk(function) if getattr(each, "lineno", 0) > node.lineno)
                yield node.lineno, body
            case ast.Match(subject=subject) if _is_from(subject, counters):
                yield node.lineno, list(node.cases)
            case ast.AugAssign(value=value) if _picks(value, counters):
                yield node.lineno, [node]
            case ast.Assign(targets=targets, value=value) if _picks(value, counters):
                if {getattr(each, "attr", "") for each in targets} & names_in([value]):  # otherwise it is set afresh
                    yield node.lineno, [node]


def _advanced_in(function: ast.AST) -> Iterator[tuple[int, str]]:
    """The attributes and outer variables that it changes by their own values and constants, as in `self.n += 1`."""
    outer = _globals_in(function)
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(target=target, value=value) | ast.Assign(targets=[target], value=value):
                name = getattr(target, "attr", None) or getattr(target, "id", "")
                variables = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)} - outer
                is_from_itself = isinstance(node, ast.AugAssign) or name in names_in([value])
                is_kept = isinstance(target, ast.Attribute) or name in outer
                if is_kept and is_from_itself and all(each in NOT_DATA or each.isupper() for each in variables):
                    yield node.lineno, name


def _computed_with(function: ast.AST) -> Iterator[str]:
    """The names whose values go into another variable or a result, rather than only into a test or a message."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else []
            yield from names_in([node.value]) - names_in(targets)


def _is_from(value: ast.AST, counters: set[str]) -> bool:
    """By arithmetic, rather than as a loss is from the batch's number."""
    if isinstance(value, ast.Call):
        return getattr(value.func, "id", "") == "int" and any(_is_from(each, counters) for each in value.args)
    is_one = getattr(value, "attr", getattr(value, "id", None)) in counters
    return is_one or any(_is_from(each, counters) for each in ast.iter_child_nodes(value))


def _picks(test: ast.AST, counters: set[str]) -> bool:
    for each in ast.walk(test):
        operators = each.ops if isinstance(each, ast.Compare) else [each.op] if isinstance(each, ast.BinOp) else []
        if any(isinstance(op, _PICKING) for op in operators) and names_in([each]) & counters:
            return True
        if isinstance(each, ast.Call) and getattr(each.func, "attr", "") == "get" and names_in(each.args) & counters:
            return True
    return False


def _parameters_given(function: Function, call: ast.Call, counters: set[str]) -> set[str]:
    code = function.defined.__code__
    positional = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")][
        function.given :
    ]
    given = [*zip(positional, call.args, strict=False), *((each.arg or "", each.value) for each in call.keywords)]
    return {name for name, value in given if _is_from(value, counters)}


def _globals_in(function: ast.AST) -> set[str]:
    return {name for each in ast.walk(function) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}


def _container_in(node: ast.AST) -> ast.expr | None:
    """The one that this node changes in place."""
    match node:
        case ast.Subscript(value=container, ctx=ast.Store() | ast.Del()):
            return container
        case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _CHANGING_CALLS:
            return container
    return None


def _changed_container(node: ast.AST) -> str:
    container = _container_in(node)
    while isinstance(container, ast.Subscript):
        container = container.value
    return str(getattr(container, "attr", getattr(container, "id", "")))


def _read_in(function: Function) -> set[str]:
    """The attributes and outer variables whose values it uses."""
    if function.tree is None:
        return function.names
    nodes = list(ast.walk(function.tree))
    changed, own = set(map(_container_in, nodes)), {name for each in function.codes for name in each.co_varnames}
    read = [each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Load) and each not in changed]
    attributes = {each.attr for each in read if isinstance(each, ast.Attribute)}
    return attributes | {each.id for each in read if isinstance(each, ast.Name)} - own
