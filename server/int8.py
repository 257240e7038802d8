"""The server's end of `compress="int8"`. A worker's view lies in its session's buffer, and may be lost at any time."""

import secrets

import numpy as np

from hogwild.engine.memory import Allocator
from hogwild.protocol.int8 import PackedLayout
from hogwild.server.workers import Session


def make_room(allocator: Allocator, session: Session, layout: PackedLayout) -> None:
    if session.viewed != layout.viewed:
        session.take_buffer().clear()
        path = session.slot.model.folder / f"buffer-view-{session.slot.index}"
        session.buffer = allocator.allocate(path, 4 * layout.view_elements + 64, "an int8 worker's view")
        session.viewed = layout.viewed


def unpack_request(layout: PackedLayout, packed: np.ndarray, zeros: np.ndarray) -> None:
    layout.request.unpack_others(packed, zeros)
    for coded in layout.request.coded:
        coded.add_to(coded.values(zeros), packed)


def pack_reply(session: Session, layout: PackedLayout, plain: np.ndarray, held: int) -> np.ndarray | None:
    """Packs the difference from the view, and updates the view.

    Returns None if the reply must be sent unpacked, as when the view that the worker has `held` is not the server's.
    """
    assert session.buffer
    views = list(layout.views(session.buffer.bytes.view(np.float32)))
    agreed, session.view = 0 != held == session.view, 0
    packed = layout.reply.start(plain) if agreed else None
    if packed is not None:
        with np.errstate(all="ignore"):
            for coded, view in views:
                coded.encode(coded.values(plain) - view, packed)
        if not all(np.isfinite(coded.scales(packed)).all() for coded, _ in views):  # a frozen mask may hold infinities
            packed = None
    for coded, view in views:
        if packed is None:
            view[:] = coded.values(plain)
        else:
            coded.add_to(view, packed)
    session.view = secrets.randbits(59) + 1  # not the request's number, which a late duplicate would share
    return packed
