"""Warnings about an environment, which would otherwise come at every step."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from hogwild.protocol.errors import HogwildWarning
from hogwild.worker.warn import warn


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, topic: str, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warn(text)


@contextlib.contextmanager
def one_line_warnings(prefix: str = "") -> Iterator[None]:
    """For commands, whose users need no line of our source. Others' warnings keep theirs."""
    usual = warnings.formatwarning

    def shorter(message: Any, category: Any, filename: str, lineno: int, line: str | None = None) -> str:
        if category is HogwildWarning:
            return f"{prefix}warning: {message}\n"
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = shorter
    try:
        yield
    finally:
        warnings.formatwarning = usual
