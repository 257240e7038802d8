"""A client's connection: one request at a time, sent again until it is answered or the timeout passes."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from hogwild.protocol import address, codec, errors, limits
from hogwild.protocol.messages import Error, Message, Part, Ping, Resend, Wait
from hogwild.protocol.payload import Bytes, Scatter, keep_freed_frames, parts, with_padding
from hogwild.worker.client import moves, secret
from hogwild.worker.client.client_socket import RECONNECT_SECONDS, ClientSocket, ConnectionLost
from hogwild.worker.client.encrypted import EncryptedClientSocket
from hogwild.worker.client.plain import PlainClientSocket

Pieces = Callable[[], Iterable[Bytes]]

_FIRST_SILENCE_SECONDS = 5.0
_HANDSHAKE_SECONDS = 1.5
_MOST_LOSSES = 10  # of the connection, in one request


class _Reopen(Exception):
    pass


class Connection:
    def __init__(self, endpoint: str, timeout: float) -> None:
        self._first_endpoint, self.timeout = endpoint, timeout
        self.endpoint = moves.current(endpoint)
        self.repeats = 0  # how many requests were sent again after a copy that may have arrived
        self.cancelled = False  # set from another thread, to end a call early
        self._keys = secret.from_environment()
        self._id = 0
        self._connect_error = ""  # why the last try to connect failed
        self._socket: ClientSocket | None = None
        self._ever_answered = self._just_refused = False
        self._refused_since: float | None = None
        self._heard_at = self._opened_at = self._longest_silence = 0.0

    def _open(self) -> ClientSocket:
        keep_freed_frames()
        self.endpoint = moves.current(self._first_endpoint)
        self._socket = (
            EncryptedClientSocket(self.endpoint, self._keys, self)
            if self._keys
            else PlainClientSocket(self.endpoint, self)
        )
        self._opened_at = time.monotonic()
        return self._socket

    def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            socket.close()

    def call(self, message: Message, pieces: Pieces | None = None, into: list[memoryview] | None = None) -> Any:
        """Returns the reply, with its payload written to `into`; raises the server's error as its own kind."""
        self._heard_at, self._longest_silence = time.monotonic(), _FIRST_SILENCE_SECONDS
        backoff, losses = 0.005, list[float]()
        while True:
            message.id = self._id = self._id + 1  # new each time, so that half of an earlier reply is ignored
            try:
                socket = self._socket or self._open()
                if not (pieces and message.size):
                    socket.send(codec.encode(message), [], 0)
                elif message.size <= limits.PART_BYTES:
                    socket.send(codec.encode(message), with_padding(pieces()), message.size)
                else:
                    self._send_parts(socket, message, pieces)
                reply = self._receive(socket, into)
            except _Reopen:
                self.close()
                reply = None
            except ConnectionLost:
                self.close()
                time.sleep(RECONNECT_SECONDS)
                losses.append(time.monotonic())
                if len(losses) > _MOST_LOSSES:  # so whatever each connection carried was no progress
                    self._heard_at = losses[0]
                self._check_deadline(refused=False)
                reply = None
            except BaseException:
                self.close()  # it may be in the middle of a message
                raise
            if reply is None:
                self.repeats += 1
                continue
            self._ever_answered = True
            if type(reply) is not Error:
                return reply
            if message.size > limits.PART_BYTES and reply.code != errors.RejectedError.code:
                self.close()  # refused at its first part, with the rest perhaps still queued
            if reply.code != errors.BusyError.code:
                raise errors.from_code(reply.code, reply.message)
            self._check_cancelled()
            time.sleep(backoff)
            backoff = min(2 * backoff, 0.2)

    def _send_parts(self, socket: ClientSocket, message: Message, pieces: Pieces) -> None:
        for number, part in enumerate(parts(pieces())):
            header = Part(id=message.id, offset=number * limits.PART_BYTES) if number else message
            socket.send(codec.encode(header), part, sum(map(len, part)))
            if number:
                self.note_progress()  # the queue is moving

    def _ping(self) -> bytes:
        return codec.encode(Ping(id=self._id))

    def _receive(self, socket: ClientSocket, into: list[memoryview] | None) -> Message | None:
        """None if the request must be sent again."""
        reply, received = None, 0
        scatter = Scatter(into) if into else None  # made while the server works
        while True:
            header, more = socket.receive(self._ping)
            message = codec.decode_reply(header)
            kind = type(message)
            ours = message.id == self._id or (kind is Error and not message.id)
            gap = type(message) is Part and (reply is None or message.offset != received)
            if not ours or gap or kind is Wait or kind is Resend:
                if more:
                    socket.receive_payload(None)
                if ours:
                    self.note_progress()
                    self._check_cancelled()
                    if kind is not Wait:
                        return None
                continue
            if kind is not Part:
                reply = message
            if more:
                received += socket.receive_payload(scatter)
            if reply and received >= reply.size:
                return reply
            self.note_progress()

    def note_progress(self) -> None:
        self._heard_at = time.monotonic()

    def note_handshake(self, accepted: bool) -> None:
        self._just_refused, self._connect_error = not accepted, ""
        self._refused_since = None if accepted else self._refused_since or time.monotonic()

    def note_connect_error(self, error: OSError) -> None:
        self._connect_error = f" ({error.strerror})"

    def check_after_wait(self) -> None:
        refused, self._just_refused = self._just_refused, False
        self._check_deadline(refused)
        # Reconnect after a refusal, and after a long silence, in case the link is half-open.
        stuck = time.monotonic() - max(self._heard_at, self._opened_at) > self._longest_silence
        if refused or stuck or moves.current(self._first_endpoint) != self.endpoint:
            self._longest_silence *= 2 if stuck else 1
            raise _Reopen

    def _check_cancelled(self) -> None:
        if self.cancelled:
            raise errors.HogwildError("the request was cancelled")

    def _check_deadline(self, refused: bool) -> None:
        self._check_cancelled()
        now = time.monotonic()
        timed_out = now - self._heard_at > self.timeout
        # A dying server fails a handshake too, so one failure proves nothing about the secret.
        persistent = refused and now - (self._refused_since or now) > _HANDSHAKE_SECONDS
        if (persistent and not self._ever_answered) or (refused and timed_out):
            cause = (
                "the server has another secret, or none"
                if self._keys
                else "the server needs a secret, or is another user's"
            )
            raise errors.AuthenticationError(
                f"{self.endpoint} refused the handshake: {cause} (or it is not a hogwild server, or is out of"
                " descriptors). Give both sides the same HOGWILD_SECRET"
            )
        if timed_out:
            raise errors.UnreachableError(
                f"no answer from a hogwild server at {self.endpoint} for {self.timeout:g} s{self._connect_error};"
                " is it running?"
            )


def ask(endpoint: str, message: Message, timeout: float) -> Any:
    """One request, on a connection of its own."""
    with contextlib.closing(Connection(address.parse(endpoint), timeout)) as connection:
        return connection.call(message)
