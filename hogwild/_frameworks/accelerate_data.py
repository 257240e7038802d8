"""Plain accelerate with a hogwild optimizer: the first loader that it prepares shares its batches, as by `share`."""

import copy
import dataclasses
import weakref
from collections.abc import Iterator
from operator import length_hint
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from hogwild._frameworks import accelerate_saves, main_process  # noqa: F401 (importing them changes accelerate)
from hogwild._frameworks.accelerate_collectives import divided, undivided
from hogwild._frameworks.accelerate_streams import Stream, own_part
from hogwild._frameworks.local import scripts_own_optimizers
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.optim.session import Session, SessionOwner
from hogwild.worker.share.feed import Feed

_prepare_loader, _prepare_model = Accelerator.prepare_data_loader, Accelerator.prepare_model
_prepare_optimizer = Accelerator.prepare_optimizer
_iterate, _dispatch = DataLoaderShard.__iter__, DataLoaderDispatcher.__iter__
_ACCELERATOR, _STREAM = "_hogwild_accelerator", "_hogwild_stream"  # on a training loader. The second, if it is a stream


@dataclasses.dataclass
class _Training:
    """An accelerator's newest training loader."""

    kind: tuple[object, ...]
    earlier: "weakref.WeakSet[Any]"  # the optimizers of earlier phases
    has_begun: bool = False


_trainings: "weakref.WeakKeyDictionary[Any, _Training]" = weakref.WeakKeyDictionary()
_fed: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the optimizers that have been open during a training loop


def _begins_a_training(accelerator: Any, loader: Any) -> bool:
    """The first loader does. Once that has been trained on, so does one like it, or the first for a new optimizer."""
    is_a_stream = isinstance(loader.dataset, IterableDataset)
    kind = () if is_a_stream else (length_hint(loader), loader.batch_size, type(loader.sampler), type(loader.dataset))
    if not (last := _trainings.get(accelerator)) or (last.has_begun and not _fed.issuperset(scripts_own_optimizers())):
        _trainings[accelerator] = _Training(kind, weakref.WeakSet(_fed))
    elif last.has_begun and kind and kind == last.kind:
        last.has_begun = False
    else:
        return False
    return True


def _prepare_first_loader(accelerator: Any, loader: Any, device_placement: Any = None, **keywords: Any) -> Any:
    is_ours = job.may_resume() and accelerator.num_processes == 1 and type(loader) is not DataLoaderShard
    is_ours = is_ours and _begins_a_training(accelerator, loader)
    if is_ours and isinstance(loader.dataset, IterableDataset) and scripts_own_optimizers():  # split as under DDP
        prepared = own_part(loader, accelerator, device_placement)
        vars(prepared)[_STREAM] = Stream(loader, accelerator._schedulers)  # noqa: SLF001 (it has no public list)
    else:
        prepared = _prepare_loader(accelerator, loader, device_placement, **keywords)
    if is_ours:
        vars(prepared)[_ACCELERATOR] = accelerator
    return prepared


def _batches(loader: Any) -> Iterator[Any]:
    own = vars(loader)
    if keys := {name: own[name] for name in ("sampler", "batch_sampler") if name in own}:  # `share` has copied it
        vars(plain := copy.copy(loader.base_dataloader)).update(keys)
        return divided(_on_device(loader, iter(plain)))
    optimizers = scripts_own_optimizers() if job.may_resume() else []
    feeds = [each._session.feed for each in optimizers]  # noqa: SLF001 (ours, but hidden)
    accelerator = own.get(_ACCELERATOR)
    if feeds and _STREAM in own:
        return divided(_streamed(loader, _optimizer_for(accelerator, optimizers)._session))  # noqa: SLF001
    if not feeds or any(each.is_inside for each in feeds):  # the script may share its steps, and draw its own batches
        return undivided(_iterate(loader))
    if accelerator and torch.is_grad_enabled() and _is_training(accelerator):
        return divided(_shared(loader, accelerator, _optimizer_for(accelerator, optimizers)))
    return undivided(_unshared(_iterate(loader), feeds)) if job.workers() > 1 else _iterate(loader)


