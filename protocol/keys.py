"""The CURVE keys that both sides derive from one shared secret."""

import hashlib
import os
import re
from typing import NamedTuple

import zmq
from zmq.utils import z85

from hogwild.protocol.errors import AuthenticationError

READ_ONLY = "read-only-"  # begins a secret that holds the server's public key and the readers' secret key


class Keys(NamedTuple):
    server_public: bytes
    server_secret: bytes  # empty in a read-only secret
    client_public: bytes
    client_secret: bytes
    reader_public: bytes
    reader_secret: bytes

    def __repr__(self) -> str:
        return "Keys(...)"

    def read_only_secret(self) -> str:
        return READ_ONLY + (z85.decode(self.server_public) + z85.decode(self.reader_secret)).hex()


def derive_keys(secret: str) -> Keys:
    if not zmq.has("curve"):
        raise AuthenticationError("a secret is set, but this build of pyzmq has no CURVE support")
    if secret.startswith(READ_ONLY):
        if not (found := re.fullmatch(f"{READ_ONLY}([0-9a-f]{{64}})([0-9a-f]{{64}})", secret)):
            raise AuthenticationError(
                "this read-only secret is not whole; make it again with `hogwild keygen --read-only`"
            )
        server_public, reader = (z85.encode(bytes.fromhex(each)) for each in found.groups())
        return Keys(server_public, b"", *(zmq.curve_public(reader), reader) * 2)
    material, roles = os.fsencode(secret), (b"server:", b"client:", b"reader:")
    secret_keys = (z85.encode(hashlib.sha256(role + material).digest()) for role in roles)
    return Keys(*(key for each in secret_keys for key in (zmq.curve_public(each), each)))
