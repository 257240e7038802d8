"""Making a keyed table, filling it and enlarging it."""

from collections.abc import Callable

import numpy as np

from hogwild.engine import layout as at
from hogwild.engine.calls import admission
from hogwild.engine.keyed import IDS, KeyedRows
from hogwild.engine.memory import Allocator
from hogwild.protocol.lookups import FREE_ID
from hogwild.protocol.model import ModelSpec


def with_room(allocator: Allocator, rows: KeyedRows, count: int, purpose: str, spare: bool = True) -> KeyedRows:
    """As `KeyedRows.with_room`, with any new index filled."""
    if (larger := rows.with_room(allocator, count, purpose, spare)) is not rows:
        admission.fill_index(larger.array(IDS), index_at=larger.descriptor()[at.INDEX_AT], order=larger.order)
    return larger


def load(
    allocator: Allocator, rows: KeyedRows, fill: Callable[[str, np.ndarray], None], count: int, purpose: str
) -> KeyedRows:
    """Fills an empty table that nobody reads yet.

    It takes no spare rows, so that a table which had filled its memory fits there again.
    """
    (rows := rows.with_room(allocator, count, purpose, spare=False)).use_index()
    for name in rows.columns:
        fill(name, rows.array(name, count))
    if count:
        admission.fill_index(rows.array(IDS, count), index_at=rows.descriptor()[at.INDEX_AT], order=rows.order)
    rows.header[at.KEYED_ROWS], rows.header[at.HAS_FREE] = count, bool((rows.array(IDS, count) == FREE_ID).any())
    return rows


def describe_new_rows(rows: KeyedRows, spec: ModelSpec, index: int, limit: int) -> None:
    init, states, figures = spec.tensors[index].init, spec.rule_record.states, np.asarray(rows.header).view(np.float64)
    assert init
    rows.header[at.ROW_LIMIT], rows.header[at.SEED] = limit, init.seed
    figures[at.STD], figures[at.FIRST_SUM] = init.std, spec.initial_accumulator
    rows.header[at.ACCUMULATORS] = sum(state.accumulator << position for position, state in enumerate(states))
    rows.header[at.BY_ROW] = sum(state.by_row << position for position, state in enumerate(states))
