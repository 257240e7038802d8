"""The states of random generators, as bytes that another worker can take."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

GLOBAL: tuple[Any, ...] = torch.default_generator, np.random, random
_KINDS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()
    return json.dumps(state, default=np.ndarray.tolist).encode()


def states_of(generators: Sequence[Any]) -> list[bytes]:
    return list(map(_state, generators))


def set_states(generators: Sequence[Any], states: Sequence[bytes]) -> None:
    for generator, state in zip(generators, states, strict=False):
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = json.loads(state)
        elif hasattr(generator, "set_state"):
            generator.set_state(json.loads(state))
        else:
            version, words, gauss = json.loads(state)
            generator.setstate((version, tuple(words), gauss))


def seed_from(generator: Any) -> int:
    """Without drawing from it."""
    return int.from_bytes(hashlib.sha256(_state(generator)).digest()[:4]) >> 1


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(value)


def generators_in(holder: object, depth: int = 4) -> Iterator[Any]:
    """Those that a sampler has of its own, or that the samplers inside it have."""
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom):
            yield value
        elif depth and isinstance(value, torch.utils.data.Sampler):
            yield from generators_in(value, depth - 1)


def reseed(model: str, join_number: int) -> None:
    """From their present states, so that the script's own seed still decides.

    Two workers may each be the second to join one of a script's models, so the number alone would not do.
    """
    own = f"{model} {join_number} ".encode()
    for_torch, for_numpy, for_python = (
        int.from_bytes(hashlib.sha256(own + state).digest()[:4]) for state in states_of(GLOBAL)
    )
    torch.manual_seed(for_torch)  # of every device
    np.random.seed(for_numpy)
    random.seed(for_python)
