"""A worker's copies between its tensors and a payload, which may be in a shared buffer."""

from typing import Any, NamedTuple

import numpy as np

from hogwild.engine.calls.arguments import Bytes, Entries
from hogwild.engine.calls.splits import STREAM_OWN_BYTES, STREAM_SHARED_BYTES, Split
from hogwild.engine.compiler.decorators import helper, kernel, noinline
from hogwild.engine.compiler.intrinsics import address_of, copy, fetch_add, prefetch, stream_fence, words
from hogwild.engine.compiler.lanes import run_lanes
from hogwild.engine.compiler.nibbles import pack_block, unpack_block
from hogwild.engine.compiler.vectors import LINE_BYTES, load, stream
from hogwild.engine.kernels.bases import checksum
from hogwild.engine.kernels.conversion import Conversion, clips, convert, copy_as, offsets_size, size_as
from hogwild.engine.kernels.spans import ROWS_AHEAD, lane_part, row_target
from hogwild.protocol.entries import (
    ACTION,
    BASE_SHIFT,
    CHECKSUM,
    COUNT,
    HEIGHT,
    IDS,
    ITEMSIZE,
    LOOK_AHEAD,
    NO_CLIPPING,
    NO_TARGET,
    READ,
    ROWS,
    SOURCE,
    SOURCE_TYPE,
    TARGET,
    TARGET_TYPE,
    WHOLE,
    Clipping,
)
from hogwild.protocol.offsets import PACKED_BYTES, PLAIN_BYTES

_BYTES_AHEAD, _PIECE_BYTES = 2048, 16384


class _Payload(NamedTuple):
    entries: Any
    address: int
    outbound: bool


@helper
def _move(target: int, source: int, size: int, streaming: bool) -> None:
    if streaming:
        done = min(-target & (LINE_BYTES - 1), size)
        copy(target, source, done)
        for i in range(done, size - LINE_BYTES + 1, LINE_BYTES):
            prefetch(source + i + _BYTES_AHEAD)
            stream(target + i, load(np.float32(0), source + i, LINE_BYTES))
            done += LINE_BYTES
    else:
        quarter = size // 4 & -LINE_BYTES
        for i in range(0, quarter, LINE_BYTES):  # four streams keep more reads in flight than one
            for part in range(4):
                copy(target + part * quarter + i, source + part * quarter + i, LINE_BYTES)
        done = 4 * quarter
    copy(target + done, source + done, size - done)


