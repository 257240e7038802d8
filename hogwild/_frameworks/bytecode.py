"""What `step_conditions` needs to know of a hook that has no source, as in a notebook or under `python -c`."""

import dis
import itertools
import re
from collections.abc import Iterator

from hogwild._frameworks.script_code import NOT_DATA, SET_BY_CALLS, Function


def _lines_of(function: Function) -> Iterator[tuple[int, list[dis.Instruction], set[str]]]:
    """Each line's number and instructions, and the names that it loads."""
    instructions = (each for code in function.codes for each in dis.get_instructions(code))
    for number, line in itertools.groupby(instructions, lambda each: each.positions and each.positions.lineno):
        own = list(line)
        loaded = " ".join(each.argrepr for each in own if each.opname.startswith("LOAD") and "CONST" not in each.opname)
        yield number or 0, own, set(re.findall(r"\w+", loaded))


def has_picking(function: Function, counters: set[str]) -> bool:
    """On a line that reads a counter, or a variable that has been worked out from one."""
    counters = set(counters)
    for _, own, loaded in _lines_of(function):
        if counters & loaded:
            if any(each.opname == "CONTAINS_OP" or each.argrepr.strip("bol()") in ("==", "!=", "%") for each in own):
                return True
            if not any(each.opname == "CALL" for each in own):
                counters |= {each.argval for each in own if each.opname == "STORE_FAST"}
    return False


def advanced_by(function: Function) -> Iterator[tuple[int, str]]:
    """The lines on which it changes an attribute or outer variable by its own value and constants, with the names."""
    data = {name for each in function.codes for name in each.co_varnames} - NOT_DATA
    for number, own, loaded in _lines_of(function):
        stored = {each.argval for each in own if each.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")}
        yield from ((number, name) for name in stored & loaded if not loaded & data)


def stored_by(function: Function) -> set[str]:
    instructions = (each for code in function.codes for each in dis.get_instructions(code))
    stored = {each.argval for each in instructions if each.opname in ("STORE_ATTR", "STORE_GLOBAL")}
    if "setattr" in function.names:
        stored |= {each for code in function.codes for each in code.co_consts if isinstance(each, str)}
    return stored | {SET_BY_CALLS[name] for name in function.names & SET_BY_CALLS.keys()}
