"""The process that `calls.cache` starts to compile units. It prints their machine code."""

import functools
import gc
import importlib
import os
import sys
from collections.abc import Sequence

import msgspec

from hogwild.engine import compiler
from hogwild.engine.calls.cache import CODE_FOLLOWS, Unit
from hogwild.engine.compiler import forks


def prepare_numba() -> None:
    """Loads and compiles the parts of numba that every unit uses, so that no fork has to."""
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would load it, to look for BLAS
    from hogwild.engine.compiler import build, decorators, shortcuts  # noqa: F401

    shortcuts.take()
    decorators.helper(lambda a, b: int(min(a, b) + max(a, b))).compile("int64(int64, int64)")


def _compile_variant(units: Sequence[Unit]) -> dict[Unit, bytes]:
    """Kernels read the variant as they are imported, so each variant needs a process of its own."""
    from hogwild.engine.compiler.build import object_code

    compiler.RULE, compiler.PACED, compiler.DOUBLES = units[0].variant
    return {unit: object_code(vars(importlib.import_module(f"hogwild.engine.kernels.{unit.module}"))) for unit in units}


def main(level: str, fields: Sequence[tuple[str, str, bool, bool]]) -> None:
    forks.end_with_parent()
    gc.disable()
    compiler.LEVEL, units = level, [Unit(*each) for each in fields]
    prepare_numba()
    variants = dict.fromkeys(unit.variant for unit in units)
    jobs = [functools.partial(_compile_variant, [unit for unit in units if unit.variant == each]) for each in variants]
    codes = {unit: code for result in forks.side_by_side(jobs) for unit, code in result.items()}
    sys.stdout.buffer.write(CODE_FOLLOWS + msgspec.msgpack.encode([codes[unit] for unit in units]))
    sys.stdout.flush()
    os._exit(0)  # skips freeing numba's objects, which is slow
