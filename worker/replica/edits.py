"""An edit as it is sent: the elements that changed, and how they are to meet other workers' changes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hogwild.protocol.edits import ADD, ASSIGN, MERGE, Change
from hogwild.worker.replica.tensor import LocalTensor, differing, fingerprint

_MOST_DECAY = 0.01  # of a weight, in one step
_LEAST_CORRELATION, _LEAST_SAMPLES, _MOST_SAMPLES = 0.5, 8, 1024


def change_of(local: LocalTensor, ids: np.ndarray | None = None, loaded: bool = False, rounding: float = 0.0) -> Change:
    """Returns the change from its base copy to its values, in some rows or all.

    Weight decay is added, even if a load made it. `rounding` is the error that compression has left in the base copy.
    """
    new, old = local.data, local.base.to(local.data.device)
    if ids is not None:
        new, old = new[torch.from_numpy(ids)], old[torch.from_numpy(ids)]
    method = MERGE if local.spec.trainable and not loaded else ASSIGN
    if local.spec.trainable and is_weight_decay(old, new):
        method = ADD
    return change_between(local, old, new, differing(new, old), method, rounding)._replace(ids=ids)


def change_between(
    local: LocalTensor, old: Tensor, new: Tensor, mask: Tensor, method: int, rounding: float = 0.0
) -> Change:
    flat_mask = mask.reshape(-1).numpy(force=True)
    values, before = (local.flatten(each)[flat_mask] for each in (new, old))
    if method == ASSIGN or (method == MERGE and _are_unrelated(before, values)):
        method, before = ASSIGN, before[:0]
    elif new.element_size() < local.stored.itemsize:
        rounding = max(rounding, torch.finfo(new.dtype).eps)
    shape = len(new) if new.dim() else 1, local.spec.row_length
    return Change(local.index, None, flat_mask.reshape(shape), values, before, method, rounding)


def _are_unrelated(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether they were drawn afresh, so that other workers' changes to the old values should not be kept."""
    stride = len(old) // _MOST_SAMPLES + 1
    old, new = old[::stride], new[::stride]
    if len(old) < _LEAST_SAMPLES or old.min() == old.max() or new.min() == new.max():
        return False
    with np.errstate(all="ignore"):  # values that are not finite are refused later
        return bool(abs(np.corrcoef(old, new)[0, 1]) < _LEAST_CORRELATION)


def is_weight_decay(old: Tensor, new: Tensor) -> bool:
    """Whether every element has shrunk by one factor, just under 1.

    That counts in full for each worker. A clip or a load does not, and could pass for it if all elements were alike.
    """
    if old.numel() < 2:
        return False
    eps, wide = torch.finfo(old.dtype).eps, torch.promote_types(old.dtype, torch.float32)
    old, new = old.reshape(-1).to(wide), new.reshape(-1).to(wide)
    sizes = old.abs()
    largest = int(sizes.argmax())
    factor, slack = float(new[largest] / old[largest]), 4 * eps
    if (
        not 1 - _MOST_DECAY - slack <= factor < 1
        or not ((sizes < (1 - _MOST_DECAY) * sizes[largest]) & (sizes > 0)).any()
    ):
        return False
    return bool(((new - factor * old).abs_() <= sizes.mul_(slack).add_(torch.finfo(wide).tiny)).all())


def hash_of_load(tensors: Iterable[LocalTensor]) -> int:
    """The same in every worker that has loaded the same values. Zero for none."""
    prints = sorted((local.index, fingerprint(local.data)) for local in tensors)
    return fingerprint(torch.tensor(prints, device="cpu")) if prints else 0
