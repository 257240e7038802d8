"""Takes the place of some of an object's methods for a while, where a framework offers no hook."""

import contextlib
from collections.abc import Callable, Iterator


def nothing(*_: object, **__: object) -> None:
    pass


@contextlib.contextmanager
def replaced(owner: object, **methods: Callable[..., object]) -> Iterator[None]:
    """`unittest.mock` would do, but is too slow for every step."""
    own = vars(owner)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)
