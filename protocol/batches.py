"""The records of `share`. A job's batches are numbered from 1, through all of its epochs."""

from typing import Annotated

from msgspec import Meta

from hogwild.protocol import limits
from hogwild.protocol.model import Count, Record

Number = Annotated[int, Meta(ge=0, lt=limits.BATCH_NUMBERS)]
Numbers = Annotated[tuple[Number, ...], Meta(max_length=limits.ARRAYS)]
Opaque = Annotated[bytes, Meta(max_length=limits.EPOCH_BYTES)]  # written and read by workers alone


class Epoch(Record, frozen=True):
    id: Count  # random, since a rollback lets another epoch have the same numbers
    number: Count
    first: Number
    length: Number
    start: Opaque = b""  # what its order is drawn from, and where the schedulers were
    digest: Count = 0  # of its order
    has_ended: bool = False

    @property
    def end(self) -> int:
        return self.first + self.length

    def has(self, batch: int) -> bool:
        return self.first <= batch < self.end


class Wanted(Record, frozen=True, array_like=True):
    """Asks for up to `count` new batches of the epoch that has the numbers from `first` up to `end`."""

    count: Annotated[int, Meta(ge=0, le=limits.ARRAYS)] = 0
    unit: Annotated[int, Meta(ge=1, le=limits.ARRAYS)] = 1  # if it gets fewer, it is by a multiple of this
    first: Number = 0
    end: Number = 0


class Commit(Record, frozen=True, array_like=True):
    """The batches in a push. Both counts are of those that the worker has held since the reply with `generation`."""

    generation: Count
    count: Count  # so many are in this push, or in earlier ones
    known: Count  # it has been told of so many
    wanted: Wanted = Wanted()
