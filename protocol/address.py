"""Server addresses, as users type them."""

import ipaddress
import os
import re
import socket

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError

DEFAULT_BIND = "tcp://127.0.0.1:5555"
_LONGEST_IPC_PATH = 107


def parse(text: str, *, binding: bool = False) -> str:
    """Returns the ZeroMQ endpoint for `tcp://host:port`, `host:port` or `ipc://path`."""
    text = text.strip()
    if text.startswith("ipc://"):
        path = text.removeprefix("ipc://")
        if not path or path[0] in "@*":  # an abstract socket has no permissions to protect it
            raise ValueError(f"bad address {text!r}: ipc:// needs a file path")
        path = os.path.abspath(path)
        if len(os.fsencode(path)) > _LONGEST_IPC_PATH:
            raise ValueError(f"bad address {text!r}: a socket's path is limited to {_LONGEST_IPC_PATH} bytes")
        return f"ipc://{path}"
    found = re.fullmatch(r"(?:tcp://)?(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9_.-]+|\*):([0-9]{1,5}|\*)", text)
    if found:
        host, port = found[1], int(found[2].replace("*", "0"))
        if port < 65536 and (binding or (port and host != "*")):
            return f"tcp://{host}:{port}"
    raise ValueError(f"bad address {text!r}: expected tcp://host:port, host:port or ipc://path")


def parse_list(text: str) -> list[str]:
    if not isinstance(text, str):
        raise ValueError(f"address must be a string, with commas between shards; got {text!r}")
    if len(parts := text.split(",")) > limits.SHARDS:
        raise LimitError(f"a model is limited to {limits.SHARDS} shards, but the address lists {len(parts)}")
    return [parse(part) for part in parts]


def host_and_port(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def socket_options(ipc: bool) -> list[tuple[int, int, int]]:
    """The arguments of `setsockopt`, for either end of a connection."""
    if ipc:
        # Unlike TCP's buffer, this does not grow by itself.
        return [(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * limits.PART_BYTES)]
    idle, interval = limits.KEEPALIVE_SECONDS
    tcp = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: idle, socket.TCP_KEEPINTVL: interval}
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *((socket.IPPROTO_TCP, *option) for option in tcp.items())]


def is_local(endpoint: str) -> bool:
    """Whether only this machine can reach a server bound there."""
    if endpoint.startswith("ipc://"):
        return True
    try:
        return ipaddress.ip_address(host_and_port(endpoint)[0]).is_loopback
    except ValueError:
        return False
