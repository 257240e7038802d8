"""Where a server is now, if its launcher may bring it back on another machine.

The launcher gives each such server a file on a shared disk, and keeps its address there.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = "HOGWILD_ADDRESS_FILES"


def environment(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the workers' variables. `files` maps each address that they are given to its file."""
    return {_VARIABLE: json.dumps(files)}


def current(endpoint: str) -> str:
    if file := json.loads(os.environ.get(_VARIABLE) or "{}").get(endpoint):
        with contextlib.suppress(OSError):
            return Path(file).read_text() or endpoint
    return endpoint
