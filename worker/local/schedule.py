"""`LocalSteps.follow`. The model's version counts rounds, so the steps are counted in a counter of their own."""

from torch.optim.lr_scheduler import LRScheduler

from hogwild.protocol.messages import Report
from hogwild.worker.optim.schedule import FollowedSchedules
from hogwild.worker.optim.session import Session

COUNTER = "local_steps"


class JobSchedule:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.followed = FollowedSchedules()
        # The job's steps as last heard, and this worker's that have been sent since. They change together.
        self._steps = 0, 0

    def follow(self, scheduler: LRScheduler) -> None:
        self.followed.add(scheduler)
        self.count_sent()

    def note_sent(self, steps: int) -> None:
        self._steps = self._steps[0], self._steps[1] + steps

    def forget_sent(self) -> None:
        self._steps = self._steps[0], 0

    def count_sent(self) -> None:
        """It takes a round trip, so only a job that follows a schedule counts."""
        if self.followed.schedulers:
            with self._session.call():
                reply = self._session.client.request(Report, counts={COUNTER: self._steps[1]})
            self._steps = reply.counters[COUNTER], 0

    def advance(self, unsent: int) -> None:
        self.followed.advance(sum(self._steps) + unsent)

    def rewind(self) -> None:
        self._steps = 0, 0
        self.count_sent()
        self.followed.rewind()
