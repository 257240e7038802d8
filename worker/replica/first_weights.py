"""Notices weights that only rank 0 has loaded before making its optimizer, as scripts for DDP do.

Every worker's random start differs, so the values cannot show a load. torch's count of the writes to a tensor does.
"""

import collections
from typing import Any

import msgspec
from torch.utils.weak import WeakIdKeyDictionary

from hogwild.protocol.model import FirstWeights, ModelSpec
from hogwild.worker import job
from hogwild.worker.discovery.hosting import job_id
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.torch_internals import version_of

_SMALL = 4096  # `trunc_normal_` may or may not write twice to a tensor with so few elements

# Each tensor's count when an optimizer first had it. Later writes include steps, of which workers make unequal numbers.
_counts: Any = WeakIdKeyDictionary()


def _writes(local: LocalTensor) -> int:
    if local.remote or local.tensor.is_inference():
        return 0
    return int(_counts.setdefault(local.tensor, version_of(local.tensor)))


def note_writes(structure: Structure) -> None:
    """In the spec, which the servers keep if this worker is the first."""
    writes = tuple(map(_writes, structure.tensors))
    if (here := job.current()).rank and (ours := job_id(here)):
        structure.spec = msgspec.structs.replace(structure.spec, first_weights=FirstWeights(ours, writes))


def is_late_rank_0(shared: ModelSpec) -> bool:
    here, first = job.current(), shared.first_weights
    return bool(first and not (here.rank or here.restarted) and first.job == job_id(here))


def loaded_only_here(structure: Structure, shared: ModelSpec) -> list[LocalTensor]:
    """Returns the parameters of each layer that rank 0 has written to, and the first worker has not.

    A restarted worker may have loaded what it saved itself, so it does not count. A tensor with no writes has
    come from a file, as under `assign=True`.
    """
    if not ((first := shared.first_weights) and is_late_rank_0(shared)):
        return []
    layers = collections.defaultdict(list)
    for local in structure.tensors:
        if not (local.spec.buffer or local.remote or local.trainer) and local.index < len(first.writes):
            layers[local.name.rpartition(".")[0]].append(local)
    return [
        local
        for layer in layers.values()
        if all(
            _writes(each) > first.writes[each.index] or _writes(each) == 0 < first.writes[each.index] for each in layer
        )
        and (len(layer) > 1 or len(layers) == 1 or layer[0].count > _SMALL)
        for local in layer
    ]
