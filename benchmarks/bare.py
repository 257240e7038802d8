"""The update loop alone, over one flat array: no validation, journal or reply."""

import functools
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hogwild.engine.calls.loader import link
from hogwild.engine.calls.push import scalars
from hogwild.engine.calls.splits import split_for
from hogwild.engine.compiler.build import object_code
from hogwild.engine.compiler.decorators import kernel
from hogwild.engine.compiler.lanes import SPLIT, run_lanes
from hogwild.engine.kernels import update
from hogwild.engine.kernels.spans import ARRAYS
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.entries import NO_CLIPPING, NO_TARGET, WHOLE, Entry, as_array
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.rules import RULES, Options
from hogwild.server import arrays
from hogwild.worker.threads import openmp_pool


@kernel(f"void({ARRAYS}, f8[:, ::1], i8, i8, {SPLIT})")
def _apply(addresses: Any, entries: Any, groups: Any, rule: int, claims_at: int, split: Any) -> None:
    run_lanes(
        split,
        update.apply,
        (addresses, entries, groups, rule, 1.0, NO_CLIPPING, claims_at, 0, 0, NO_TARGET, False, 0, 0, 0),
    )


@functools.cache
def _compiled() -> Any:
    return link(object_code({"apply": _apply}))["apply"]


def bare_kernel(rule: str, elements: int, folder: Path, threads: int) -> Callable[[], Any]:
    options = Options(1e-3, eps=1e-8, alpha=0.99, beta1=0.9, beta2=0.999)
    spec, allocator = (
        ModelSpec(rule, (TensorSpec("w", (elements,)),), RULES[rule].states_needed(options)),
        Allocator(folder),
    )
    model = SharedModel.create(allocator, folder / secrets.token_hex(4), "m", spec, 0)
    arrays.append(allocator, model, spec, 0, np.zeros(4 * elements, np.uint8))
    gradient, claims = np.random.default_rng(0).standard_normal(elements, np.float32), np.ones(1, np.int64)
    entries = as_array([Entry(0, 0, WHOLE, elements, source=gradient.ctypes.data)])
    split = split_for(elements, threads, openmp_pool())
    arguments = model.addresses, entries, scalars(RULES[rule], (options,)), model.rule_index, claims.ctypes.data, split
    apply = _compiled()
    return lambda alive=(model, gradient, claims): apply(*arguments)