@helper
def _scatter(entry: Any, rows_at: int, rows_type: int, size: int, lane: int, lanes: int) -> None:
    """Copies each row of a reply to its place in the tensor. Prefetching hides the cache misses, its main cost."""
    ids, rows, own_type = words(entry[IDS]), entry[ROWS], entry[TARGET_TYPE]
    own_size, sent_size = size_as(size, own_type), size_as(size, rows_type)
    for row in range(rows * lane // lanes, rows * (lane + 1) // lanes):
        later = row_target(entry, ids, min(row + ROWS_AHEAD, rows - 1), own_size)
        for line in range(0, min(own_size, 512), LINE_BYTES):
            prefetch(later + line)
        copy_as(row_target(entry, ids, row, own_size), own_type, rows_at + row * sent_size, rows_type, size)


@helper
def _whole_lines(entry: Any) -> int:
    """Returns an entry's bytes, rounded up so that no lane begins in the middle of an element."""
    return int(entry[COUNT] * entry[ITEMSIZE] + LINE_BYTES - 1 & -LINE_BYTES)


@noinline
def _copy_lane(own: Any, other_side: _Payload, clipping: Clipping, lane: int, lanes: int) -> int:
    offsets, payload, outbound = other_side
    total = 0
    for sent in offsets:
        total += _whole_lines(sent)
    start, streaming = 0, total >= (STREAM_SHARED_BYTES if outbound else STREAM_OWN_BYTES)
    for e in range(len(own)):
        entry, sent = own[e], offsets[e]
        size = sent[COUNT] * sent[ITEMSIZE]
        first, last = lane_part(size, start, total, total < STREAM_OWN_BYTES, lane, lanes)
        start += _whole_lines(sent)
        if outbound:
            if lane == 0 and entry[ROWS] > 0:
                copy(payload + sent[IDS], entry[IDS], 8 * entry[ROWS])
            if entry[ACTION] == READ:
                continue
            target, target_type = payload + sent[SOURCE], sent[SOURCE_TYPE]
            source, source_type = entry[SOURCE], entry[SOURCE_TYPE]
        else:
            target, target_type = entry[TARGET], entry[TARGET_TYPE]
            source, source_type = payload + sent[TARGET], sent[TARGET_TYPE]
            if entry[HEIGHT] and size:
                _scatter(entry, source, source_type, size // entry[ROWS], lane, lanes)
                continue
        if first >= last:
            continue
        target, source = target + size_as(first, target_type), source + size_as(first, source_type)
        own_clipping = clipping if entry[ACTION] >= 0 else NO_CLIPPING
        if target_type == source_type and not clips(own_clipping):
            _move(target, source, size_as(last - first, source_type), streaming)
        else:
            convert(Conversion(target, target_type, source, source_type, last - first), sent[ITEMSIZE], own_clipping)
    stream_fence()
    return -1


@kernel
def write_request(*, own: Entries, sent: Entries, payload_at: int, clipping: Clipping, split: Split) -> None:
    """Copies a worker's ids and values into a payload.

    `own` has the worker's addresses, and `sent` the offsets in the payload. It skips values whose COUNT there is zero.
    """
    run_lanes(split, _copy_lane, (own, _Payload(sent, payload_at, outbound=True), clipping))


@kernel
def read_reply(*, own: Entries, sent: Entries, payload_at: int, split: Split) -> None:
    """The reverse of `write_request`: copies a reply's weights to the worker's targets."""
    run_lanes(split, _copy_lane, (own, _Payload(sent, payload_at, outbound=False), NO_CLIPPING))


@helper
def _copy_to_base(entry: Any, first: int, last: int, is_large: bool) -> None:
    """A large model's checksum is taken on the way, from the L1 cache. The next step then need not read the copy."""
    at, shift = entry[TARGET], entry[BASE_SHIFT]
    if not (is_large and entry[CHECKSUM]):
        return _move(at + shift + first, at + first, last - first, is_large)
    total = np.uint64(0)
    for start in range(at + first, at + last, _PIECE_BYTES):
        size = min(at + last - start, _PIECE_BYTES)
        total += np.uint64(checksum(start, size))
        _move(start + shift, start, size, is_large)
    fetch_add(entry[CHECKSUM], np.int64(total))
    return None


@noinline
def _copy_lane_to_bases(entries: Any, lane: int, lanes: int) -> int:
    total = start = 0
    for entry in entries:
        total += _whole_lines(entry)
    for entry in entries:
        size, shift = size_as(entry[COUNT] * entry[ITEMSIZE], entry[TARGET_TYPE]), entry[BASE_SHIFT]
        first, last = lane_part(size, start, total, total < STREAM_OWN_BYTES, lane, lanes)
        start += _whole_lines(entry)
        if shift and entry[ROWS] == WHOLE and first < last:
            _copy_to_base(entry, first, last, total >= STREAM_OWN_BYTES)
        elif shift and entry[ROWS] > 0:
            for row in range(entry[ROWS] * lane // lanes, entry[ROWS] * (lane + 1) // lanes):
                place = row_target(entry, words(entry[IDS]), row, size // entry[ROWS])
                copy(place + shift, place, size // entry[ROWS])
    stream_fence()
    return -1


@kernel
def copy_to_bases(entries: Entries, split: Split) -> None:
    """Copies the values at a worker's targets to its base copies."""
    run_lanes(split, _copy_lane_to_bases, (entries,))


@kernel
def read_offsets(*, own: Entries, sent: Entries, offsets_at: int) -> None:
    """Copies a reply's look-ahead offsets to the addresses in the worker's entries."""
    for e in range(len(own)):
        if own[e, LOOK_AHEAD] != NO_TARGET:
            size = offsets_size(own[e, COUNT] * own[e, ITEMSIZE], own[e, ITEMSIZE])
            copy(own[e, LOOK_AHEAD], offsets_at + sent[e, LOOK_AHEAD], size)


@kernel
def pack_offsets(*, values: Bytes, blocks: int) -> None:
    """In place."""
    for block in range(blocks):
        pack_block(address_of(values) + block * PACKED_BYTES, address_of(values) + block * PLAIN_BYTES)


@kernel
def unpack_offsets(*, target: Bytes, source: Bytes, blocks: int) -> None:
    for block in range(blocks):
        unpack_block(address_of(target) + block * PLAIN_BYTES, address_of(source) + block * PACKED_BYTES)
