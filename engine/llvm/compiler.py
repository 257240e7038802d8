"""How functions are compiled, and cached between runs."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from hogwild.protocol import entries, limits, rules, staleness

_INNER = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@functools.cache
def _source_digest() -> str:
    """Of every file whose code or constants can end up in a kernel."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources += [Path(str(module.__file__)) for module in (entries, limits, rules, staleness)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def kernel(signature: str, *, nogil: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """Compiles an entry point now, or loads it from numba's cache. No fastmath: it deletes NaN checks."""

    def compile_now(function: Callable[..., Any]) -> Any:
        # numba notices edits only in the defining file. It files its cache under this name, so the digest goes there.
        function.__qualname__ += f"_{_source_digest()}"
        options = {"nogil": nogil, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # no folder to cache in
            return numba.njit(signature, **options)(function)

    return compile_now


def helper(function: Callable[..., Any]) -> Any:
    """A function for kernels to call. It is cached as part of them."""
    return numba.njit(forceinline=True, **_INNER)(function)


def stage(function: Callable[..., Any]) -> Any:
    """As `helper`, but too large to be worth copying into each caller."""
    return numba.njit(**_INNER)(function)
