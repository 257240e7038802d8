"""The CURVE keys that both sides derive from one shared secret."""

import hashlib
import os
from typing import NamedTuple

import zmq
from zmq.utils import z85

from hogwild.protocol.errors import AuthenticationError


class Keys(NamedTuple):
    server_public: bytes
    server_secret: bytes
    client_public: bytes
    client_secret: bytes

    def __repr__(self) -> str:
        return "Keys(...)"


def derive_keys(secret: str) -> Keys:
    if not zmq.has("curve"):
        raise AuthenticationError("a secret is set, but this build of pyzmq has no CURVE support")
    material = os.fsencode(secret)
    server, client = (z85.encode(hashlib.sha256(role + material).digest()) for role in (b"server:", b"client:"))
    return Keys(zmq.curve_public(server), server, zmq.curve_public(client), client)
