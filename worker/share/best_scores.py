"""The scores that a script has saved its best models at. A restart loses its variable, so a note has them too."""

import functools
import os
import zlib

import msgspec

from hogwild.worker import job
from hogwild.worker.client.model import ModelClient
from hogwild.worker.share.best_guard import Score
from hogwild.worker.share.notes import read_note, write_note
from hogwild.worker.warn import failing_the_job, listed, warn

_FORMAT, _MOST_SAVES = 1, 32


class _Note(msgspec.Struct):
    format: int
    scores: dict[str, str]  # by test and file, the latest last. As text, since JSON has no infinity


def _key(score: Score, file: str = "") -> str:
    """With no file, that of any save or copy below the test."""
    return f"{zlib.crc32(ascii((score.test, file)).encode()):08x}"


class BestScores:
    """Callers hold the client's lock."""

    def __init__(self, client: ModelClient) -> None:
        self._client, self._name = client, f"best_scores/{job.rank()}"
        self._own: set[str] = set()  # the saves that this process has made
        self._lost_copies: dict[str, float] = {}  # these two are by test
        self._worse_files: dict[str, dict[str, float]] = {}

    @functools.cached_property
    def _scores(self) -> dict[str, str]:
        note = read_note(self._client, self._name, _Note)
        return note.scores if note else {}

    def _better(self, score: Score, file: str = "") -> float | None:
        """The score that this save had before a restart, if that is better."""
        earlier = float(self._scores.get(key := _key(score, file), "nan"))
        return earlier if key not in self._own and score.sign * (earlier - score.value) > 0 else None

    def keeps(self, score: Score, file: str, even_if_no_model: bool) -> bool:
        """Whether that file is from a better score."""
        is_a_model = _key(score, file) in self._scores
        earlier = self._better(score, file * is_a_model) if is_a_model or even_if_no_model else None
        if earlier is not None:
            warn(f"{file} has a better score, {earlier:g}, from before a restart, and is kept until one beats that")
        return earlier is not None

    def is_beaten(self, score: Score, name: str) -> bool:
        """For a save to that file or tag, or for a copy. If it is the best, this records its score."""
        is_missing = os.path.isabs(name) and not os.path.exists(name)
        if name and not is_missing and self.keeps(score, name, even_if_no_model=False):
            return True
        if (earlier := self._better(score)) is None:
            self._record(score, name)
            return False
        if score.is_kept_in_memory:
            self._lost_copies[score.test] = earlier
        if name:
            self._worse_files.setdefault(score.test, {})[name] = earlier
        return not name

    def _record(self, score: Score, name: str) -> None:
        self._lost_copies.pop(score.test, None)
        self._worse_files.pop(score.test, None)
        latest = dict.fromkeys([_key(score, name), _key(score)], repr(score.value))
        self._own.update(latest)
        if not latest.items() <= self._scores.items():
            others = [each for each in self._scores.items() if each[0] not in latest]
            self._scores = dict([*others, *latest.items()][-_MOST_SAVES:])
            write_note(self._client, self._name, _Note(_FORMAT, self._scores))

    def check_has_its_best(self) -> None:
        if self._lost_copies:
            raise failing_the_job(
                f"the script kept its best model, with a score of {self._lost_copies.popitem()[1]:g}, in memory. A"
                " restart lost it, and the copy that the script has now is worse. Keep the best model in a file"
            )
        for files in self._worse_files.values():
            if worse := list(filter(os.path.isfile, files)):
                raise failing_the_job(
                    f"the script has saved {listed(worse)} as its best, but before a restart it had saved a model with"
                    f" a better score, {files[worse[0]]:g}. Save the best model under one name, or keep its score in a"
                    " file"
                )
