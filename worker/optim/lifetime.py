"""The optimizers open in this process: their default names, what each goes on from, and closing them at its end."""

import atexit
import collections
import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from typing import Any

from torch import Tensor

from hogwild.protocol.entries import READ
from hogwild.protocol.errors import AbsentError, HogwildError, InUseError, MismatchError, UnreachableError
from hogwild.protocol.messages import REPLACED, Status
from hogwild.worker import exit_status, job, worker_status
from hogwild.worker.client import queries
from hogwild.worker.client.model import ModelClient
from hogwild.worker.discovery import hosting
from hogwild.worker.optim.keywords import Keywords
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.tensor import LocalTensor, names
from hogwild.worker.warn import warn

log = logging.getLogger("hogwild")

_open: "weakref.WeakKeyDictionary[Any, tuple[list[str], weakref.ref[Replica]]]" = weakref.WeakKeyDictionary()
_watched_children: set[int] = set()
_starts: collections.Counter[tuple[job.Job, str, str]] = collections.Counter()  # fresh ones, by address and name
# Kept alive from here, or the collector could close an optimizer's sockets before the optimizer has used them to leave.
_clients: set[ModelClient] = set()
# By server and name: of an optimizer that trained that model and has closed, a parameter and the hash of them all.
_trained_before: dict[tuple[str, str], tuple["weakref.ref[Tensor]", int]] = {}
# The tensors that each gave up for those of a model that had been trained.
_took_over: "weakref.WeakKeyDictionary[Replica, list[LocalTensor]]" = weakref.WeakKeyDictionary()


def open_optimizers() -> list[Any]:
    """Oldest first."""
    return list(_open)


def open_names(endpoints: list[str]) -> set[str]:
    return {replica.client.name for replica in _open_at(endpoints).values()}


def _open_at(endpoints: list[str]) -> dict[Any, Replica]:
    replicas = ((optimizer, reference()) for optimizer, (at, reference) in list(_open.items()) if at == endpoints)
    return {optimizer: replica for optimizer, replica in replicas if replica and replica.client.usable}


def default_name(endpoints: list[str], fresh: bool) -> str:
    """With `fresh=True`, reuses the name of an optimizer that has stepped. One that has not keeps its name."""

    def taken() -> set[str]:
        return {each.client.name for each in _open_at(endpoints).values() if not (fresh and each.pushes)}

    if job.default_name() in taken():
        gc.collect()  # or the name would depend on when the collector last ran
    return next(name for name in job.default_names() if name not in taken())


def start_again(endpoints: list[str], name: str, timeout: float) -> str:
    """For `fresh=True`: deletes the model, once for a job's workers. Returns the `started_by` to register it with."""
    here, address = job.current(), ",".join(endpoints)
    id_, allocation = hosting.job_id(here), job.allocation()
    _starts[here, address, name] += 1
    # A worker may be a shell script that runs several programs, so its launcher does the counting where it can.
    event = repr((here.rank, job.attempt(), address, name))
    starts = worker_status.count(event) or hosting.count(here, event) or _starts[here, address, name]
    if starts > 1 and here.workers > 1 and id_:
        raise HogwildError(
            f"with several workers, fresh=True starts {name!r} again only once in a job, since the others may still be"
            " training it. Give each fold or trial its own name="
        )
    for optimizer, replica in _open_at(endpoints).items():
        if replica.client.name == name:
            close(optimizer, asked=False, failed=True)  # its model is about to go
    mark = f"{id_}/{starts}@{allocation}" if id_ else ""
    if here.restarted and not id_:
        return mark
    if job.requeues():  # the job's id may have changed
        started_by = queries.status(address, timeout)["models"].get(name, {}).get("started_by", "")
        if started_by.endswith(f"/{starts}@{allocation}"):
            return str(started_by)
    try:
        version = queries.delete(address, name, timeout, unless_started_by=mark, tag=REPLACED)
    except InUseError as error:
        raise InUseError(f"{error}, so fresh=True cannot start it again. End those, or use another name=") from None
    if version:
        log.warning("hogwild: starting %r afresh, in place of the model at version %d", name, version)
    return mark


def tell_of_replaced(_: object, error: BaseException | None, *__: object) -> None:
    """Adds to an error that came after `start_again`."""
    if error:
        error.add_note("fresh=True has removed any old model. To get it back, run `hogwild rollback FOLDER replaced`.")


