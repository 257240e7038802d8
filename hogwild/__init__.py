"""An asynchronous, lock-free, crash-safe parameter server for PyTorch.

The names below, `hogwild.a3c`, `hogwild.ray` and the `hogwild` command are the public surface.
They load lazily, because the server must start without torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if not os.path.isdir(os.path.join(__path__[0], "protocol")):
    __path__.append(os.path.dirname(__path__[0]))  # in a checkout, the other parts lie beside this folder

from hogwild.protocol.errors import (
    AuthenticationError,
    CheckpointError,
    HogwildError,
    LimitError,
    MismatchError,
    RejectedError,
    UnreachableError,
)

if TYPE_CHECKING:
    from hogwild.worker.discovery.environment import rank, workers
    from hogwild.worker.discovery.server_process import Server
    from hogwild.worker.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
    from hogwild.worker.replica.pull import pull
    from hogwild.worker.sparse.embedding import Embedding, EmbeddingBag

__version__ = "0.1.0"
__all__ = [
    "SGD", "Adagrad", "Adam", "AdamW", "AuthenticationError", "CheckpointError", "Embedding", "EmbeddingBag",
    "HogwildError", "LimitError", "MismatchError", "RMSprop", "RejectedError", "Server", "SparseAdam",
    "UnreachableError", "pull", "rank", "workers",
]  # fmt: skip

_HOMES = {
    "sparse.embedding": ("Embedding", "EmbeddingBag"),
    "discovery.environment": ("rank", "workers"),
    "discovery.server_process": ("Server",),
    "optim.algorithms": ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "SparseAdam"),
    "replica.pull": ("pull",),
}


def __getattr__(name: str) -> Any:
    if name in ("a3c", "ray"):
        return importlib.import_module(f"hogwild.{name}")
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(importlib.import_module(f"hogwild.worker.{home}"), name)
            found.__module__ = __name__  # users' pickles then hold the public name, which will not move
            return found
    raise AttributeError(f"module 'hogwild' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
