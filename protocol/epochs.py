"""An epoch is a model's life in one arena. Epochs that continue one another's training have the same *lineage*."""

import secrets

_OWN_BITS = _LINEAGE_BITS = 29


def new_epoch(lineage: int = 0) -> int:
    """Starts a new lineage, unless one is given."""
    return (lineage or new_lineage()) << _OWN_BITS | secrets.randbits(_OWN_BITS)


def new_lineage() -> int:
    return secrets.randbits(_LINEAGE_BITS) + 1


def lineage_of(epoch: int) -> int:
    return epoch >> _OWN_BITS
