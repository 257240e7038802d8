"""Plain accelerate with a hogwild optimizer: the first loader that it prepares shares its batches, as by `share`."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from hogwild._frameworks import main_process  # noqa: F401 (importing it tells accelerate the rank)
from hogwild._frameworks.accelerate_streams import Stream, own_part
from hogwild._frameworks.local import scripts_own_optimizers
from hogwild.protocol.errors import HogwildError
from hogwild.worker import job
from hogwild.worker.share.feed import Feed

_prepare_loader, _prepare_model = Accelerator.prepare_data_loader, Accelerator.prepare_model
_iterate = DataLoaderShard.__iter__
_with_a_loader: "weakref.WeakSet[Any]" = weakref.WeakSet()
_ACCELERATOR, _STREAM = "_hogwild_accelerator", "_hogwild_stream"  # on the first loader, or on that if it is a stream


def _may_resume() -> bool:
    """Under a launcher even a lone worker shares its batches, so that a restart or a second start repeats none."""
    return bool(job.current().launcher) or job.workers() > 1


def _prepare_first_loader(accelerator: Any, loader: Any, device_placement: Any = None, **keywords: Any) -> Any:
    is_first = accelerator not in _with_a_loader
    _with_a_loader.add(accelerator)
    is_ours = is_first and _may_resume() and accelerator.num_processes == 1 and type(loader) is not DataLoaderShard
    if is_ours and isinstance(loader.dataset, IterableDataset) and scripts_own_optimizers():  # split as under DDP
        prepared = own_part(loader, accelerator, device_placement)
        vars(prepared)[_STREAM] = Stream(loader, accelerator._schedulers)  # noqa: SLF001 (it has no public list)
        return prepared
    prepared = _prepare_loader(accelerator, loader, device_placement, **keywords)
    if is_ours:
        vars(prepared)[_ACCELERATOR] = accelerator
    return prepared


def _batches(loader: Any) -> Iterator[Any]:
    own = vars(loader)
    if keys := {name: own[name] for name in ("sampler", "batch_sampler") if name in own}:  # `share` has copied it
        vars(plain := copy.copy(loader.base_dataloader)).update(keys)
        return _on_device(loader, iter(plain))
    optimizers = scripts_own_optimizers() if _may_resume() else []
    feeds = [each._session.feed for each in optimizers]  # noqa: SLF001 (ours, but hidden)
    stream: Stream | None = own.get(_STREAM)
    if feeds and stream:
        return stream.batches(_iterate(loader), loader.iteration, optimizers[0]._session)  # noqa: SLF001
    if not feeds or any(each.is_inside for each in feeds):  # the script may share its steps, and draw its own batches
        return _iterate(loader)
    if (accelerator := own.get(_ACCELERATOR)) and torch.is_grad_enabled() and _is_training(accelerator):
        return _shared(loader, accelerator, optimizers[0])
    return _unshared(_iterate(loader), feeds) if job.workers() > 1 else _iterate(loader)


def _is_training(accelerator: Any) -> bool:
    return max((each.training for each in accelerator._models), default=True)  # noqa: SLF001 (it has no public list)


def _on_device(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    return batches if loader.device is None else (send_to_device(batch, loader.device) for batch in batches)


def _shared(loader: Any, accelerator: Any, optimizer: Any) -> Iterator[Any]:
    batches, state = optimizer.share(loader.base_dataloader), loader.gradient_state
    optimizer._session.feed.steps_on_leftovers = state.num_steps > 1 and state.sync_with_dataloader  # noqa: SLF001
    loader.begin()
    try:
        for batch in _on_device(loader, iter(batches)):
            loader.end_of_dataloader = batches.position + 1 == len(batches)  # which ends an accumulation
            yield batch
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
                " the training loader before any other, and call model.train() before each loop over it. To resume, run"
                " the script again on its folder, without skip_first_batches()"
            )


def _prepare_unless_for_ddp(accelerator: Any, *args: Any, **keywords: Any) -> Any:
    if accelerator.num_processes > 1 and scripts_own_optimizers():
        raise HogwildError(
            "accelerate would wrap this model for DDP, and each of its gradients would be pushed once by every worker."
            " Start the script with `hogwild run -n N`, in place of `accelerate launch` or torchrun"
        )
    return _prepare_model(accelerator, *args, **keywords)


Accelerator.prepare_data_loader, Accelerator.prepare_model = _prepare_first_loader, _prepare_unless_for_ddp
DataLoaderShard.__iter__ = _batches
