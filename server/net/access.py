"""Who may reach the server: where it binds, and whether its socket is encrypted."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Callable
from pathlib import Path

from hogwild.protocol import address
from hogwild.protocol.errors import AuthenticationError, HogwildError, InUseError
from hogwild.protocol.keys import Keys
from hogwild.server.locks import FileLock
from hogwild.server.net.encrypted import EncryptedServerSocket
from hogwild.server.net.endpoint import ServerSocket
from hogwild.server.net.peer_user import open_diagnostics, peer_user
from hogwild.server.net.plain import PlainServerSocket


def resolve(bind: str, secured: bool) -> str:
    """Returns the endpoint to bind, with its host looked up. Raises if the server may not listen there."""
    endpoint = address.parse(bind, binding=True)
    if endpoint.startswith("tcp://"):
        host, port = address.host_and_port(endpoint)
        try:
            if ":" not in host:
                endpoint = f"tcp://{socket.gethostbyname('0.0.0.0' if host == '*' else host)}:{port}"
        except OSError as error:
            raise HogwildError(f"cannot listen on {bind}: {error.strerror}") from None
    if not secured and not address.is_local(endpoint):
        raise AuthenticationError(
            f"other machines could reach {bind}: set HOGWILD_SECRET to the output of `hogwild keygen`,"
            " or pass --insecure"
        )
    return endpoint


def listen(endpoint: str, keys: Keys | None, insecure: bool, cleanup: contextlib.ExitStack) -> tuple[ServerSocket, str]:
    """Binds, and returns the address too, with any wildcard port filled in."""
    try:
        admits = None if keys or insecure else _own_user_only(endpoint, cleanup)
        server_socket = EncryptedServerSocket(keys, cleanup) if keys else PlainServerSocket(cleanup, admits)
        if endpoint.startswith("ipc://"):
            _claim_path(Path(endpoint.removeprefix("ipc://")), cleanup)
        umask = os.umask(0o077)
        try:
            return server_socket, server_socket.bind(endpoint)
        finally:
            os.umask(umask)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InUseError(f"cannot listen on {endpoint}: the address is already in use") from None
        reason = os.strerror(max(error.errno or 0, 0) or errno.EINVAL)
        raise HogwildError(f"cannot listen on {endpoint}: {reason}") from None


def _own_user_only(endpoint: str, cleanup: contextlib.ExitStack) -> Callable[[socket.socket], bool]:
    kernel = None

    def is_own_user(connection: socket.socket) -> bool:
        try:
            return peer_user(connection, kernel) == os.geteuid()
        except OSError:
            return False

    if endpoint.startswith("ipc://"):
        return is_own_user
    host, _ = address.host_and_port(endpoint)
    with (  # a trial, so that a kernel which cannot tell gives one clear error
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial,
        socket.create_connection(trial.getsockname()[:2]),
        trial.accept()[0] as accepted,
        contextlib.suppress(OSError),
    ):
        kernel = cleanup.enter_context(open_diagnostics())
        if is_own_user(accepted):
            return is_own_user
    raise AuthenticationError(
        "this kernel does not say which user has made a connection, so any could get in: bind to ipc://PATH, set"
        " HOGWILD_SECRET to the output of `hogwild keygen`, or pass --insecure"
    )


def _claim_path(path: Path, cleanup: contextlib.ExitStack) -> None:
    """Binding silently replaces whatever is at the path, even another server's socket."""
    lock = FileLock.try_acquire(path.with_name(f"{path.name}.lock"))
    if lock is None:
        raise OSError(errno.EADDRINUSE, "")
    cleanup.callback(lock.remove)
    if os.path.lexists(path):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise OSError(errno.EEXIST, "")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, "")
    cleanup.callback(path.unlink, missing_ok=True)
