"""Asks the kernel which user owns the other end of a connection on this machine."""

import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED, _NO_COOKIE = 1, b"\xff" * 8
_HEADER = struct.Struct("=IHHII")  # struct nlmsghdr
_REPLY = struct.Struct("=xB2x48x12xII")  # struct inet_diag_msg: the state, the user and the inode


def open_diagnostics() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)


def peer_user(connection: socket.socket, kernel: socket.socket | None) -> int | None:
    """None if the other end has been closed. For TCP, `kernel` is from `open_diagnostics`."""
    if kernel is None:
        return int(struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])
    ends = connection.getpeername(), connection.getsockname()
    hosts = b"".join(socket.inet_pton(connection.family, end[0]).ljust(16, b"\0") for end in ends)
    which = struct.pack("!HH", ends[0][1], ends[1][1]) + hosts + bytes(4) + _NO_COOKIE
    request = struct.pack("=BB2xI", connection.family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED) + which
    kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
    reply = kernel.recv(1024, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A socket that has been closed has no inode, and is reported as root's.
    return int(user) if state == _TCP_ESTABLISHED and inode else None
