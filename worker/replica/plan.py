"""The usual push, with everything that stays the same from step to step worked out once."""

import numpy as np
from torch import Tensor

from hogwild.protocol.entries import COLUMNS, SOURCE
from hogwild.worker.replica.tensors import LocalTensor


class Routine:
    """Holds while the same plain tensors get plain gradients, and nothing else has touched them."""

    def __init__(self, entries: np.ndarray, pushed: list[LocalTensor], idle: list[LocalTensor]) -> None:
        self.entries = entries
        self.tensors: list[Tensor] = [local.tensor for local in pushed]
        self._cells = entries.reshape(-1).data
        self._pushed = [
            (local, local.tensor, local.pointer, local.stored, local.nbytes, COLUMNS * number + SOURCE)
            for number, local in enumerate(pushed)
        ]
        self._idle = [(local, local.tensor, local.pointer) for local in idle]

    def collect(self) -> bool:
        """Points the entries at this step's gradients, in one checked pass. False if anything has changed."""
        cells = self._cells
        try:
            for local, tensor, pointer, dtype, nbytes, cell in self._pushed:
                gradient = tensor.grad
                if (
                    gradient is not None
                    and tensor._version == local.version
                    and tensor.data_ptr() == pointer
                    and local.holder.get(local.key, tensor) is tensor
                    # `LocalTensor.can_send`, written out: the calls would be a tenth of a small step.
                    and gradient.dtype is dtype
                    and gradient.is_cpu
                    and gradient.is_contiguous()
                    and gradient.nbytes == nbytes
                ):
                    cells[cell] = gradient.data_ptr()
                else:
                    return False
        except RuntimeError:  # it is sparse
            return False
        for local, tensor, pointer in self._idle:
            unchanged = tensor._version == local.version and tensor.data_ptr() == pointer
            if not (tensor.grad is None and unchanged and local.holder.get(local.key, tensor) is tensor):
                return False
        return True
