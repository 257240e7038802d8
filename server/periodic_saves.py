"""When a server saves without being asked."""

import asyncio
import time

from hogwild.server.background import stopped_within
from hogwild.server.lifecycle import Run
from hogwild.server.service import Service
from hogwild.server.storage.manifest import Label

_SHARE = 0.05  # of the time, that automatic saves may take
_LEAST_SECONDS, _MOST_SECONDS = 2, 60
# From so many seconds on, a save may take so much longer than its share. So one of 0.8 s still keeps the loss under 5.
_PRESSING_SECONDS, _ALLOWANCE_SECONDS = 4, 0.6


async def save_periodically(run: Run, service: Service, stop: asyncio.Event) -> None:
    every, began = run.settings.checkpoint_every, time.monotonic()
    ended = began
    while run.directory and every != 0:
        if await stopped_within(stop, every or 1 - (time.monotonic() - began) % 1):
            return
        now = time.monotonic()
        if every or now - ended >= _MOST_SECONDS or await _is_due(run, round(now - began)):
            began = now  # what is pushed from here on may be missing from it
            with run.failures.noted("saving"):
                if run.has_unsaved_changes:
                    await service.save(Label(is_automatic=every is None))
            ended = time.monotonic()


async def _is_due(run: Run, waited: int) -> bool:
    if waited < _LEAST_SECONDS:
        return False
    with run.failures.noted("estimating the next save"):
        allowed = _SHARE * waited + _ALLOWANCE_SECONDS * (waited >= _PRESSING_SECONDS)
        return await asyncio.to_thread(run.seconds_to_save) < allowed
    return True
