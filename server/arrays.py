"""Moving whole arrays between payloads and a model: registering, storing, editing, growing and fetching."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.memory import Allocator
from hogwild.engine.model import SharedModel
from hogwild.protocol import edits
from hogwild.protocol.entries import BFLOAT16, READ, WHOLE, PayloadLayout, Share
from hogwild.protocol.errors import ProtocolError, RejectedError
from hogwild.protocol.limits import PART_BYTES
from hogwild.protocol.messages import Edit, Store
from hogwild.protocol.model import ArrayKey, ModelSpec, NormalInit
from hogwild.protocol.payload import Bytes, as_bytes, padded, to_bfloat16
from hogwild.protocol.rules import WEIGHTS, Options, Rule

_DRAW = 1 << 20
_UNKNOWN_BOUND = -1.0


def payload_size(share: Share, keys: Iterable[ArrayKey]) -> int:
    return sum(padded(share.nbytes[index]) for index, _ in keys)


def unpack(share: Share, rule: Rule, keys: Sequence[ArrayKey], payload: np.ndarray) -> dict[ArrayKey, np.ndarray]:
    if len(payload) != (size := payload_size(share, keys)):
        raise ProtocolError(f"field 'size': the arrays named take {size} bytes, but {len(payload)} came")
    arrays, offset = {}, 0
    for index, name in keys:
        tensor = share.tensors[index]
        values = arrays[index, name] = payload[offset : offset + share.nbytes[index]].view(tensor.stored)
        offset += padded(share.nbytes[index])
        if tensor.trainable and len(values) and (name != WEIGHTS or not tensor.frozen):
            least, most = values.min(), values.max()
            if not (np.isfinite(least) and np.isfinite(most)):
                raise RejectedError(f"tensor {tensor.name!r}: a NaN or an infinity in its {name}; nothing was stored")
            if least < 0 and (state := rule.state(name)) and state.never_negative:
                raise RejectedError(f"tensor {tensor.name!r}: a negative value in its {name}; nothing was stored")
    return arrays


def append(allocator: Allocator, model: SharedModel, spec: ModelSpec, first: int, payload: np.ndarray) -> None:
    """Adds the tensors of `spec` from `first` on, with their initial weights."""
    share = Share(spec, model.shard)
    new = list(enumerate(spec.tensors))[first:]
    sent = unpack(share, spec.rule_record, [(index, WEIGHTS) for index, tensor in new if not tensor.init], payload)
    trained = [index for index, tensor in new if tensor.trainable and not tensor.frozen]
    keys = [(index, WEIGHTS) for index, _ in new] + [(index, name) for index in trained for name in spec.states]
    model.grow(allocator, keys, trained, spec, functools.partial(_initialise, share, sent))


def _initialise(share: Share, sent: dict[ArrayKey, np.ndarray], key: ArrayKey, into: np.ndarray) -> None:
    index, name = key
    if key in sent:
        into[:] = sent[key]
    elif name == WEIGHTS and (init := share.tensors[index].init):
        rows, length = share.rows[index], share.row_lengths[index]
        _draw(init, rows.start * length, into)
        if init.zero_row is not None and init.zero_row in rows:
            into[(init.zero_row - rows.start) * length :][:length] = 0


def _draw(init: NormalInit, first: int, into: np.ndarray) -> None:
    """Each stretch of the whole tensor has its own stream, so that sharding does not change the values."""
    if not init.std:
        return
    for start in range(first - first % _DRAW, first + len(into), _DRAW):
        count = min(_DRAW, first + len(into) - start)
        values = np.random.default_rng([init.seed, start // _DRAW]).standard_normal(count, np.float32)
        skipped = max(first - start, 0)
        np.multiply(values[skipped:], init.std, out=into[start + skipped - first :][: count - skipped])


def check_keys(model: SharedModel, keys: Iterable[ArrayKey]) -> None:
    for index, name in keys:
        model.share.check_index(index, "arrays")
        tensor = model.share.tensors[index]
        if name != WEIGHTS and not (tensor.trainable and name in model.spec.rule_record.state_names):
            raise ProtocolError(f"tensor {tensor.name!r} has no array {name!r} under {model.spec.rule}")


def store(allocator: Allocator, model: SharedModel, message: Store, payload: np.ndarray) -> None:
    check_keys(model, message.arrays)
    for index, _ in message.steps:
        model.share.check_index(index, "steps")
    sent = unpack(model.share, model.spec.rule_record, message.arrays, payload)
    untouched = {index for index, name in sent if name == WEIGHTS} - model.live - model.rewritten
    rewritten = [
        index
        for index in (() if message.initial else untouched)
        if not np.array_equal(sent[index, WEIGHTS], model.arrays[index, WEIGHTS])
    ]
    if rewritten or sent.keys() - model.arrays.keys():
        model.grow(allocator, sent, rewritten=rewritten)
    for index, step in message.steps:
        has_state = step or any((index, name) in sent for name in model.spec.rule_record.state_names)
        model.set_step(index, step, _UNKNOWN_BOUND if has_state else 0.0)
        for name in model.spec.rule_record.state_names:
            if (index, name) in model.arrays and (index, name) not in sent:
                model.arrays[index, name].fill(model.spec.first_value(name))
    if model.version and any(name == WEIGHTS for _, name in sent):
        model.words[at.PUBLISHED] = True
    for key, values in sent.items():
        model.arrays[key][:] = values
    model.add(at.REVISION)


def edit(allocator: Allocator, model: SharedModel, message: Edit, payload: np.ndarray) -> None:
    """Writes only the elements named, so that pushes under way keep all the others. Safe to repeat."""
    changes = list(edits.unpack(model.share, message, payload))
    if repeated := {change.tensor for change in changes if change.repeated} - model.live:
        model.grow(allocator, (), repeated)
    if rewritten := {change.tensor for change in changes} - model.live - model.rewritten:
        model.grow(allocator, (), rewritten=rewritten)
    for index, ids, mask, values, _ in changes:
        table = model.arrays[index, WEIGHTS].reshape(len(model.share.rows[index]), mask.shape[1])
        if ids is None:
            table.reshape(-1)[mask.reshape(-1)] = values
        else:
            rows, columns = mask.nonzero()
            table[ids[rows], columns] = values
    if any(change.tensor not in model.live for change in changes):  # no step would read it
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


def reply_pieces(
    model: SharedModel, layout: PayloadLayout, request: np.ndarray, overwritten: bool = False
) -> Iterator[Bytes]:
    """The weights that answer a push or pull. Each is read only when the client is ready for it.

    If `overwritten`, the request's dense gradients have been replaced with their part of the answer.
    """
    arrays, share = model.arrays, model.share
    named = {
        entry.tensor: request[entry.ids : entry.source].view(np.int64) - share.rows[entry.tensor].start
        for entry in layout.entries
        if entry.rows != WHOLE
    }

    def pieces() -> Iterator[Bytes]:
        for entry in layout.entries:
            if overwritten and entry.is_dense_gradient:
                yield request[entry.source :][: entry.nbytes].data
            elif entry.elements:
                values = arrays[entry.tensor, WEIGHTS]
                for part in _parts(values, share.row_lengths[entry.tensor], named.get(entry.tensor)):
                    yield to_bfloat16(as_bytes(part)) if entry.target_type == BFLOAT16 else as_bytes(part)

    return pieces()


def _parts(values: np.ndarray, row_length: int, rows: np.ndarray | None) -> Iterator[np.ndarray]:
    """A tensor or some of its rows, about a message's worth at a time. Each but the last needs no padding."""
    if rows is None:
        step = PART_BYTES // values.itemsize
        return (values[start : start + step] for start in range(0, len(values), step))
    table, step = values.reshape(-1, row_length), padded(PART_BYTES // (row_length * values.itemsize) + 1)
    return (table.take(rows[start : start + step], axis=0) for start in range(0, len(rows), step))
