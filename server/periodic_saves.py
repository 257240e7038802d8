"""When a server saves without being asked."""

import asyncio
import time

from hogwild.server.background import stopped_within
from hogwild.server.lifecycle import Run
from hogwild.server.service import Service
from hogwild.server.storage.manifest import Label

_SHARE = 0.05  # of the time, that automatic saves may take
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 60.0


async def save_periodically(run: Run, service: Service, stop: asyncio.Event) -> None:
    every, saved_at = run.settings.checkpoint_every, time.monotonic()
    while run.directory and every != 0:
        if await stopped_within(stop, every or _LEAST_SECONDS / 2):
            return
        if every or await _is_due(run, time.monotonic() - saved_at):
            with run.failures.noted("saving"):
                if run.has_unsaved_changes:
                    await service.save(Label(is_automatic=every is None))
            saved_at = time.monotonic()


async def _is_due(run: Run, waited: float) -> bool:
    if not _LEAST_SECONDS <= waited <= _MOST_SECONDS:
        return waited > _MOST_SECONDS
    with run.failures.noted("estimating the next save"):
        return await asyncio.to_thread(run.seconds_to_save) < _SHARE * waited
    return True
