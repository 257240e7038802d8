"""The staleness policies: their names, what each does to a push, and what each cannot be combined with.

The engine compiles `rate_factor`, `is_paced` and `keeps_level`, and the server holds replies according to `lead`.
Neither knows any policy by name.
"""

import re
from typing import NamedTuple

_PLAIN, _DROP, _SCALE, _BOUND, _AUTO = range(5)  # stored in the arena, so a new policy goes last


class _Kind(NamedTuple):
    name: str
    has_limit: bool = False  # written as NAME:N
    not_with_shards: str = ""  # the reason, if so
    not_with_direct: str = ""


_KINDS = {
    _PLAIN: _Kind("plain"),
    _AUTO: _Kind("auto"),
    _SCALE: _Kind("scale"),
    _DROP: _Kind("drop", has_limit=True, not_with_shards="each could decide differently"),
    _BOUND: _Kind("bound", has_limit=True, not_with_direct="no server paces it"),
}


def rate_factor(kind: int, limit: int, staleness: int) -> float:
    """Returns the factor on a push's learning rate. Zero drops the push. numba compiles this."""
    if kind == _SCALE:
        return 1 / (1 + staleness)
    return 0.0 if kind == _DROP and staleness > limit else 1.0


def is_paced(kind: int) -> bool:
    """Whether `engine.kernels.pacing` fits each push to the number of workers."""
    return kind == _AUTO


def keeps_level(kind: int) -> bool:
    """Whether workers wait for each other while their gradients differ. Those of `LocalSteps` always do."""
    return kind == _AUTO


def lead(kind: int, limit: int) -> int | None:
    """How many pushes a worker may get ahead of the slowest before its reply is held. None is any number."""
    return limit if kind == _BOUND else None


def _pattern(kind: _Kind) -> str:
    return f"{kind.name}:N" if kind.has_limit else kind.name


class Policy(NamedTuple):
    """What a model does about stale pushes."""

    kind: int = _PLAIN
    limit: int = 0

    @classmethod
    def parse(cls, text: str) -> "Policy":
        if isinstance(text, str) and (found := re.fullmatch(r"([a-z]+)(?::([0-9]{1,9}))?", text)):
            for code, kind in _KINDS.items():
                if kind.name == found[1] and kind.has_limit == (found[2] is not None):
                    return cls(code, int(found[2] or 0))
        *others, last = (repr(_pattern(kind)) for kind in _KINDS.values())
        raise ValueError(f"staleness must be {', '.join(others)} or {last}, got {text!r}")

    def __str__(self) -> str:
        return _pattern(_KINDS[self.kind]).replace(":N", f":{self.limit}")

    @property
    def paced(self) -> bool:
        return is_paced(self.kind)

    def conflict(self, *, sharded: bool = False, transport: str = "") -> str | None:
        """Returns why the policy cannot be used like this, or None."""
        kind = _KINDS[self.kind]
        if sharded and kind.not_with_shards:
            return f"staleness={_pattern(kind)!r} cannot work with shards: {kind.not_with_shards}"
        if transport in ("direct", "journaled") and kind.not_with_direct:
            return f"staleness={_pattern(kind)!r} cannot work with transport={transport!r}: {kind.not_with_direct}"
        return None


PLAIN, AUTO = Policy(_PLAIN), Policy(_AUTO)
