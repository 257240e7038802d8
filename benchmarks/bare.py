"""The update loop alone, over one flat array: no validation, journal or reply."""

import functools
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hogwild.engine.calls.arguments import Addresses
from hogwild.engine.calls.loader import link
from hogwild.engine.calls.push import PushArgs, SlotArgs, scalars
from hogwild.engine.calls.splits import split_for
from hogwild.engine.compiler.build import object_code
from hogwild.engine.compiler.decorators import kernel
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.kernels import update
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol.entries import NO_CLIPPING, NO_TARGET, WHOLE, Entry, as_array
from hogwild.protocol.model import ModelSpec, TensorSpec
from hogwild.protocol.rules import RULES, Options
from hogwild.server import arrays
from hogwild.worker.threads import openmp_pool


@kernel
def _apply(addresses: Addresses, slot: SlotArgs, push: PushArgs) -> None:
    attempt = update.Attempt(rate_factor=1.0, clipping=NO_CLIPPING, first_entry=0, target=NO_TARGET, is_paced=False)
    run_lanes(push.split, update.apply, (addresses, slot, push, attempt))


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
    slot = SlotArgs(
        number=0, worker=0, rule=model.rule_index, control_at=0, journal_at=0, claims_at=claims.ctypes.data,
        claim_lock_at=0, pacing_at=0,
    )  # fmt: skip
    push = PushArgs(entries, scalars(RULES[rule], (options,)), source=0, target=NO_TARGET, split=split)
    apply = _compiled()
    return lambda alive=(gradient, claims): apply(model.addresses, slot, push)
