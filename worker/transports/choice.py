"""Which transports a worker tries."""

from collections.abc import Callable

from hogwild.worker.client.shard import Transport
from hogwild.worker.transports.direct import Direct
from hogwild.worker.transports.int8 import Int8Wire
from hogwild.worker.transports.journaled import Journaled
from hogwild.worker.transports.shm import Shm
from hogwild.worker.transports.wire import Wire

_TRIED: dict[str, tuple[Callable[[], Transport], ...]] = {
    "auto": (Journaled, Shm, Wire),
    "wire": (Wire,),
    "shm": (Shm,),
    "direct": (Direct,),
    "journaled": (Journaled,),
}
NAMES = tuple(_TRIED)
COMPRESSED: dict[str, Callable[[], Transport]] = {"bfloat16": lambda: Wire(bfloat16=True), "int8": Int8Wire}


def candidates(name: str = "wire", compress: str | None = None) -> list[Transport]:
    """Returns the transports to try, best first."""
    return [COMPRESSED[compress]()] if compress else [make() for make in _TRIED[name]]
