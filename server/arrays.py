"""Moving whole arrays between payloads and a model: registering, storing, editing, growing and fetching."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import merging
from hogwild.engine.keyed import IDS
from hogwild.engine.lookups import grouped
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol import edits, rows
from hogwild.protocol.entries import BFLOAT16, READ, WHOLE, PayloadLayout, ShardSpec
from hogwild.protocol.errors import ProtocolError, RejectedError
from hogwild.protocol.limits import PART_BYTES
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.model import ArrayKey, ModelSpec, TensorSpec
from hogwild.protocol.payload import Bytes, as_bytes, padded, to_bfloat16
from hogwild.protocol.rules import WEIGHTS, Options, Rule
from hogwild.server.tables import table_init
from hogwild.server.tables.tables import Tables, start_keyed

_UNKNOWN_BOUND = -1.0


def payload_size(shard_spec: ShardSpec, keys: Iterable[ArrayKey]) -> int:
    return sum(padded(shard_spec.nbytes_of(key)) for key in keys)


def unpack(
    shard_spec: ShardSpec, rule: Rule, keys: Sequence[ArrayKey], payload: np.ndarray
) -> dict[ArrayKey, np.ndarray]:
    if len(payload) != (size := payload_size(shard_spec, keys)):
        raise ProtocolError(f"field 'size': the arrays named take {size} bytes, but {len(payload)} came")
    arrays, offset = {}, 0
    for index, name in keys:
        tensor, size = shard_spec.tensors[index], shard_spec.nbytes_of((index, name))
        arrays[index, name] = payload[offset : offset + size].view(tensor.stored)
        offset += padded(size)
        _check_values(tensor, rule, name, arrays[index, name])
    return arrays


def _check_values(tensor: TensorSpec, rule: Rule, name: str, values: np.ndarray) -> None:
    if tensor.trainable and len(values) and (name != WEIGHTS or not tensor.frozen):
        least, most = values.min(), values.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            raise RejectedError(f"tensor {tensor.name!r}: a NaN or an infinity in its {name}; nothing was stored")
        if least < 0 and (state := rule.state(name)) and state.never_negative:
            raise RejectedError(f"tensor {tensor.name!r}: a negative value in its {name}; nothing was stored")


def _unpack_keyed(spec: ModelSpec, first: int, payload: np.ndarray) -> tuple[dict[ArrayKey, np.ndarray], np.ndarray]:
    """Returns the keyed tables' first ids and rows, which begin a registration's payload, and the rest of it."""
    arrays = {}
    for index, tensor in list(enumerate(spec.tensors))[first:]:
        if tensor.keyed and tensor.init and (count := tensor.init.given):
            ids_size, size = 8 * count, 4 * count * tensor.row_length
            if len(payload) < ids_size + size:
                raise ProtocolError(f"field 'size': too few bytes came for the {count} rows of {tensor.name!r}")
            ids = arrays[index, IDS] = payload[:ids_size].view(np.int64)
            arrays[index, WEIGHTS] = payload[ids_size:][:size].view(np.float32)
            _check_values(tensor, spec.rule_record, WEIGHTS, arrays[index, WEIGHTS])
            rows.check_not_reserved(tensor, ids)
            if len(grouped(ids)[0]) < count or count > (tensor.keyed.max_rows or count):
                raise RejectedError(f"tensor {tensor.name!r}: its first ids repeat, or are more than max_rows")
            payload = payload[padded(ids_size + size) :]
    return arrays, payload


def append(allocator: Allocator, model: SharedModel, spec: ModelSpec, first: int, payload: np.ndarray) -> None:
    """Adds the tensors of `spec` from `first` on, with their initial weights."""
    shard_spec = ShardSpec(spec, model.shard)
    new = list(enumerate(spec.tensors))[first:]
    sent, payload = _unpack_keyed(spec, first, payload)
    whole = [(index, WEIGHTS) for index, tensor in new if not (tensor.is_server_initialized or tensor.keyed)]
    sent |= unpack(shard_spec, spec.rule_record, whole, payload)
    trained = [index for index, tensor in new if tensor.trainable and not tensor.frozen]
    keys = [(index, WEIGHTS) for index, _ in new] + [(index, name) for index in trained for name in spec.states]
    later = {index for index, _ in new if table_init.is_initialized_later(shard_spec, index)}

    def fill(key: ArrayKey, into: np.ndarray) -> None:
        if key in sent:
            into[:] = sent[key]
        elif key[1] == WEIGHTS:
            table_init.init_rows(shard_spec, key[0], 0, into)

    with model.growing:
        table_init.mark_uninitialized(allocator, model, shard_spec, [index for index, _ in new], later)
        fill_keyed = functools.partial(start_keyed, allocator, spec, model.shard, sent)
        model.grow(allocator, keys, trained, spec=spec, fill=fill, fill_keyed=fill_keyed, unclaimed=later)


def check_keys(model: SharedModel, keys: Iterable[ArrayKey]) -> None:
    for index, name in keys:
        model.shard_spec.check_index(index, "arrays")
        tensor = model.shard_spec.tensors[index]
        if name != WEIGHTS and not (tensor.trainable and name in model.spec.rule_record.state_names):
            raise ProtocolError(f"tensor {tensor.name!r} has no array {name!r} under {model.spec.rule}")


def store(allocator: Allocator, model: SharedModel, tables: Tables, message: Store, payload: np.ndarray) -> None:
    check_keys(model, message.arrays)
    for index, _ in message.steps:
        model.shard_spec.check_index(index, "steps")
    size = payload_size(model.shard_spec, message.arrays) if message.rows else len(payload)
    sent = unpack(model.shard_spec, model.spec.rule_record, message.arrays, payload[:size])
    writes = rows.unpack(model.shard_spec, message.rows, payload[size:])
    for write in writes:
        for name, values in write.arrays.items():
            _check_values(model.spec.tensors[write.tensor], model.spec.rule_record, name, values)
    untouched = set() if message.initial else set(range(len(model.spec.tensors))) - model.live - model.rewritten
    rewritten = [write.tensor for write in writes if write.tensor in untouched] + [
        index
        for index, name in sent
        if name == WEIGHTS and index in untouched and not np.array_equal(sent[index, name], model.arrays[index, name])
    ]
    with tables.storing(writes, (index for index, _ in message.steps)):
        if rewritten or sent.keys() - model.arrays.keys():
            model.grow(allocator, sent, rewritten=rewritten)
        if sent or message.steps or not writes:  # workers hold no rows, so those alone need no pull
            _store_whole(model, message, sent)


def _store_whole(model: SharedModel, message: Store, sent: dict[ArrayKey, np.ndarray]) -> None:
    for index, step in message.steps:
        has_state = step or any((index, name) in sent for name in model.spec.rule_record.state_names)
        model.set_step(index, step, math.inf if index in message.unbounded else _UNKNOWN_BOUND if has_state else 0.0)
        for name in model.spec.rule_record.state_names:
            if (index, name) in model.arrays and (index, name) not in sent:
                model.whole((index, name)).fill(model.spec.first_value(name))
        model.mark(index)
    if model.version and any(name == WEIGHTS for _, name in sent):
        model.words[at.PUBLISHED] = True
        model.note_replacement()
    for key, values in sent.items():
        model.arrays[key][:] = values
        model.mark(key[0])
    model.add(at.REVISION)


def edit(allocator: Allocator, model: SharedModel, message: Edit, payload: np.ndarray, progress: np.ndarray) -> None:
    """Changes only the elements named. Safe to repeat with the same `progress`."""
    changes = list(edits.unpack(model.shard_spec, message, payload))
    if unread := {change.tensor for change in changes} - model.live:
        # A tensor that is edited a second time is likely to be edited often, so every step reads it from now on.
        model.grow(allocator, (), unread & model.rewritten, rewritten=unread)
    if any(each.method == edits.ASSIGN and model.tensor_words[each.tensor][at.STEP] for each in changes):
        model.note_replacement()
    start = 0
    for change in changes:
        merging.apply(change, model.arrays[change.tensor, WEIGHTS], progress, start)
        model.mark(change.tensor, np.flatnonzero(change.mask.any(1)) if change.ids is None else change.ids)
        start += len(change.values)
    if unread:
        model.add(at.REVISION)


def is_prepared(model: SharedModel, layout: PayloadLayout, groups: tuple[Options, ...]) -> bool:
    """Whether the model has all the state that a push needs. Unfreezing a layer or turning on momentum needs more."""
    if layout.groups > len(groups):
        raise ProtocolError(f"field 'groups': the table uses {layout.groups} groups, but {len(groups)} came")
    if groups != layout.prepared.groups:
        if not layout.prepared.covers(model.spec.rule_record, groups):
            keys, written = _needs(model, layout, groups)
            if not (written <= model.live and keys <= model.arrays.keys()):
                return False
        layout.prepared.groups = groups
    return True


def prepare(allocator: Allocator, model: SharedModel, layout: PayloadLayout, groups: tuple[Options, ...]) -> None:
    model.grow(allocator, *_needs(model, layout, groups))


def _needs(model: SharedModel, layout: PayloadLayout, groups: tuple[Options, ...]) -> tuple[set[ArrayKey], set[int]]:
    """The state arrays that a push uses, and the tensors that it writes."""
    states = [model.spec.rule_record.states_needed(options) for options in groups]
    keys = {(entry.tensor, name) for entry in layout.entries if entry.action >= 0 for name in states[entry.action]}
    return keys, {entry.tensor for entry in layout.entries if entry.action != READ}


def reply_pieces(model: SharedModel, layout: PayloadLayout, request: np.ndarray) -> Iterator[Bytes]:
    """The weights that answer a push or pull. Each is read only when the client is ready for it."""
    arrays, shard_spec = model.arrays, model.shard_spec
    named = {
        entry.tensor: request[entry.ids : entry.source].view(np.int64) - shard_spec.rows[entry.tensor].start
        for entry in layout.entries
        if entry.rows != WHOLE
    }

    def pieces() -> Iterator[Bytes]:
        for entry in layout.entries:
            if entry.elements:
                values = arrays[entry.tensor, WEIGHTS]
                for part in _parts(values, shard_spec.row_lengths[entry.tensor], named.get(entry.tensor)):
                    yield to_bfloat16(as_bytes(part)) if entry.target_type == BFLOAT16 else as_bytes(part)

    return pieces()


def _parts(values: np.ndarray, row_length: int, rows: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yields a tensor or some of its rows, about one message at a time. Only the last part may need padding."""
    if rows is None:
        step = PART_BYTES // values.itemsize
        return (values[start : start + step] for start in range(0, len(values), step))
    table, step = values.reshape(-1, row_length), padded(PART_BYTES // (row_length * values.itemsize) + 1)
    return (table.take(rows[start : start + step], axis=0) for start in range(0, len(rows), step))
