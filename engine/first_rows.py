"""A fixed table's initial values. They do not depend on who draws them, nor in what parts."""

import numpy as np

from hogwild.engine.calls import table_init
from hogwild.protocol.model import NormalInit

_STREAM = 1 << 20  # elements


def draw(init: NormalInit, length: int, first_id: int, into: np.ndarray) -> None:
    """Fills a flat array of zeros with whole rows."""
    if not (len(into) and init.std):
        return
    if init.by_row and into.dtype == np.float32:
        table_init.init_rows(into.reshape(-1, length), seed=init.seed, std=init.std, first_id=first_id)
    else:
        _draw_in_streams(init, first_id * length, into)
    if init.zero_row is not None and init.zero_row >= first_id:
        into[(init.zero_row - first_id) * length :][:length] = 0


def _draw_in_streams(init: NormalInit, first: int, into: np.ndarray) -> None:
    """Each part of the whole tensor has its own random stream, so that sharding does not change the values."""
    for start in range(first - first % _STREAM, first + len(into), _STREAM):
        count = min(_STREAM, first + len(into) - start)
        values = np.random.default_rng([init.seed, start // _STREAM]).standard_normal(count, np.float32)
        skipped = max(first - start, 0)
        np.multiply(values[skipped:], init.std, out=into[start + skipped - first :][: count - skipped])
