"""Encrypted records on a byte stream. A record is one frame of a message, under AES-GCM, much as in TLS 1.3.

Its head has its size and whether more of the message follows, and is authenticated with it. Its nonce is its number, so
a record that is replayed, reordered or left out fails as an altered one does. Each direction has a key of its own,
which the server draws for that connection and sends under CurveZMQ.
"""

import secrets
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from hogwild.protocol import limits
from hogwild.protocol.payload import Bytes

OPENING = b"hogwild aes-gcm1"  # asks for a session under CurveZMQ, and goes before its ticket on the new connection
TICKET_BYTES = 16
PAYLOAD_BYTES = 256 << 10  # in one record, which then stays in cache between the cipher and the socket

_KEY_BYTES, _TAG_BYTES, _NONCE_BYTES = 16, 16, 12
_HEAD, _MORE = struct.Struct(">I"), 1 << 31
_OVERHEAD = _HEAD.size + _TAG_BYTES
_RECORDS_PER_KEY = 1 << 20  # which keeps within the 2^38.5 bytes that RFC 8446 allows
_FIRST_READ_BYTES = 96 << 10  # a small message takes one read


class BadRecord(Exception):
    """The stream has been damaged or tampered with, and is of no more use."""


class Session(NamedTuple):
    ticket: bytes
    client_key: bytes  # for what the client sends
    server_key: bytes

    @classmethod
    def draw(cls) -> "Session":
        return cls(*map(secrets.token_bytes, (TICKET_BYTES, _KEY_BYTES, _KEY_BYTES)))

    def __repr__(self) -> str:
        return "Session(...)"


def _buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # pages that are never written cost nothing


def _ciphers(key: bytes) -> Iterator[tuple[AESGCM, bytes]]:
    """With the nonce, for each record in turn."""
    while True:
        cipher = AESGCM(key)
        for number in range(_RECORDS_PER_KEY):
            yield cipher, number.to_bytes(_NONCE_BYTES)
        key = HKDFExpand(SHA256(), _KEY_BYTES, b"next key").derive(key)


class Encrypter:
    """Holds records until they have been sent."""

    def __init__(self, key: bytes) -> None:
        self._ciphers = _ciphers(key)
        self._buffer, self._start, self._end = _buffer(0), 0, 0

    def add(self, frame: Bytes, more: bool) -> None:
        if (size := len(frame) + _OVERHEAD) > len(self._buffer) - self._end:
            self._move_to(_buffer(max(len(self.unsent) + size, limits.PART_BYTES + PAYLOAD_BYTES)))
        head, (cipher, nonce), at = _HEAD.pack(len(frame) | _MORE * more), next(self._ciphers), self._end
        self._buffer[at : at + _HEAD.size], self._end = head, at + size
        cipher.encrypt_into(nonce, frame, head, self._buffer[at + _HEAD.size : at + size])

    @property
    def unsent(self) -> memoryview:
        return self._buffer[self._start : self._end]

    def note_sent(self, count: int) -> None:
        self._start += count
        if self._start == self._end:
            self._start = self._end = 0

    def free(self) -> None:
        """For an idle connection."""
        if not self._end:
            self._buffer = _buffer(0)

    def _move_to(self, buffer: memoryview) -> None:
        unsent = self.unsent
        buffer[: len(unsent)] = unsent
        self._buffer, self._start, self._end = buffer, 0, len(unsent)


class Decrypter:
    """Holds what has been read until it is a whole record. `size` and `more` are the next one's, by its own word."""

    def __init__(self, key: bytes) -> None:
        self._ciphers = _ciphers(key)
        self._buffer, self._start, self._end = _buffer(0), 0, 0
        self.size, self.more, self.is_whole = 0, False, False

    def room(self) -> memoryview:
        """To read into. It ends with the head after this record, so that little is ever moved."""
        held = self._end - self._start
        wanted = max(self.size + _OVERHEAD + _HEAD.size - held, 0 if self.size else _FIRST_READ_BYTES)
        if held <= _HEAD.size or self._end + wanted > len(self._buffer):
            size, kept = (
                max(held + wanted, PAYLOAD_BYTES + 2 * _FIRST_READ_BYTES),
                self._buffer[self._start : self._end],
            )
            self._buffer = self._buffer if len(self._buffer) == size else _buffer(size)
            self._buffer[:held], self._start, self._end = kept, 0, held
        return self._buffer[self._end : self._end + wanted]

    def note_read(self, count: int) -> None:
        self._end += count
        held = self._end - self._start
        head = _HEAD.unpack_from(self._buffer, self._start)[0] if held >= _HEAD.size else 0
        self.size, self.more = head & ~_MORE, head >= _MORE
        self.is_whole = held >= self.size + _OVERHEAD
        if self.size > limits.FRAME_BYTES:
            raise BadRecord

    def take_into(self, target: memoryview) -> None:
        """The next record, which must be whole. If it is bad, `target` holds nothing that may be used."""
        (cipher, nonce), body, end = next(self._ciphers), self._start + _HEAD.size, self._start + self.size + _OVERHEAD
        try:
            cipher.decrypt_into(nonce, self._buffer[body:end], self._buffer[self._start : body], target)
        except InvalidTag:
            raise BadRecord from None
        self._start = end
        self.note_read(0)

    def take(self) -> bytearray:
        self.take_into(memoryview(frame := bytearray(self.size)))
        return frame

    def free(self) -> None:
        """For an idle connection."""
        if self._start == self._end:
            self._buffer, self._start, self._end = _buffer(0), 0, 0
