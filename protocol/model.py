"""A model's spec: its tensors and its rule. Also how two specs are compared, and how shards divide one."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from hogwild.protocol import limits
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.rules import OUTER_RULE, RULES, Rule

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, lt=1 << 60)]
DType = Literal[
    "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool",
    "complex64",
]  # fmt: skip

_CUT_FROM_BYTES = 16 << 10
_STATISTICS = {"mean", "var", "variance", "std", "avg", "average"}
ArrayKey = tuple[int, str]  # a tensor's index, and "weights" or the name of a state array


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class NormalInit(Record, frozen=True):
    """Has the server generate a tensor's initial values, so that no worker need ever hold them.

    Users' pickled tables name this class, so it must stay importable from here.
    """

    std: Annotated[float, Meta(ge=0, le=1e12)]
    seed: Count
    zero_row: Count | None = None
    given: Count = 0  # how many rows its first worker sends instead
    by_row: bool = False  # each row has its own random stream, which is quicker. Keyed tables always do


class Keyed(Record, frozen=True):
    """Makes a table take any int64 id. Its shape has zero rows, since rows are added and evicted as it is used."""

    max_rows: Annotated[int, Meta(ge=1, lt=1 << 60)] | None = None
    min_count: Annotated[int, Meta(ge=1, lt=1 << 30)] = 1
    steps_to_live: Annotated[int, Meta(ge=1, lt=1 << 30)] | None = None

    def __str__(self) -> str:
        return f"max_rows={self.max_rows}, min_count={self.min_count}, steps_to_live={self.steps_to_live}"


class TensorSpec(Record, frozen=True):
    name: Name
    shape: Annotated[tuple[Count, ...], Meta(max_length=limits.DIMENSIONS)]
    dtype: DType = "float32"
    buffer: bool = False
    frozen: bool = False  # gets no optimizer state until its first gradient
    aliases: tuple[Name, ...] = ()  # the other names of a tied tensor
    init: NormalInit | None = None
    keyed: Keyed | None = None

    def __post_init__(self) -> None:
        if math.prod(max(size, 1) for size in self.shape) > limits.ELEMENTS:
            raise ValueError(f"tensor {self.name!r} has more than {limits.ELEMENTS} elements")
        if self.init and not self.trainable:
            raise ValueError(f"tensor {self.name!r} has an init but is not a floating-point parameter")
        if self.keyed and not (self.init and self.takes_lookups and not self.rows):
            raise ValueError(f"tensor {self.name!r} is keyed, so it needs an init, float32 and the shape [0, columns]")

    @property
    def takes_lookups(self) -> bool:
        return self.trainable and self.dtype == "float32" and len(self.shape) == 2 and self.shape[1] > 0

    @property
    def is_server_initialized(self) -> bool:
        """Whether the server generates its initial values, so that it is registered with none."""
        return self.init is not None and not self.init.given

    @property
    def trainable(self) -> bool:
        return not self.buffer and "float" in self.dtype

    @property
    def is_statistic(self) -> bool:
        """Judged by its name, such as `running_var`. An infinity there is an overflow, but in a mask it is intended."""
        return not _STATISTICS.isdisjoint(self.name.rpartition(".")[2].split("_"))

    @property
    def is_written_whole(self) -> bool:
        """Whether it is a buffer that a push overwrites. A change to any other is an edit of just those elements."""
        return self.buffer and (self.is_statistic or math.prod(self.shape) == 1)

    def is_like(self, other: "TensorSpec") -> bool:
        """A keyed table's options may differ."""
        is_same_kind = self.buffer == other.buffer and bool(self.keyed) == bool(other.keyed)
        return is_same_kind and (self.shape, self.dtype) == (other.shape, other.dtype)

    @property
    def stored(self) -> np.dtype:
        """The type on the server and the wire: half-precision tensors have float32 masters."""
        return np.dtype("float32" if self.dtype.endswith("float16") else self.dtype)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])

    def __str__(self) -> str:
        if self.keyed:
            return f"a keyed table of {self.row_length} columns"
        tied = f", tied to {', '.join(self.aliases)}" if self.aliases else ""
        return f"{'buffer' if self.buffer else 'parameter'} {self.dtype} {list(self.shape)}{tied}"


class FirstWeights(Record, frozen=True):
    """What a model was registered with, if by a job's worker other than rank 0."""

    job: Annotated[str, Meta(max_length=limits.NAME_LENGTH)]
    fingerprints: Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)]  # of each tensor's values


