"""What clients have handed to the engine, and the limit on it."""

import time
from collections.abc import Callable, Sequence

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.submission import Submission, Watcher
from forerun.service.errors import ApiError

# Sending an event takes a core from the pass that is running, and all of its threads wait for that one.
_SECONDS_BETWEEN_EVENTS = 0.05
LEAD = 256  # tokens beyond those that a stream's reader has taken; far more than any one event holds


class _Pace:
    """Says when a stream's next event is due."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._told = 0
        self._quiet_until = 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        # After a pause there may be no further step at which to ask again.
        if now < self._quiet_until and not any(request.paused for request in self._requests):
            return False
        progress = sum(request.progress for request in self._requests)
        if progress == self._told:
            return False
        self._told = progress
        self._quiet_until = now + _SECONDS_BETWEEN_EVENTS
        return True


class Job(Submission):
    """The sequences of one call. `wake` is called, from the engine's thread, when they have news."""

    def __init__(
        self, requests: Sequence[Request], wake: Callable[[], object], *, streamed: bool, as_one: bool = False
    ) -> None:
        has_news = _Pace(requests).is_due if streamed else lambda: False
        super().__init__(requests, Watcher(has_news, wake))
        self.wake, self.streamed = wake, streamed
        self._as_one = as_one

    @property
    def load(self) -> int:
        return int(not self.ended) if self._as_one else sum(not request.done for request in self.requests)


class RequestQueue:
    """One event loop calls it."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self._engine, self._capacity = engine, capacity
        self._jobs: set[Job] = set()
        self._refusal: ApiError | None = None

    @property
    def load(self) -> int:
        """Sequences that are running, waiting or paused."""
        return sum(job.load for job in self._jobs.copy())

    def submit(self, job: Job) -> None:
        """Each job that it takes must be given to cancel() in the end."""
        if self._refusal:
            raise self._refusal
        load = self.load
        if load and load + job.load > self._capacity:
            raise ApiError(
                429, f"The queue is full, with {load} sequences. Try again, or raise --max-queue.", "queue_full"
            )
        self.caught_up(job)
        self._engine.submit(job)
        self._jobs.add(job)

    def caught_up(self, job: Job) -> None:
        """Says that all that a job has made so far was sent. A stream for which this stops coming pauses."""
        if job.streamed:
            for request in job.requests:
                self._engine.allow(request, request.length + LEAD)

    def cancel(self, job: Job) -> None:
        """Forgets a job, and stops what is left of it."""
        self._jobs.discard(job)
        self._engine.cancel(job)

    def turn_away(self, refusal: ApiError) -> None:
        """Ends every job with this error at once, and later ones too."""
        self._refusal = refusal
        for job in self._jobs.copy():
            for request in job.requests:
                if not request.done:
                    request.error = refusal
            job.wake()

    def cancel_all(self) -> None:
        for job in self._jobs.copy():
            self.cancel(job)
