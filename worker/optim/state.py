"""Shared optimizer state, to and from the format of torch's `state_dict()`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hogwild.protocol.rules import STATES, Options, states_needed
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.tensors import LocalTensor


class Upload(NamedTuple):
    arrays: dict[tuple[int, str], np.ndarray]
    steps: dict[int, int]


def fetch(
    client: ModelClient, trained: Sequence[LocalTensor], groups: Sequence[Options]
) -> dict[LocalTensor, dict[str, Any]]:
    """Tables that live only on the servers are left out, as they are from their module's `state_dict()`."""
    client.fetch({})  # recovers from a restore, which a refresh alone would not
    client.refresh()
    spec = client.spec
    state: dict[LocalTensor, dict[str, Any]] = {}
    arrays: dict[tuple[int, str], np.ndarray] = {}
    for local in trained:
        if not local.remote:
            names = states_needed(spec.rule, groups[local.group])
            fill = spec.initial_accumulator
            state[local] = {
                name: torch.full(local.spec.shape, fill, dtype=local.stored, device="cpu") for name in names
            }
            arrays |= {(local.index, name): values.view(-1).numpy() for name, values in state[local].items()}
    steps = client.fetch({key: values for key, values in arrays.items() if key in client.states})
    for local, entry in state.items():
        if spec.rule != "SGD":
            step = steps[local.index]
            entry["step"] = step if spec.rule == "SparseAdam" else torch.tensor(float(step), device="cpu")
    # torch makes a tensor's state at its first step, but Adagrad's at once.
    return {local: entry for local, entry in state.items() if entry and (steps[local.index] or spec.rule == "Adagrad")}


def to_upload(rule: str, saved: Mapping[LocalTensor, Mapping[str, Any]]) -> Upload:
    upload = Upload({}, {})
    for local, entry in saved.items():
        if local.remote or not local.spec.trainable:
            continue
        if unknown := entry.keys() - {"step", *STATES[rule]}:
            raise ValueError(f"the loaded state has {sorted(unknown)}, which {rule} does not keep")
        arrays = {name: entry[name] for name in STATES[rule] if entry.get(name) is not None}
        for name, values in arrays.items():
            if values.shape != local.spec.shape:
                raise ValueError(
                    f"the loaded {name} of {local.spec.name!r} has shape {list(values.shape)}, not {local.spec}"
                )
            flat = values.detach().to_dense().to("cpu", local.stored).contiguous().view(-1)
            upload.arrays[local.index, name] = flat.numpy()
        upload.steps[local.index] = int(entry.get("step", bool(arrays)))  # SGD keeps no count
    return upload
