"""ZeroMQ's framing on a byte stream: ZMTP 3.0 with the NULL mechanism (RFC 23 of the ZeroMQ project).

libzmq passes every message through a thread of its own and a copy, which together cost more than a small
update. So connections without a secret speak its protocol directly. Either end may be libzmq.
"""

import struct

MORE, _LONG, COMMAND = 1, 2, 4  # a frame's flags
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(20, b"\0") + bytes(32)
OPENING_BYTES = 11  # once it has this much of our greeting, the other end sends all of its own

_SHORT_HEAD, _LONG_HEAD = struct.Struct("BB"), struct.Struct(">BQ")


def head(size: int, flags: int) -> bytes:
    """What goes before a frame."""
    return _SHORT_HEAD.pack(flags, size) if size < 256 else _LONG_HEAD.pack(flags | _LONG, size)


def read_head(data: memoryview, at: int, end: int) -> tuple[int, int, int] | None:
    """A frame's flags, its size and where its body starts; or None if too little has come."""
    if end - at < 2:
        return None
    if not data[at] & _LONG:
        return data[at], data[at + 1], at + 2
    if end - at < _LONG_HEAD.size:
        return None
    flags, size = _LONG_HEAD.unpack_from(data, at)
    return flags, size, at + _LONG_HEAD.size


def opening(header: bytes, payload_bytes: int) -> bytes:
    """All of a message that goes before its payload, which is one frame."""
    if not payload_bytes:
        return head(len(header), 0) + header
    return head(len(header), MORE) + header + head(payload_bytes, 0)


def could_greet(data: bytes) -> bool:
    """Whether this is a greeting that we support, or the start of one."""
    return (
        data[:1] in (b"", b"\xff")
        and (len(data) <= 9 or bool(data[9] & 1))
        and (len(data) <= 10 or data[10] >= 3)
        and GREETING[12:32].startswith(data[12:32])
    )


def _command(name: bytes, body: bytes) -> bytes:
    return head(1 + len(name) + len(body), COMMAND) + bytes([len(name)]) + name + body


def ready(socket_type: bytes) -> bytes:
    return _command(b"READY", b"\x0bSocket-Type" + len(socket_type).to_bytes(4, "big") + socket_type)


def socket_type(command: bytes) -> bytes | None:
    """The kind of socket that a READY command names."""
    at = 6 if command.startswith(b"\x05READY") else len(command)
    while at < len(command):
        size_at = at + 1 + command[at]
        end = size_at + 4 + int.from_bytes(command[size_at : size_at + 4], "big")
        if command[at + 1 : size_at].lower() == b"socket-type":
            return command[size_at + 4 : end]
        at = end
    return None


def pong(command: bytes) -> bytes | None:
    """Returns the answer to a heartbeat, which libzmq clients can be set to send. None for any other command."""
    return _command(b"PONG", command[7:23]) if command.startswith(b"\x04PING") else None
