"""The scores that a script has saved its best models at. A restart loses its variable, so a note has them too."""

import functools
import zlib

import msgspec

from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.share.best_guard import Score
from hogwild.worker.share.notes import read_note, write_note
from hogwild.worker.share.save_sites import current_site
from hogwild.worker.warn import failing_the_job, warn

_FORMAT, _MOST_SAVES = 1, 32


class _Note(msgspec.Struct):
    format: int
    scores: dict[str, str]  # by site and file, the latest last. As text, since JSON has no infinity


class BestScores:
    """Callers hold the client's lock."""

    def __init__(self, client: ModelClient) -> None:
        self._client, self._name = client, f"best_scores/{job.rank()}"
        self._own: set[str] = set()  # the saves that this process has made
        self._lost_copies: dict[str, float] = {}

    @functools.cached_property
    def _scores(self) -> dict[str, str]:
        note = read_note(self._client, self._name, _Note)
        return note.scores if note else {}

    def is_beaten(self, score: Score, file: str) -> bool:
        """By the score that this save had before a restart. If not, it records this one."""
        key = f"{zlib.crc32(ascii((current_site(), file)).encode()):08x}"
        earlier = float(self._scores.get(key, "nan"))
        if key not in self._own and score.sign * (earlier - score.value) > 0:
            if score.is_kept_in_memory:
                self._lost_copies[key] = earlier
            if file:
                warn(f"{file} has a better score, {earlier:g}, from before a restart, and is kept until one beats that")
            return True
        self._lost_copies.pop(key, None)
        if key not in self._own or earlier != score.value:
            self._own.add(key)
            self._scores.pop(key, None)
            self._scores = dict([*self._scores.items(), (key, repr(score.value))][-_MOST_SAVES:])
            write_note(self._client, self._name, _Note(_FORMAT, self._scores))
        return False

    def check_has_lost_no_copy(self) -> None:
        if self._lost_copies:
            raise failing_the_job(
                f"the script kept its best model, with a score of {self._lost_copies.popitem()[1]:g}, in memory. A"
                " restart lost it, and the copy that the script has now is worse. Keep the best model in a file"
            )
