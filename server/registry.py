"""The requests that make, extend, recover and delete models. They run one at a time."""

import asyncio
import gc
import logging
import shutil
from collections.abc import Awaitable, Callable

import msgspec
import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.model import SharedModel
from hogwild.protocol import limits
from hogwild.protocol import messages as m
from hogwild.protocol.epochs import lineage_of
from hogwild.protocol.errors import (
    InUseError,
    LimitError,
    MismatchError,
    ProtocolError,
)
from hogwild.protocol.model import other_options
from hogwild.protocol.rules import WEIGHTS
from hogwild.server import arrays
from hogwild.server.lifecycle import Run
from hogwild.server.model import ServedModel
from hogwild.server.monitoring.tensorboard import EventFiles
from hogwild.server.net.endpoint import Peer, Request
from hogwild.server.storage.catalog import Catalog
from hogwild.server.storage.manifest import Label, Tag
from hogwild.server.tables.row_access import check_keyed

log = logging.getLogger("hogwild")

# Steps are slow while a table is being initialized, so its first worker waits up to this long for that to end.
_INIT_SECONDS = 2.0


def _free(owner: list[ServedModel]) -> None:
    owner.clear()
    gc.unfreeze()  # a model is in reference cycles, and one that was there at the start has been frozen
    gc.collect()
    gc.freeze()


class Registry:
    def __init__(
        self, run: Run, events: EventFiles, connected: Callable[[Peer], bool], save: Callable[[Label], Awaitable[str]],
        save_again: Callable[[], Awaitable[None]],
    ) -> None:  # fmt: skip
        self._run, self._events, self._connected, self._save_again = run, events, connected, save_again
        self._save, self._registering = save, asyncio.Lock()

    async def delete(self, request: Request, message: m.Delete) -> None:
        async with self._registering:
            model = self._run.models.get(message.model)
            if model is None or model.shared.spec.started_by == message.unless_started_by:
                return request.reply(m.Info(info={"version": None}))
            if users := model.workers.attached(self._connected):
                raise InUseError(f"model {model.name!r} is in use by {len(users)} worker(s), such as {users[0]}")
            if message.only_prepare:
                path = await self._keep(model, Tag(message.tag, model.name), message.group) if message.tag else None
                return request.reply(m.Info(info={"version": model.shared.version, "path": path}))
            version, lineage = model.shared.version, lineage_of(model.shared.words[at.EPOCH])
            self._run.forget(model)
            self._run.deleted.add(message.model)
            self._events.start_over(self._run.models.values())
            owner = [model]
            del model
            await asyncio.to_thread(self._run.deletions.add, lineage)
            log.info("deleted model %r at version %d", message.model, version)
            await self._save_again()  # or a restore would bring it back
            await asyncio.to_thread(_free, owner)  # before the reply, since its successor may need the memory
        request.reply(m.Info(info={"version": version}))

    async def _keep(self, model: ServedModel, tag: Tag, group: int) -> str | None:
        """One that has only been loaded does not take the tag from another, which may have been trained."""
        if not ((directory := self._run.directory) and (model.shared.version or model.shared.words[at.WRITES])):
            return None
        if not model.shared.version and tag in (await asyncio.to_thread(Catalog(directory).refresh)).holders():
            return None
        return await self._save(Label(tag, group=group))

    def describe(self, request: Request, message: m.Describe | m.Register) -> None:
        model, server = self._run.models.get(message.model), self._run.server
        request.reply(model.description(server, self._connected) if model else m.Description(server=server))

    def attendance(self, request: Request, message: m.Attendance) -> None:
        request.reply(m.Info(info={"workers": self._run.model(message.model).workers.attached(self._connected)}))

    async def register(self, request: Request, message: m.Register) -> None:
        """The first registration wins. Every worker gets the resulting description, and checks it against its own."""
        run, spec, first = self._run, message.spec, message.first
        async with self._registering:
            model = run.models.get(message.model)
            if model is None and first == 0:
                await self._create(message, request.content)
            elif model and first == len(model.shared.spec.tensors) < len(spec.tensors):
                old, new = model.shared.spec, spec.tensors[first:]
                try:
                    spec = msgspec.structs.replace(old, tensors=old.tensors + new, added=old.added + len(new))
                    spec.__post_init__()
                except ValueError as error:
                    raise ProtocolError(str(error)) from None
                await asyncio.to_thread(arrays.append, run.allocator, model.shared, spec, first, request.content)
        if model := run.models.get(message.model):
            await model.tables.table_init.wait(_INIT_SECONDS)
        self.describe(request, message)

    async def configure(self, request: Request, message: m.Configure) -> None:
        async with self._registering:
            model = self._run.model(message.model)
            check_keyed(model.shared, message.tensor)
            tensor = model.shared.spec.tensors[message.tensor]
            has_same_limits = tensor.keyed == message.keyed
            if not (has_same_limits and tensor.init and tensor.init.std == message.std):
                if not (users := model.workers.attached(self._connected)):
                    await asyncio.to_thread(model.tables.configure, message)
                    await self._save_again()  # or a restore would bring the old options back, unseen by the workers
                elif not has_same_limits:  # as with any first values, the first worker's `std` stands
                    raise other_options(model.name, tensor, message.keyed, f"worker {users[0]}")
        request.reply(m.Info(info={}))

    async def _create(self, message: m.Register, payload: np.ndarray) -> None:
        run, spec = self._run, message.spec
        if len(run.models) >= limits.MODELS:
            raise LimitError(f"the server already has its limit of {limits.MODELS} models")
        if spec.shards and run.server not in spec.shards:
            raise ProtocolError("field 'shards' does not list this server")
        folder, shard = run.arena.new_model_folder(), spec.shards.index(run.server) if spec.shards else 0
        if (lineage := lineage_of(message.heir_of)) in run.deletions.lineages:
            raise MismatchError(f"model {message.model!r} was deleted, or started afresh, while this worker was away")
        try:
            shared = SharedModel.create(run.allocator, folder, message.model, spec, shard, message.temporary, lineage)
            await asyncio.to_thread(arrays.append, run.allocator, shared, spec, 0, payload)
            model = run.host(shared)
        except Exception:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            raise
        model.recovery.takes_any_lineage = run.lost_its_memory and not (lineage or message.model in run.deleted)
        log.info("registered model %r: %d tensors, %s", message.model, len(spec.tensors), spec.rule)

    async def offer(self, request: Request, message: m.Offer) -> None:
        async with self._registering:
            model, keys = self._run.model(message.model), [(index, WEIGHTS) for index in message.tensors]
            arrays.check_keys(model.shared, keys)
            await model.journaled.compile_and_finish_dead_pushes()
            if model.tables.table_init.unfinished() & set(message.tensors):
                await model.tables.table_init.wait()

            def consider() -> bool:
                copy = arrays.unpack(model.shared.shard_spec, model.shared.spec.rule_record, keys, request.content)
                with model.journaled.held():
                    return model.recovery.consider(message, copy, self._run.allocator)

            deleted = lineage_of(message.epoch) in self._run.deletions.lineages
            request.reply(m.Info(info={"taken": not deleted and await asyncio.to_thread(consider)}))
