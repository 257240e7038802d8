"""Counts the rounds of `torch.nn.utils.prune`, so that each one counts once however many workers make it.

A round prunes a share of what is left. Merging cannot tell that a worker is repeating another's round, since it starts
from the mask that the other has left, and so changes different elements.
"""

import weakref

from torch import nn

from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor
from hogwild.worker.torch_internals import own_buffers, pruning_methods

# By module and mask: the last round's method, and the rounds so far. It outlasts an optimizer, as the mask does.
_rounds: "weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[object, int]]]" = weakref.WeakKeyDictionary()


def pruned_modules(module: nn.Module | None) -> list[nn.Module]:
    return [part for part in module.modules() if pruning_methods(part)] if module is not None else []


def new_rounds(modules: list[nn.Module], structure: Structure) -> dict[LocalTensor, int]:
    """The masks that have been pruned since the last call, each with the number of that round."""
    found = {}
    for part in modules:
        rounds = _rounds.setdefault(part, {})
        for mask, method in pruning_methods(part).items():
            last, number = rounds.get(mask, (None, 0))
            if method is not last:
                rounds[mask] = method, number + 1
                if (local := structure.find(own_buffers(part).get(mask))) and not local.unshared:
                    found[local] = number + 1
    return found
