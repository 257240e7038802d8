"""With `overlap=True`, a push travels in a thread while the script computes its next gradient.

| stage | when | what happens |
| --- | --- | --- |
| `start` | in a step | the gradients are checked and copied, and the thread sends the copies |
| `land` | before any other request | the push is acknowledged, with its batches, or its error is raised |
| `finish` | in the next step, a pull or a close | the model takes the reply, and keeps any edits |
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Sequence

from hogwild.protocol.batches import Commit
from hogwild.protocol.entries import Clipping
from hogwild.protocol.errors import RejectedError, RevokedError
from hogwild.protocol.messages import Done, Report
from hogwild.protocol.rules import Options
from hogwild.worker.client.model import ModelClient
from hogwild.worker.client.tasks import Task, TaskThread, despite_interrupts
from hogwild.worker.hooks import Hook
from hogwild.worker.replica.plan import CopiedPlan, Gradients
from hogwild.worker.replica.replica import Replica
from hogwild.worker.replica.sparse import sparse_weights
from hogwild.worker.replica.structure import Structure
from hogwild.worker.replica.tensor import LocalTensor, names
from hogwild.worker.share.held import HeldBatches
from hogwild.worker.warn import warn

_Metrics = dict[str, list[float]]


@dataclasses.dataclass
class _Push:
    plan: CopiedPlan
    options: tuple[Options, ...]
    clipping: Clipping | None
    based_on: Sequence[int]  # each shard's version of the weights that the gradients are from
    version: int  # that it is expected to make
    metrics: _Metrics
    commit: Commit | None
    replied_at: Sequence[int] = ()  # each shard's version


def check_can_overlap(structure: Structure) -> None:
    sparse = sparse_weights(structure.module)
    if tables := [local for local in structure.tensors if local.remote or id(local.tensor) in sparse]:
        raise ValueError(
            f"overlap=True is for dense models, but rows of {names(tables)} are read from the server during the forward"
            " pass. Leave it out"
        )


def _send(client: ModelClient, push: _Push, thread: int) -> Done:
    if metrics := dict(push.metrics):
        push.metrics.clear()
        client.request(Report, metrics=metrics)
    client.keep_level(thread=thread)
    with client.gradients_from(push.based_on):
        done = client.transfer(push.plan.entries, push.options, push.clipping, commit=push.commit)
    push.replied_at = [shard.version for shard in client.shards]
    return done


class Overlap:
    """Callers hold the client's lock, except to `wait`. The thread does not take it."""

    def __init__(self, replica: Replica, held: HeldBatches) -> None:
        self._replica, self._client, self._held = replica, replica.client, held
        self.thread = TaskThread("hogwild-push")
        self._under_way: tuple[Task, _Push] | None = None
        self._reply: tuple[CopiedPlan, Done, Sequence[int]] | None = None
        self._metrics: _Metrics = collections.defaultdict(list)
        self._based_on: Sequence[int] = ()
        self._has_warned = False
        self.dropped, self._client.wait_for_push = 0, Hook(self.wait)

    @property
    def version(self) -> int:
        """With the push that is under way."""
        return under_way[1].version if (under_way := self._under_way) else self._client.version

    def report(self, metrics: _Metrics) -> None:
        """They go with the next push."""
        for name, values in metrics.items():
            self._metrics[name] += values

    def start(self, gradients: Gradients, options: tuple[Options, ...], written: list[LocalTensor]) -> None:
        plan, clipping = self._replica.copy_push(gradients, written)
        based_on = self._based_on or self._client.based_on
        push = _Push(plan, options, clipping, based_on, self._client.version + 1, self._metrics, self._held.commit())
        task = Task(functools.partial(_send, self._client, push, threading.get_ident()))

        def dispatch() -> None:
            self._under_way, self._based_on, self._metrics = (task, push), (), collections.defaultdict(list)
            self.thread.send(task)

        despite_interrupts(dispatch)
        self._replica.note_push()
        if self._replica.edits_after_steps:  # which must apply to this push's result
            if not self._has_warned:
                self._has_warned = True
                warn("the script edits trained weights between steps, so despite overlap=True each waits for its push")
            self.finish()

    def wait(self) -> None:
        """It changes nothing, so a signal handler may call it."""
        if (under_way := self._under_way) and not self.thread.is_calling:
            self.thread.finish(under_way[0])

    def land(self) -> None:
        self.wait()
        if under_way := self._under_way:
            (task, push), self._under_way = under_way, None
            try:
                if done := self._outcome(task, push):
                    self._reply = push.plan, done, push.replied_at
            except BaseException as error:
                self._held.after_failed_push(isinstance(error, RejectedError), may_step_again=False)
                raise
            finally:
                self._replica.pushes -= not self._reply or self._reply[1].dropped
                self.dropped += bool(self._reply and self._reply[1].dropped)

    def _outcome(self, task: Task, push: _Push) -> Done | None:
        """None if another worker has had its batches."""
        while isinstance(task.error, RevokedError):
            self._held.note_revoked()
            self._held.ask()
            if not self._held.sending:
                return None
            push.commit = self._held.commit()
            (task := Task(functools.partial(_send, self._client, push, threading.get_ident()))).run()
        if task.error:
            raise task.error
        if push.commit:
            self._held.after_push(task.result.batches)
        done: Done = task.result
        return done

    def finish(self, is_in_step: bool = False) -> bool:
        """Returns False if the model has been rolled back, so that a gradient from before is of no use."""
        self.land()
        is_rolled_back, reply, self._reply = self._client.is_rolled_back, self._reply, None
        self._based_on = (self._based_on or self._client.based_on) if is_in_step else ()
        if reply:
            self._replica.take_copied_reply(*reply)
        if self._metrics and not is_in_step:
            metrics, self._metrics = self._metrics, collections.defaultdict(list)
            self._client.request(Report, metrics=dict(metrics))
        return not (reply and is_rolled_back)
