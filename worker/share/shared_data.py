"""What `share` returns."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from hogwild.protocol.errors import HogwildError
from hogwild.worker.share.checks import check_not_cycled, may_be_cycled
from hogwild.worker.share.data import Source, source_of
from hogwild.worker.share.epoch_means import EpochMeans
from hogwild.worker.share.feed import Feed
from hogwild.worker.share.loop import Loop


class SharedData:
    """It has the length and the attributes of the data."""

    def __init__(self, data: Any, feed: Feed, owner: object) -> None:
        self._source: Source = data._source if isinstance(data, SharedData) else source_of(data)  # noqa: SLF001
        self._feed, self._owner = feed, owner
        self._is_checked = False
        self._position_in_whole: int | None = None  # during a loop over all of the batches

    def __len__(self) -> int:
        return len(self._source.data)

    @property
    def was_done(self) -> bool:
        """Whether other workers had done all of the last loop's epoch, as they have after a restart."""
        return bool(self._feed.last_loop and self._feed.last_loop.was_done)

    @property
    def position(self) -> int:
        """The place of the current batch in the job's epoch, from 0."""
        self._feed.knows_the_step = True
        if self._position_in_whole is not None:
            return self._position_in_whole
        return int(self._feed.last_loop.position) if self._feed.last_loop else 0

    def __iter__(self) -> Iterator[Any]:
        return self._own_part(may_be_cycled(inspect.currentframe())) if torch.is_grad_enabled() else self._whole()

    def _whole(self) -> Iterator[Any]:
        try:
            for self._position_in_whole, batch in enumerate(self._source.data):  # noqa: B020
                steps = self._feed.steps
                yield batch
                if self._feed.steps != steps and not torch.is_grad_enabled():
                    raise HogwildError(
                        "a loop under torch.no_grad() gives every worker all of the batches, so it must not step. Begin"
                        " the loop with gradients on"
                    )
        finally:
            self._position_in_whole = None

    def _own_part(self, needs_check: bool) -> Iterator[Any]:
        loop = Loop(self._feed, self._source)
        means, steps = EpochMeans(loop), self._feed.steps
        with contextlib.closing(loop.start()) as batches:
            for batch in batches:
                means.note_batch()
                yield batch
                if inspect.getgeneratorstate(batches) == inspect.GEN_CLOSED:
                    raise HogwildError(
                        "another loop over shared data has begun inside this one, and an optimizer can be in only one"
                        " epoch at a time. Share only the batches that it trains on. Join two datasets in one,"
                        " with torch.utils.data.StackDataset"
                    )
        means.scale_sums(has_stepped=self._feed.steps != steps)
        if needs_check and not (loop.has_had_every_batch or self._is_checked):  # once, since it is slow
            self._is_checked = True
            check_not_cycled(inspect.currentframe())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source.data, name)
