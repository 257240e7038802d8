"""Waits for kernels without holding up the event loop."""

import asyncio

from hogwild.engine.calls import loader
from hogwild.engine.calls.cache import Unit

_under_way: dict[Unit, asyncio.Task[object]] = {}


async def loaded(unit: Unit) -> None:
    """All who wait for a unit share one thread, or they would take the threads that saves need."""
    if unit not in _under_way:
        _under_way[unit] = asyncio.create_task(asyncio.to_thread(loader.load, unit))
        _under_way[unit].add_done_callback(lambda _: _under_way.pop(unit))
    await asyncio.shield(_under_way[unit])
