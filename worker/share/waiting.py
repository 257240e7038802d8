"""Tells the job how far it may train on while this worker evaluates, saves or edits between loops."""

from hogwild.protocol.messages import Loops, Rank
from hogwild.worker import job, worker_status
from hogwild.worker.replica.replica import Replica


class Waiting:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._is_rank_0 = replica, not job.rank()
        self._evaluates = self._edits = False

    @property
    def may_be_awaited(self) -> bool:
        return self._is_rank_0 and job.workers() > 1

    @property
    def has_yet_to_ask(self) -> bool:
        return self.may_be_awaited and not self._evaluates

    def ask_job_to_wait(self) -> None:
        if self.has_yet_to_ask:
            self._evaluates = True
            with self._replica.locked():
                self._replica.client.request(Loops, evaluates=True)

    def note_edits(self) -> None:
        """One that came late would change the training of later epochs too."""
        self._edits = True
        self.ask_job_to_wait()

    def rank(self, point: int, has_saved: bool, saves_alone: bool) -> Rank | None:
        """A save cannot be made later, so no epoch begins until it is. After the first, rank 0 may have one."""
        if (here := job.current()).workers == 1:
            return None
        if self._is_rank_0:
            lead, evaluates = 0 if has_saved or self._edits or not point else 1, self._evaluates
        elif saves_alone:
            lead, evaluates = 0, point > 1  # by then rank 0 has told of any that it writes too
        else:
            lead, evaluates = None, False
        return Rank(here.rank, here.workers, lead, evaluates, is_supervised=bool(worker_status.scratch_folder()))
