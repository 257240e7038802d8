"""An asynchronous, lock-free, crash-safe parameter server for PyTorch.

The names below, the modules `a3c`, `lightning`, `ray` and `transformers`, and the command are the public surface.
They load lazily, because the server must start without torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if not os.path.isdir(os.path.join(__path__[0], "protocol")):
    __path__.append(os.path.dirname(__path__[0]))  # in a checkout, the other parts lie beside this folder

from hogwild._frameworks.after_import import import_after
from hogwild.protocol.errors import (
    AuthenticationError,
    CheckpointError,
    HogwildError,
    HogwildWarning,
    LimitError,
    MismatchError,
    RejectedError,
    UnreachableError,
)

if TYPE_CHECKING:
    from hogwild._launch.function import launch
    from hogwild.worker.discovery.server_process import Server
    from hogwild.worker.job import rank, workers
    from hogwild.worker.local.steps import LocalSteps
    from hogwild.worker.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
    from hogwild.worker.serving.pull import pull
    from hogwild.worker.serving.reader import Reader
    from hogwild.worker.tables.embedding import Embedding, EmbeddingBag, KeyedEmbedding, KeyedEmbeddingBag, hash_ids

__version__ = "0.1.0"
__all__ = [
    "SGD", "Adagrad", "Adam", "AdamW", "AuthenticationError", "CheckpointError", "Embedding", "EmbeddingBag",
    "HogwildError", "HogwildWarning", "KeyedEmbedding", "KeyedEmbeddingBag", "LimitError", "LocalSteps",
    "MismatchError", "RMSprop", "Reader", "RejectedError", "Server", "SparseAdam", "UnreachableError", "hash_ids",
    "launch", "pull", "rank", "workers",
]  # fmt: skip

_HOMES = {
    "_launch.function": ("launch",),
    "worker.tables.embedding": ("Embedding", "EmbeddingBag", "KeyedEmbedding", "KeyedEmbeddingBag", "hash_ids"),
    "worker.job": ("rank", "workers"),
    "worker.discovery.server_process": ("Server",),
    "worker.optim.algorithms": ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "SparseAdam"),
    "worker.local.steps": ("LocalSteps",),
    "worker.serving.pull": ("pull",),
    "worker.serving.reader": ("Reader",),
}
_ONLY_IN_TORCH = "ASGD", "Adadelta", "Adafactor", "Adamax", "LBFGS", "Muon", "NAdam", "RAdam", "Rprop"


def __getattr__(name: str) -> Any:
    if name in ("a3c", "lightning", "ray", "transformers"):
        return importlib.import_module(f"hogwild.{name}")
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(importlib.import_module(f"hogwild.{home}"), name)
            found.__module__ = __name__  # users' pickles then hold the public name, which will not move
            return found
    remedy = f". Wrap torch's own: hogwild.LocalSteps(model, torch.optim.{name}(...))" if name in _ONLY_IN_TORCH else ""
    raise AttributeError(f"module 'hogwild' has no attribute {name!r}{remedy}")


def __dir__() -> list[str]:
    return __all__


import_after("accelerate", "hogwild._frameworks.accelerate_data")