def tell_of_resuming(
    replica: Replica, weights: int, adopted: list[LocalTensor], left_behind: list[LocalTensor], keywords: Keywords
) -> None:
    """`weights` is the hash of those that it came with.

    `adopted` are the tensors that dropped their own values, and `left_behind` the tables that dropped their rows.
    """
    client, structure = replica.client, replica.structure
    left_behind = [local for local in left_behind if local.group != READ]
    closed_one, left = (
        _trained_before.get((client.server, client.name), (None, None)) if client.version else (None, None)
    )
    # If the weights are as that one left them, it is only other workers' steps that have replaced them.
    discarded = [
        local for local in adopted if local.group != READ and (local.remote or not (weights and weights == left))
    ] + left_behind
    # Another module that is given the name, and the same weights, means to go on.
    is_new_phase = closed_one and (not keywords.name or structure.find(closed_one()))
    if (discarded and closed_one) or left_behind or (is_new_phase and structure.spec.states and structure.trained):
        text = _going_on(discarded or structure.trained, client)
        if keywords.name is None and keywords.address is None:  # so nothing in the script asks for that
            raise HogwildError(f"{text}. To go on, pass name={client.name!r}")
        warn(text)
        return
    if discarded and client.version:
        _took_over[replica] = discarded
    if not keywords.quiet and (client.version or adopted) and _follows_an_earlier_job(client):
        instead = f", in place of this worker's {names(adopted)}" if adopted else ""
        log.warning(
            "hogwild: resuming %r from version %d%s. To start again, use a new folder, or fresh=True",
            client.name, client.version, instead,
        )  # fmt: skip


def _going_on(tensors: list[LocalTensor], client: ModelClient) -> str:
    return (
        f"the training of {names(tensors)} would go on from the shared weights and state that an earlier optimizer left"
        f" as {client.name!r}, at version {client.version}, where torch.optim starts afresh. To start again, pass"
        " fresh=True. To keep both, give another name="
    )


def _follows_an_earlier_job(client: ModelClient) -> bool:
    """Whether the workers that joined before this one have all left, and were not of its own job."""
    if not (number := client.shards[0].number):
        return False
    status, here = client.ask(Status()).info, job.current()
    model = status["models"].get(client.name, {})
    if any(worker["heard"] and worker["number"] < number for worker in model.get("workers", ())):
        return False
    began_with_its_server = status["server"]["parent"] and not model.get("inherited")
    is_of_this_job = began_with_its_server or client.spec.started_by.startswith(f"{hosting.job_id(here)}/")
    return not (is_of_this_job and (here.workers > 1 or multiprocessing.parent_process()))


def opened(optimizer: Any, replica: Replica) -> None:
    _open[optimizer] = list(replica.client.endpoints), weakref.ref(replica)
    _clients.add(replica.client)
    if not replica.client.version:
        _trained_before.pop((replica.client.server, replica.client.name), None)
    worker_status.note(worker_status.TRAINING)
    # Registered anew so that it runs first, while any server that this process started is still up.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if multiprocessing.parent_process() and os.getpid() not in _watched_children:  # those skip atexit
        _watched_children.add(os.getpid())
        multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=10)


def closed(optimizer: Any, replica: Replica, done: bool, weights: int) -> None:
    """`done` if the script has said that it is, by closing with no error on its way. `weights` is their hash."""
    _open.pop(optimizer, None)
    _clients.discard(replica.client)
    if replica.pushes and (trained := replica.structure.trained):
        _trained_before[replica.client.server, replica.client.name] = weakref.ref(trained[0].tensor), weights
    if ((done and replica.pushes) or replica.client.stopped) and not _open:
        worker_status.note(worker_status.FINISHED)
    # In `optimizer = ...` run again, the old one goes only after the new one has joined.
    if replica.pushes and not done and threading.main_thread().is_alive():
        for new in _open_at(list(replica.client.endpoints)).values():
            if new.client.name == replica.client.name and not new.pushes and new in _took_over:
                warn(_going_on(_took_over.pop(new), new.client))


def close(optimizer: Any, asked: bool, failed: bool) -> None:
    """If the script has `failed`, no error here hides its own."""
    try:
        optimizer._close(asked, failed)  # noqa: SLF001 (ours, but hidden)
    except HogwildError as error:
        is_deleted = isinstance(error, AbsentError | MismatchError)  # so the model needs nothing more
        if failed or (is_deleted and not asked):
            return
        if isinstance(error, UnreachableError) and not asked:
            raise UnreachableError(f"this worker's last steps are lost. Close it before its server. {error}") from None
        raise


def close_all(asked: bool = False, failed: bool = False) -> None:
    if failed:
        worker_status.note_exception()
    with contextlib.ExitStack() as each:  # which goes on after an error
        for optimizer in reversed(list(_open)):
            each.callback(close, optimizer, asked, failed)


def _close_at_exit() -> None:
    with exit_status.failing_on_error():
        close_all(failed=hasattr(sys, "last_value"))
