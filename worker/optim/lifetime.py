"""The optimizers open in this process: their default names, what each goes on from, and closing them at its end."""

import atexit
import contextlib
import gc
import itertools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import warnings
import weakref
from typing import Any, Self

from torch import Tensor

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job, stage
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import hosting
from hogwild.worker.replica import neighbours
from hogwild.worker.replica.edits import listed
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensors import LocalTensor

log = logging.getLogger("hogwild")

_open: "weakref.WeakKeyDictionary[Any, tuple[list[str], weakref.ref[Replica]]]" = weakref.WeakKeyDictionary()
_watched_children: set[int] = set()
# Kept alive from here, or the collector could close an optimizer's sockets before the optimizer has used them to leave.
_clients: set[ModelClient] = set()
# By server and name: the first parameter of an optimizer that trained that model, and has closed.
_trained_before: dict[tuple[str, str], "weakref.ref[Tensor]"] = {}


class Closable:
    def _close(self, asked: bool, failed: bool) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(HogwildError) if kind else contextlib.nullcontext():
            self._close(asked=kind is None, failed=kind is not None)


def open_names(endpoints: list[str]) -> set[str]:
    return {replica.client.name for replica in _open_at(endpoints).values()}


def _open_at(endpoints: list[str]) -> dict[Any, Replica]:
    replicas = ((optimizer, reference()) for optimizer, (at, reference) in list(_open.items()) if at == endpoints)
    return {optimizer: replica for optimizer, replica in replicas if replica and replica.usable}


def default_name(endpoints: list[str], fresh: bool) -> str:
    """With `fresh`, one that has trained is from a cell's last run. One that has not is a fellow, as in a GAN."""

    def taken() -> set[str]:
        return {each.client.name for each in _open_at(endpoints).values() if not (fresh and each.pushes)}

    if "default" in taken():
        gc.collect()  # or the name would depend on when the collector last ran
    names = itertools.chain(["default"], (f"default-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken())


def close_named(endpoints: list[str], name: str) -> None:
    """Quietly, since their model is about to go."""
    for optimizer, replica in _open_at(endpoints).items():
        if replica.client.name == name:
            with contextlib.suppress(HogwildError):
                optimizer._close(asked=False, failed=True)  # noqa: SLF001 (ours, but hidden)


def warn_of_inheriting(replica: Replica, adopted: list[LocalTensor], has_state: bool, named: bool) -> bool:
    """Whether it goes on from this process's earlier work. `adopted` are the tensors whose own values it dropped."""
    client, discarded = replica.client, [local for local in adopted if local.group != READ]
    closed_one = _trained_before.get((client.server, client.name)) if client.version else None
    open_one = any(other.pushes for other in neighbours.of_the_same_model(replica))
    # Another module that is given the name, and the same weights, means to go on.
    unasked = closed_one and (not named or any(local.tensor is closed_one() for local in replica.tensors))
    if (discarded and (closed_one or open_one)) or (unasked and has_state and replica.trained):
        warnings.warn(
            f"{listed(discarded or replica.trained)} go on from the shared weights and state that an earlier optimizer"
            f" left as {client.name!r}, at version {client.version}, where torch.optim would start afresh. To start"
            " again, pass fresh=True. To keep both, give another name=",
            stacklevel=4,
        )
        return True
    return False


def tell_of_resuming(client: ModelClient, adopted: list[LocalTensor]) -> None:
    if (client.version or adopted) and client.comes_after_all_have_left() and not _is_merely_late(client):
        instead = f", in place of this worker's {listed(adopted)}" if adopted else ""
        log.warning(
            "hogwild: resuming %r from version %d%s. To start again, use a new folder, or fresh=True",
            client.name, client.version, instead,
        )  # fmt: skip


def _is_merely_late(client: ModelClient) -> bool:
    """Whether the workers that have been and gone are of its own job."""
    here = job.current()
    if here.workers == 1 and not multiprocessing.parent_process():
        return False
    return client.spec.started_by.startswith(f"{hosting.job_id(here)}/") or client.began_with_its_job()


def opened(optimizer: Any, endpoints: list[str], replica: Replica) -> None:
    _open[optimizer] = endpoints, weakref.ref(replica)
    _clients.add(replica.client)
    if not replica.client.version:
        _trained_before.pop((replica.client.server, replica.client.name), None)
    stage.note(stage.TRAINING)
    # Registered anew so that it runs first, while any server that this process started is still up.
    atexit.unregister(close_all)
    atexit.register(close_all)
    if multiprocessing.parent_process() and os.getpid() not in _watched_children:  # those skip atexit
        _watched_children.add(os.getpid())
        multiprocessing.util.Finalize(None, close_all, exitpriority=10)


def hand_over(old: Any, new: Any) -> None:
    """To another object with a `_close`."""
    if entry := _open.pop(old, None):
        _open[new] = entry


def closed(optimizer: Any, replica: Replica, done: bool) -> None:
    """`done` if the script has said that it is, by closing with no error on its way."""
    _open.pop(optimizer, None)
    _clients.discard(replica.client)
    if replica.pushes and replica.trained:
        _trained_before[replica.client.server, replica.client.name] = weakref.ref(replica.trained[0].tensor)
    if ((done and replica.pushes) or replica.client.stopped) and not _open:
        stage.note(stage.FINISHED)


def close_all(asked: bool = False, failed: bool = False) -> None:
    for optimizer in list(_open):
        with contextlib.suppress(HogwildError):
            optimizer._close(asked, failed or hasattr(sys, "last_value"))  # noqa: SLF001 (ours, but hidden)
