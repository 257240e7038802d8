"""Headers to bytes and back."""

from collections.abc import Callable

import msgpack
import msgspec

from hogwild.protocol import limits
from hogwild.protocol.errors import LimitError, ProtocolError
from hogwild.protocol.messages import REPLIES, REQUESTS, VERSION, Done, Message, Part, Push

_REQUESTS: dict[object, type[Message]] = {kind.__struct_config__.tag: kind for kind in REQUESTS}
_REPLIES: dict[object, type[Message]] = {kind.__struct_config__.tag: kind for kind in REPLIES}
_LONGEST_ARRAY = 4 * limits.TENSORS
# A step's own messages are decoded in one go.
# All their arrays have a longest length, so that a few bad bytes cannot ask for much memory.
_decode_push = msgspec.msgpack.Decoder(Push | Part).decode
_decode_done = msgspec.msgpack.Decoder(Done | Part).decode
_encode = msgspec.msgpack.Encoder().encode


class MalformedError(ProtocolError):
    """A header that cannot be decoded, with its `id` where that much could be read."""

    def __init__(self, message: str, request_id: object = 0) -> None:
        super().__init__(message[:1000])
        self.request_id = request_id if type(request_id) is int and 0 <= request_id < 1 << 60 else 0


def encode(message: Message) -> bytes:
    message.v = VERSION
    header = _encode(message)
    if len(header) > limits.HEADER_BYTES:
        raise _too_long(header)
    return header


def decode_request(header: bytes) -> Message:
    return _decode(header, _decode_push, _REQUESTS)


def decode_reply(header: bytes) -> Message:
    return _decode(header, _decode_done, _REPLIES)


def _too_long(header: bytes) -> LimitError:
    return LimitError(f"a header of {len(header)} bytes is over the limit of {limits.HEADER_BYTES}")


def _decode(header: bytes, usual: Callable[[bytes], Message], kinds: dict[object, type[Message]]) -> Message:
    if len(header) > limits.HEADER_BYTES:
        raise _too_long(header)
    try:
        if (message := usual(header)).v == VERSION:
            return message
    except Exception:
        pass  # it is another kind, or something is wrong with it: the long way finds out
    return _decode_any(header, kinds)


def _decode_any(header: bytes, kinds: dict[object, type[Message]]) -> Message:
    try:
        longest = min(len(header), _LONGEST_ARRAY)
        fields = msgpack.unpackb(header, max_array_len=longest, max_map_len=longest, max_ext_len=0)
    except Exception as error:  # msgpack raises many kinds on bad bytes
        raise MalformedError(f"the header is not msgpack: {error!r}") from None
    if not isinstance(fields, dict):
        raise MalformedError("the header is not a msgpack map")
    version, tag = fields.get("v"), fields.get("type")
    if type(version) is not int or version != VERSION:
        raise MalformedError(
            f"field 'v': got protocol version {_show(version)}, but this side speaks version {VERSION}",
            fields.get("id"),
        )
    if not isinstance(tag, str) or tag not in kinds:
        raise MalformedError(f"field 'type': unknown message type {_show(tag)}", fields.get("id"))
    try:
        return msgspec.convert(fields, kinds[tag], builtin_types=(bytes,))
    except (msgspec.ValidationError, OverflowError) as error:
        raise MalformedError(f"bad {tag} message: {error}", fields.get("id")) from None


def _show(value: object) -> str:
    # The repr of a deeply nested value would overflow the stack.
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
