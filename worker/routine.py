"""The usual push, with everything that stays the same from step to step worked out once."""

import numpy as np
from torch import Tensor

from hogwild.protocol.table import COLUMNS, SOURCE
from hogwild.worker.tensors import LocalTensor


class Routine:
    """Holds while the same plain tensors get plain gradients, and nothing else has touched them."""

    def __init__(self, entries: np.ndarray, pushed: list[LocalTensor], idle: list[LocalTensor]) -> None:
        self.entries = entries
        self.tensors: list[Tensor] = [local.tensor for local in pushed]
        self._cells = entries.reshape(-1).data
        self._pushed = [(local, local.tensor, COLUMNS * number + SOURCE) for number, local in enumerate(pushed)]
        self._expected = [(local, local.tensor, local.pointer) for local in (*pushed, *idle)]
        self._idle = [local.tensor for local in idle]

    def collect(self) -> bool:
        """Points the entries at this step's gradients, in one checked pass. False if anything has changed."""
        for local, tensor, pointer in self._expected:
            if (
                tensor._version != local.version
                or tensor.data_ptr() != pointer
                or local.holder.get(local.key, tensor) is not tensor
            ):
                return False
        for tensor in self._idle:
            if tensor.grad is not None:
                return False
        cells = self._cells
        try:
            for local, tensor, cell in self._pushed:
                gradient = tensor.grad
                if gradient is None or not local.can_send(gradient):
                    return False
                cells[cell] = gradient.data_ptr()
        except RuntimeError:  # it is sparse
            return False
        return True
