"""Which transports a worker tries."""

from hogwild.worker.client.shard import Transport
from hogwild.worker.transports.shm import Shm
from hogwild.worker.transports.wire import Wire

NAMES = ("auto", "wire", "shm", "direct")


def candidates(name: str = "wire", bfloat16: bool = False) -> list[Transport]:
    """Best first. Each takes over if the one before cannot reach the server's memory."""
    if name == "wire" or bfloat16:
        return [Wire(bfloat16)]
    if name == "direct":
        from hogwild.worker.transports.direct import Direct  # loads the update kernels, which no other worker needs

        return [Direct()]
    return [Shm(), Wire()] if name == "auto" else [Shm()]
