"""The share of a keyed table's lookups that found no row."""

import numpy as np

from hogwild.engine import layout as at

_HALF_LIFE = 100_000  # ids


class UnknownIds:
    """Whoever answers a lookup counts it in the table's header. Those that give ids their rows are counted here."""

    def __init__(self, header: memoryview) -> None:
        self._header, self._admitting, self._admitted = header, np.zeros(2), 0
        self._counted, self._recent = np.zeros(2), np.zeros(2)  # each is all ids, and then the unknown ones

    def note(self, missing: np.ndarray, times: np.ndarray | None) -> None:
        self._admitting += (len(missing), missing.sum()) if times is None else (times.sum(), times[missing].sum())

    def note_admitted(self, count: int) -> None:
        """Of a lookup that its worker goes on to answer, and so counts as all known."""
        self._admitted += count

    def share(self) -> float | None:
        """Of recent ids, if it is called regularly. None if there have been none."""
        total = self._admitting + np.array([self._header[at.LOOKED_UP], self._header[at.UNKNOWN] + self._admitted])
        new, self._counted = total - self._counted, total
        self._recent = self._recent * 0.5 ** (max(new[0], 0) / _HALF_LIFE) + new
        return float((self._recent[1] / self._recent[0]).clip(0, 1)) if self._recent[0] > 0 else None
