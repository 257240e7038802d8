"""Headers to bytes and back."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import msgspec

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.messages import REPLIES, REQUESTS, VERSION, Message

_encode = msgspec.msgpack.Encoder().encode
_skim = msgspec.msgpack.Decoder(msgspec.Raw).decode
_BAD_BYTES = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


class MalformedError(ProtocolError):
    """A header that cannot be decoded. It has the request's `id`, if that could be read."""

    def __init__(self, message: str, request_id: object = 0) -> None:
        super().__init__(message[:1000])
        self.request_id = request_id if type(request_id) is int and 0 <= request_id < 1 << 60 else 0


class _Envelope(msgspec.Struct):
    """The fields of a bad header that say what it was meant to be."""

    v: Any = None
    id: Any = None
    type: Any = None


class _Decoder:
    def __init__(self, kinds: Sequence[type[Message]]) -> None:
        self._decode = msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds)).decode
        self._tags = [kind.__struct_config__.tag for kind in kinds]

    def decode(self, header: bytes) -> Message:
        if len(header) > limits.HEADER_BYTES:
            raise _too_long(header)
        try:
            _skim(header)  # allocates nothing, and fails if an array claims more items than follow
        except RecursionError:
            raise MalformedError("the header is nested too deeply to read even its version, 'v'") from None
        except _BAD_BYTES as error:
            raise MalformedError(f"the header is not msgpack: {error}") from None
        try:
            message: Message = self._decode(header)
        except _BAD_BYTES as error:
            raise self._explain(header, error) from None
        if message.v != VERSION:
            raise _wrong_version(message.v, message.id)
        return message

    def _explain(self, header: bytes, error: Exception) -> MalformedError:
        try:
            found = msgspec.msgpack.decode(header, type=_Envelope)
        except _BAD_BYTES:
            return MalformedError(f"the header is not a msgpack map of fields: {error}")
        if type(found.v) is not int or found.v != VERSION:
            return _wrong_version(found.v, found.id)
        if found.type not in self._tags:
            return MalformedError(f"field 'type': unknown message type {_show(found.type)}", found.id)
        return MalformedError(f"bad {found.type} message: {error}", found.id)


decode_request = _Decoder(REQUESTS).decode
decode_reply = _Decoder(REPLIES).decode


def encode(message: Message) -> bytes:
    message.v = VERSION
    header = _encode(message)
    if len(header) > limits.HEADER_BYTES:
        raise _too_long(header)
    return header


def _too_long(header: bytes) -> LimitError:
    return LimitError(f"a header of {len(header)} bytes is over the limit of {limits.HEADER_BYTES}")


def _wrong_version(version: object, request_id: object) -> MalformedError:
    text = f"field 'v': got protocol version {_show(version)}, but this side speaks version {VERSION}"
    return MalformedError(f"{text}. Install the same hogwild for the server and its workers", request_id)


def _show(value: object) -> str:
    # The repr of a deeply nested value would overflow the stack.
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
