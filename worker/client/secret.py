"""Making the shared secret, and reading it from the environment or a file."""

import os
import secrets
import stat
from pathlib import Path

from hogwild.protocol.errors import AuthenticationError
from hogwild.protocol.keys import Keys, derive_keys

_SHORTEST = 16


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


def is_exposed() -> bool:
    """Whether it is in a file that users outside its owner's group can read."""
    path = os.environ.get("HOGWILD_SECRET_FILE")
    return bool(path and Path(path).is_file() and os.stat(path).st_mode & stat.S_IROTH)


def from_environment() -> Keys | None:
    return None if (secret := read()) is None else derive_keys(secret)
