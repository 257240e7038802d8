"""Compiles the kernels of a job's first step while its workers are still importing torch and loading their data."""

import contextlib
import os
import threading
import tokenize
from collections.abc import Iterator, Sequence

from hogwild.protocol.rules import OUTER_RULE, RULES

_OF_OTHER_VARIANTS = {"staleness", "float64", "double"}


def _names_in_script(command: Sequence[str]) -> set[str]:
    if script := next((each for each in command if each.endswith(".py") and os.path.isfile(each)), None):
        unreadable = OSError, SyntaxError, UnicodeError, tokenize.TokenError
        with contextlib.suppress(*unreadable), tokenize.open(script) as file:
            return {token.string for token in tokenize.generate_tokens(file.readline) if token.type == tokenize.NAME}
    return set()


def likely_push(command: Sequence[str]) -> tuple[str, bool] | None:
    """Returns the rule's kernel and whether it is paced, if the script's text leaves little doubt.

    After a wrong guess, or none, the workers compile what they need.
    """
    names = _names_in_script(command)
    if OUTER_RULE in names:  # the script's other optimizer is then torch's own
        return RULES[OUTER_RULE].kernel, False
    kernels = {RULES[name].kernel for name in names & RULES.keys()}
    return (kernels.pop(), True) if len(kernels) == 1 and not names & _OF_OTHER_VARIANTS else None


def _begin(command: Sequence[str]) -> None:
    from hogwild.engine.calls import bases, cache, cpu, fingerprints, loader, push_copy, reading

    units = [bases.UNIT, fingerprints.UNIT, push_copy.UNIT, reading.UNIT]
    if push := likely_push(command):
        units.append(cache.Unit("push", *push, doubles=False))
    if not all(map(loader.is_compiled, units)) and cache.is_writable(units[0], cpu.level()):
        loader.load_in_background(*units)


@contextlib.contextmanager
def compiling_early(command: Sequence[str]) -> Iterator[None]:
    """In a thread, since importing the engine would delay the server's start."""

    def begin() -> None:
        with contextlib.suppress(ImportError, OSError, MemoryError, RuntimeError):  # the server will say what is short
            _begin(command)

    (thread := threading.Thread(target=begin, name="hogwild-early-compile")).start()
    try:
        yield
    finally:
        thread.join()
