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
    saved, every, saved_at = None, run.settings.checkpoint_every, time.monotonic()
    while run.directory and every != 0:
        if await stopped_within(stop, every or _LEAST_SECONDS / 4):
            return
        if every is None and (waited := time.monotonic() - saved_at) < _LEAST_SECONDS:
            continue
        with run.failures.noted("saving"):
            state = [model.last_change() for model in run.models.values()]
            if not state or (state == saved and run.has_checkpoints):
                continue
            if every or waited > _MOST_SECONDS or await asyncio.to_thread(run.seconds_to_save) < _SHARE * waited:
                try:
                    await service.save(Label(is_automatic=every is None))
                finally:
                    saved_at = time.monotonic()
                saved = state