def _dispatched(loader: Any) -> Iterator[Any]:
    """Any stream but the training's."""
    feeds = [each._session.feed for each in scripts_own_optimizers()]  # noqa: SLF001 (ours, but hidden)
    return undivided(_unshared(_dispatch(loader), feeds)) if job.workers() > 1 else _dispatch(loader)


def _optimizer_for(accelerator: Any, optimizers: list[Any]) -> Any:
    """The oldest of this phase's. Earlier phases' may still be open."""
    training, prepared = _trainings[accelerator], [each.optimizer for each in accelerator._optimizers]  # noqa: SLF001
    training.has_begun = True
    _fed.update(optimizers)

    def is_unfit(each: Any) -> tuple[bool, ...]:
        return each._session.replica.owners.is_superseded, each in training.earlier, each not in prepared  # noqa: SLF001

    return min(optimizers, key=is_unfit)


def _is_training(accelerator: Any) -> bool:
    return max((each.training for each in accelerator._models), default=True)  # noqa: SLF001 (it has no public list)


def _on_device(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    return batches if loader.device is None else (send_to_device(batch, loader.device) for batch in batches)


def _streamed(loader: Any, session: Session) -> Iterator[Any]:
    stream: Stream = vars(loader)[_STREAM]
    yield from stream.batches(_iterate(loader), loader.iteration, session)
    loader.was_done = stream.has_sent_later_steps(session.feed)


def _shared(loader: Any, accelerator: Any, optimizer: Any) -> Iterator[Any]:
    batches, state = optimizer.share(loader.base_dataloader), loader.gradient_state
    session: Session = optimizer._session  # noqa: SLF001 (ours, but hidden)
    session.feed.steps_on_leftovers = state.num_steps > 1 and state.sync_with_dataloader
    loader.begin()
    try:
        for batch in _on_device(loader, iter(batches)):
            loader.end_of_dataloader = batches.position + 1 == len(batches)  # which ends an accumulation
            loader.was_done = batches.was_done
            yield batch
        loader.was_done = batches.was_done
        if state.sync_with_dataloader:  # as after the epoch's last batch, which another worker may have had
            state._set_sync_gradients(True)  # noqa: SLF001 (it has no public setter)
            accelerator.step = 0
    finally:
        loader.end()


def _unshared(batches: Iterator[Any], feeds: list[Feed]) -> Iterator[Any]:
    for batch in batches:
        steps = [each.steps for each in feeds]
        yield batch
        if steps != [each.steps for each in feeds] and not any(each.is_inside for each in feeds):
            raise HogwildError(
                "every worker gets all of this loader's batches, so the script must not step on them. Give prepare()"
                " the training loader before any other, with the optimizer, and call model.train() before each loop"
                " over it. To resume, run the script again on its folder, without skip_first_batches()"
            )


def _prepare_unless_for_ddp(accelerator: Any, *args: Any, **keywords: Any) -> Any:
    if accelerator.num_processes > 1 and scripts_own_optimizers():
        raise HogwildError(
            "accelerate would wrap this model for DDP, and each of its gradients would be pushed once by every worker."
            " Start the script with `hogwild run -n N`, in place of `accelerate launch` or torchrun"
        )
    return _prepare_model(accelerator, *args, **keywords)


def _prepare_in_place(accelerator: Any, optimizer: Any, device_placement: bool | None = None) -> Any:
    """accelerate moves the state to the device by loading it again, but ours is on the server."""
    return _prepare_optimizer(
        accelerator, optimizer, False if isinstance(optimizer, SessionOwner) else device_placement
    )


def _attribute_of_ours(prepared: Any, name: str) -> Any:
    """Such as `version` and `stop`."""
    if name.startswith("_") or not isinstance(optimizer := vars(prepared).get("optimizer"), SessionOwner):
        raise AttributeError(f"{type(prepared).__name__!r} object has no attribute {name!r}")
    return getattr(optimizer, name)


AcceleratedOptimizer.__getattr__ = _attribute_of_ours
Accelerator.prepare_data_loader, Accelerator.prepare_model = _prepare_first_loader, _prepare_unless_for_ddp
Accelerator.prepare_optimizer, DataLoaderDispatcher.__iter__ = _prepare_in_place, _dispatched
DataLoaderShard.__iter__, DataLoaderShard.was_done = _batches, False