class ModelSpec(Record, frozen=True):
    rule: Name
    tensors: Annotated[tuple[TensorSpec, ...], Meta(min_length=1, max_length=limits.TENSORS)]
    states: tuple[str, ...] = ()
    initial_accumulator: Annotated[float, Meta(ge=0, le=1e38)] = 0.0
    positional: bool = False  # built from bare parameters, so the names mean nothing
    added: Count = 0  # how many tensors were appended after registration. A joining worker may lack them
    shards: Annotated[tuple[Name, ...], Meta(max_length=limits.SHARDS)] = ()  # server ids, if several
    started_by: Annotated[str, Meta(max_length=limits.NAME_LENGTH)] = ""  # the job that started it afresh
    first_weights: FirstWeights | None = None

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise ValueError(f"rule: {self.rule!r} is not one of {', '.join(RULES)}")
        if unknown := set(self.states) - set(self.rule_record.state_names):
            raise ValueError(f"states: {self.rule} has no {sorted(unknown)}")
        seen: set[str] = set()
        for name in (name for tensor in self.tensors for name in (tensor.name, *tensor.aliases)):
            if name in seen:
                raise ValueError(f"tensors: the name {name!r} is used twice")
            seen.add(name)

    @property
    def rule_record(self) -> Rule:
        return RULES[self.rule]

    def first_value(self, array: str) -> float:
        """Returns what a state array holds before any push."""
        state = self.rule_record.state(array)
        return self.initial_accumulator if state and state.accumulator else 0.0


def row_ranges(tensors: Sequence[TensorSpec], shards: int) -> list[list[range]]:
    """The rows of each tensor that each shard holds, as `[shard][tensor]`.

    Large tensors are cut evenly and small ones go whole to the lightest shard. A tensor's place depends
    only on those before it, so appending tensors moves nothing.
    """
    held: list[list[range]] = [[] for _ in range(shards)]
    loads = [0] * shards
    for tensor in tensors:
        rows, row_bytes = tensor.rows, tensor.row_length * tensor.stored.itemsize
        if rows * row_bytes >= _CUT_FROM_BYTES and rows >= shards:
            cuts = [rows * shard // shards for shard in range(shards + 1)]
        else:
            lightest = loads.index(min(loads))
            cuts = [0] * (lightest + 1) + [rows] * (shards - lightest)
        for shard in range(shards):
            held[shard].append(range(cuts[shard], cuts[shard + 1]))
            loads[shard] += len(held[shard][-1]) * row_bytes
    return held


def locate(shared: ModelSpec, tensors: Sequence[TensorSpec], positional: bool) -> list[int | None]:
    """Each tensor's index in the shared model, or None where that lacks it."""
    if not (positional or shared.positional):
        named = {name: i for i, tensor in enumerate(shared.tensors) for name in (tensor.name, *tensor.aliases)}
        return [named.get(tensor.name) for tensor in tensors]
    parameters = (i for i, tensor in enumerate(shared.tensors) if not tensor.buffer)
    return [None if tensor.buffer else next(parameters, None) for tensor in tensors]


def differences(shared: ModelSpec, own: ModelSpec, may_gain: bool = False) -> list[str]:
    """The reasons why a worker with `own` cannot train `shared`.

    The server need not have its added tensors yet, nor any that has a name if the model `may_gain` them.
    """
    found = []
    if own.rule != shared.rule:
        found.append(f"the rule is {own.rule} here but {shared.rule} on the server")
    elif set(own.states) != set(shared.states):
        deciders = {OUTER_RULE: "outer_momentum decides", "Adagrad": "row_wise decides"}
        deciding = deciders.get(own.rule, "momentum, centered and amsgrad decide")
        found.append(
            f"the optimizer state is {sorted(own.states)} here but {sorted(shared.states)} on the server"
            f" ({deciding} it)"
        )
    by_name = not (own.positional or shared.positional)
    indices = locate(shared, own.tensors, own.positional)
    for position, (tensor, index) in enumerate(zip(own.tensors, indices, strict=True)):
        if index is None:
            if position < len(own.tensors) - own.added and not (may_gain and by_name):
                found.append(f"{tensor.name!r} ({tensor}) is not on the server")
            continue
        other = shared.tensors[index]
        same_ties = not by_name or {tensor.name, *tensor.aliases} == {other.name, *other.aliases}
        if not (tensor.is_like(other) and same_ties):
            found.append(f"{tensor.name!r} is {tensor} here but {other} on the server")
    matched = set(indices)
    for index, other in enumerate(shared.tensors[: len(shared.tensors) - shared.added]):
        if index not in matched and not (own.positional and other.buffer):
            found.append(f"the server's {other.name!r} ({other}) is not here")
    return found


def mismatch(name: str, found: Sequence[str], advice: str) -> MismatchError:
    more = f"; and {len(found) - 8} more" if len(found) > 8 else ""
    return MismatchError(f"model {name!r} differs from the server's: {'; '.join(found[:8])}{more}. {advice}")


def other_options(name: str, shared: TensorSpec, own: Keyed, whose: str) -> MismatchError:
    found = [f"{shared.name!r} has {own} here, but {shared.keyed} in {whose}"]
    return mismatch(
        name,
        found,
        "Give every worker the same options. To change them, first end those that train now, and have the table in the"
        " module when the optimizer is made",
    )
