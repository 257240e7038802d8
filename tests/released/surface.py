"""Describes hogwild's public names and commands as plain data, and compares two such descriptions."""

import __future__

import argparse
import ast
import dataclasses
import importlib.util
import inspect
import os
import re
import runpy
import typing
from pathlib import Path
from unittest import mock

import hogwild
from hogwild import a3c

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(inherited=True):
    """Maps each public thing to its facts. What is `inherited` from torch can keep a promise, but makes none."""
    surface = {}
    for module in (hogwild, a3c):
        for name in module.__all__:
            surface |= describe_object(f"{module.__name__}.{name}", getattr(module, name), inherited)
    for name, function in _ray_functions().items():
        surface |= describe_object(f"hogwild.ray.{name}", function)
    return surface | describe_command("hogwild", _parser())


def describe_object(path, thing, inherited=True):
    if not inspect.isclass(thing):
        return {path: {"parameters": _parameters(thing)}}
    public_bases = [base for base in thing.__mro__[1:-1] if not _is_ours(base) or base.__name__ in hogwild.__all__]
    surface = {path: {"bases": [base.__name__ for base in public_bases]}}
    if issubclass(thing, BaseException):
        return surface
    surface[path]["parameters"] = _parameters(thing)
    for owner in reversed(thing.__mro__):
        for name, member in vars(owner).items() if inherited or _is_ours(owner) else ():
            if name in ("__enter__", "__exit__"):
                surface[f"{path}.{name}"] = {}
            elif not name.startswith("_"):
                facts = {"parameters": _parameters(member)[1:]} if inspect.isfunction(member) else {"is": "attribute"}
                surface[f"{path}.{name}"] = facts
    if dataclasses.is_dataclass(thing):
        surface |= {f"{path}.{field.name}": {"is": "attribute"} for field in dataclasses.fields(thing)}
    return surface


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "hogwild"


def _parameters(function):
    """Each is its name, its kind and, if it has one, its default."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Unpack:  # the optimizers' shared options
            (options,) = typing.get_args(parameter.annotation)
            found += [[option, "OPTION"] for option in options.__annotations__]
        elif parameter.kind.name in VARIADIC:
            found.append(["*", parameter.kind.name])  # no caller can use its name
        elif not name.startswith("_"):
            default = [] if parameter.default is parameter.empty else [_text(parameter.default)]
            found.append([name, parameter.kind.name, *default])
    return found


def _text(value):
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _ray_functions():
    """Defined from their source alone, since the module cannot be imported without Ray."""
    path = importlib.util.find_spec("hogwild.ray").origin
    body = ast.parse(Path(path).read_text()).body
    (names,) = (
        ast.literal_eval(node.value)
        for node in body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    functions = [node for node in body if isinstance(node, ast.FunctionDef) and node.name in names]
    defined = {}
    exec(compile(ast.Module(functions, []), path, "exec", __future__.annotations.compiler_flag), defined)
    return {node.name: defined[node.name] for node in functions}


def _parser():
    """The parser of `python -m hogwild`, caught as it is about to parse."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            runpy.run_module("hogwild", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def describe_command(path, parser):
    surface = {path: {"parameters": []}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                surface |= describe_command(f"{path} {name}", command)
        elif not action.option_strings:
            default = [] if action.required and action.nargs != argparse.REMAINDER else [_text(action.default)]
            name = (action.metavar or action.dest) + (action.nargs or "")
            surface[path]["parameters"].append([name, "POSITIONAL_ONLY", *default])
        elif action.help != argparse.SUPPRESS:
            # A3C's settings have no default in the parser, so that a preset can show through; the help gives it.
            shown = re.search(r"\(default: (\S+)\)$", action.help or "") if action.default is None else None
            facts = {"values": action.nargs, "default": shown[1] if shown else _text(action.default)}
            if "--threads" in action.option_strings and action.default == len(os.sched_getaffinity(0)):
                facts["default"] = "one a core"
            if isinstance(action, argparse._AppendAction):
                facts["repeats"] = True
            surface |= {f"{path} {flag}": facts for flag in action.option_strings}
            if action.required:
                surface[path]["parameters"].append([action.option_strings[-1], "KEYWORD_ONLY"])
    return surface


def broken_promises(released, present):
    """A line for each way in which a program written for `released` could fail on `present`."""
    broken = []
    for path, facts in released.items():
        if path not in present:
            broken.append(f"{path} is gone")
            continue
        for fact, old in facts.items():
            new = present[path].get(fact)
            if fact == "parameters" and new is not None:
                broken += [f"{path}: {change}" for change in _changed_parameters(old, new)]
            elif fact == "bases" and new is not None:
                broken += [f"{path} is no longer a {base}" for base in old if base not in new]
            elif new != old:
                broken.append(f"{path}: {fact} was {old}, and is {new}")
    return broken


def _changed_parameters(old, new):
    for position, (name, kind, *default) in enumerate(old):
        matches = [each for each in new if each[0] == name and (kind not in VARIADIC or each[1] == kind)]
        if not matches:
            yield f"{name} is gone"
            continue
        _, new_kind, *new_default = matches[0]
        if kind in (*POSITIONAL, "VAR_POSITIONAL") and new.index(matches[0]) != position:
            yield f"{name} has moved"
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") and (kind, new_kind) != ("OPTION", "KEYWORD_ONLY"):
            yield f"{name} was {kind}, and is {new_kind}"
        if default and new_default != default:
            yield f"the default of {name} was {default[0]}"
    required = {name for name, kind, *default in old if not default and kind != "OPTION"}
    for name, kind, *default in new:
        if not default and kind not in (*VARIADIC, "OPTION") and name not in required:
            yield f"{name} is now required"
