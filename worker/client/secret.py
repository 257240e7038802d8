"""One shared secret, and the CURVE keys that both sides derive from it."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from hogwild.protocol.errors import AuthenticationError

_SHORTEST = 16


class Keys(NamedTuple):
    server_public: bytes
    server_secret: bytes
    client_public: bytes
    client_secret: bytes

    def __repr__(self) -> str:
        return "Keys(...)"


def generate() -> str:
    return secrets.token_hex(32)


def read() -> str | None:
    """None only if neither variable is set: one that is set but unusable must not turn security off."""
    secret, source = os.environ.get("HOGWILD_SECRET"), "HOGWILD_SECRET"
    if (path := os.environ.get("HOGWILD_SECRET_FILE")) is not None:
        if secret is not None:
            raise AuthenticationError("set HOGWILD_SECRET or HOGWILD_SECRET_FILE, not both")
        source = "the file that HOGWILD_SECRET_FILE names"
        try:
            secret = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            # The path stays out of the message: a secret may have been put there by mistake.
            reason = getattr(error, "strerror", "it is not UTF-8 text")
            raise AuthenticationError(f"cannot read {source}: {reason}") from None
    if secret is None:
        return None
    if len(secret.strip()) < _SHORTEST:
        raise AuthenticationError(
            f"the secret in {source} is shorter than {_SHORTEST} characters; make one with `hogwild keygen`"
        )
    return secret.strip()


def from_environment() -> Keys | None:
    if (secret := read()) is None:
        return None
    if not zmq.has("curve"):
        raise AuthenticationError("a secret is set, but this build of pyzmq has no CURVE support")
    material = os.fsencode(secret)
    server, client = (z85.encode(hashlib.sha256(role + material).digest()) for role in (b"server:", b"client:"))
    return Keys(zmq.curve_public(server), server, zmq.curve_public(client), client)
