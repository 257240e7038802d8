"""Shared optimizer state, to and from the format of torch's `state_dict()`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hogwild.engine.keyed import IDS
from hogwild.protocol.rows import UPDATE, RowWrite
from hogwild.protocol.rules import RULES, Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.tables.served import ServedRows


class Upload(NamedTuple):
    arrays: dict[tuple[int, str], np.ndarray]
    steps: dict[int, int]
    rows: list[RowWrite]


def fetch(
    client: ModelClient, trained: Sequence[LocalTensor], groups: Sequence[Options]
) -> dict[LocalTensor, dict[str, Any]]:
    """Tables that live on the servers are left out."""
    client.fetch({})  # recovers from a restore, which a refresh alone would not
    client.refresh()
    spec, rule = client.spec, client.spec.rule_record
    state: dict[LocalTensor, dict[str, Any]] = {}
    arrays: dict[tuple[int, str], np.ndarray] = {}
    for local in (each for each in trained if not each.remote):
        state[local] = {}
        for each in (each for each in rule.states if each.is_needed(groups[local.group])):
            shape = local.spec.shape[:1] if each.by_row else local.spec.shape
            values = torch.full(shape, spec.first_value(each.name), dtype=local.stored, device="cpu")
            state[local][each.mean_of or each.name], arrays[local.index, each.name] = values, values.view(-1).numpy()
    steps = client.fetch({key: values for key, values in arrays.items() if key in client.states})
    for local, entry in state.items():
        if rule.saved_step != "none":
            step = steps[local.index]
            entry["step"] = step if rule.saved_step == "int" else torch.tensor(float(step), device="cpu")
    return {
        local: entry for local, entry in state.items() if entry and (steps[local.index] or rule.saved_before_first_step)
    }


def of_table(table: ServedRows, options: Options, most_bytes: float) -> dict[str, Any]:
    """As for any parameter, and a keyed table's ids. If it takes over `most_bytes`, only the count."""
    step, spec = table.steps, table.client.spec
    entry: dict[str, Any] = {
        "step": step if spec.rule_record.saved_step == "int" else torch.tensor(float(step), device="cpu")
    }
    needed = [each for each in spec.rule_record.states if each.is_needed(options)]
    needed = [each for each in needed if (table.home.tensor, each.name) in table.client.states]
    if not ((step or spec.rule_record.saved_before_first_step) and needed and table.nbytes(len(needed)) <= most_bytes):
        return entry
    ids, arrays = table.read([each.name for each in needed])
    for each, rows in zip(needed, arrays, strict=True):
        entry[each.mean_of or each.name] = rows.view(-1) if each.by_row else rows
    # torch's optimizers convert the state that they load to the parameter's type. This keeps the bits of the ids.
    return entry if ids is None else entry | {IDS: ids.view(torch.float32)}


def without_ids(entry: Mapping[str, Any], removed: np.ndarray) -> dict[str, Any]:
    """Of a keyed table's entry."""
    ids = entry[IDS].cpu().contiguous().view(torch.int64)
    kept = torch.from_numpy(~np.isin(ids.numpy(), removed))
    arrays = {name: value[kept] for name, value in entry.items() if name not in ("step", IDS) and value is not None}
    return {**entry, **arrays, IDS: ids[kept].view(torch.float32)}


def is_left_out(entry: Mapping[str, Any]) -> bool:
    return entry.keys() == {"step"} and bool(entry["step"])


def to_upload(rule: str, saved: Mapping[LocalTensor, Mapping[str, Any]], groups: Sequence[Options]) -> Upload:
    upload, names = Upload({}, {}, []), RULES[rule].state_names
    for local, entry in saved.items():
        if not local.spec.trainable:
            continue
        if local.remote and is_left_out(entry):
            raise ValueError(f"the step count of {local.spec.name!r} cannot be changed without the rest of its state")
        if unknown := entry.keys() - {"step", *names, *[IDS] * bool(local.spec.keyed)}:
            raise ValueError(f"the loaded state has {sorted(unknown)}, which {rule} does not keep")
        arrays = {name: entry[name] for name in names if entry.get(name) is not None}
        ids, rows = entry[IDS].cpu().contiguous().view(torch.int64).numpy() if IDS in entry else None, {}
        for name, values in arrays.items():
            shape, kept = local.spec.shape if ids is None else (len(ids), local.spec.row_length), name
            for state in RULES[rule].states if local.group >= 0 else ():
                if state.mean_of == name and state.is_needed(groups[local.group]):
                    if values.shape == shape and len(shape) > 1:  # as plain Adagrad saved it
                        values = values.to_dense().flatten(1).mean(1)
                    shape, kept = shape[:1], state.name
            if values.shape != shape:
                raise ValueError(
                    f"the loaded {name} of {local.spec.name!r} has shape {list(values.shape)}, not {local.spec}"
                )
            flat = values.detach().to_dense().to("cpu", local.stored).contiguous().view(-1)
            rows[kept] = flat.numpy()
        if ids is None:
            upload.arrays.update({(local.index, name): values for name, values in rows.items()})
        elif len(ids):
            rows = {name: values.reshape(len(ids), -1) for name, values in rows.items()}
            upload.rows.append(RowWrite(local.index, UPDATE, ids, rows))
        upload.steps[local.index] = int(entry.get("step", bool(arrays)))  # SGD keeps no count
    return upload


def is_beyond_any_run(entry: Mapping[str, Any], options: Options) -> bool:
    """Whether Adam's moments are too far apart for any run to reach, beyond the odd element that a race leaves.

    The kernel would take that for a race, and raise the second moment, unless it is told.
    """
    first, second = entry.get("exp_avg"), entry.get("exp_avg_sq")
    if first is None or second is None or not options.beta2 > options.beta1**2:
        return False
    bound = (1 - options.beta1) ** 2 / (1 - options.beta2) / (1 - options.beta1**2 / options.beta2)
    beyond = first.to_dense().float().square() > 1.01 * bound * second.to_dense().float() + 1e-30
    return 100 * int(beyond.count_nonzero()) > beyond.numel()
