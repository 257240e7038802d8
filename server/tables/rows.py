"""Making a keyed table, filling it and enlarging it."""

from collections.abc import Mapping

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import admission
from hogwild.engine.keyed import IDS, KeyedRows, order_for, rows_within
from hogwild.engine.memory import Allocator
from hogwild.protocol.model import ModelSpec


def reindexed(allocator: Allocator, rows: KeyedRows, count: int, purpose: str) -> KeyedRows:
    """Returns the table with a new index, which has room for `count` rows."""
    index = rows.new_index(allocator, order := order_for(count), purpose)
    admission.fill_index(rows.array(IDS), index_at=index.address, order=order)
    rows.switch_index(index, order)
    return KeyedRows(rows.prefix, rows.columns, rows)


def with_room(allocator: Allocator, rows: KeyedRows, count: int, purpose: str) -> KeyedRows:
    """Returns the table with an index that has room for `count` rows. Their memory has yet to be reserved."""
    if lacking := rows.lacks(count):
        allocator.check_room(lacking, purpose)
    return reindexed(allocator, rows, count, purpose) if count > rows_within(rows.order) else rows


def load(
    allocator: Allocator, rows: KeyedRows, arrays: Mapping[str, np.ndarray | float], count: int, purpose: str
) -> KeyedRows:
    """Fills an empty table that nobody reads yet. An array that is not given is zero."""
    rows = with_room(allocator, rows, count, purpose)
    rows.reserve(allocator, count, purpose)
    for name in rows.columns.keys() & arrays.keys():
        rows.array(name, count)[:] = arrays[name]
    if count:
        admission.fill_index(rows.array(IDS, count), index_at=rows.descriptor()[at.INDEX_AT], order=rows.order)
    rows.header[at.KEYED_ROWS] = count
    return rows


def describe_new_rows(rows: KeyedRows, spec: ModelSpec, index: int, limit: int) -> None:
    init, states, figures = spec.tensors[index].init, spec.rule_record.states, np.asarray(rows.header).view(np.float64)
    assert init
    rows.header[at.ROW_LIMIT], rows.header[at.SEED] = limit, init.seed
    figures[at.STD], figures[at.FIRST_SUM] = init.std, spec.initial_accumulator
    rows.header[at.ACCUMULATORS] = sum(state.accumulator << position for position, state in enumerate(states))
    rows.header[at.BY_ROW] = sum(state.by_row << position for position, state in enumerate(states))
