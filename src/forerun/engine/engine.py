"""Callers on any thread submit requests, wait for them and cancel them. The engine's own thread does the work."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from forerun.cache.manager import SequenceCache
from forerun.engine.request import Request
from forerun.engine.scheduler import FairQueue
from forerun.engine.step import Stepper
from forerun.engine.submission import Submission, Watcher
from forerun.engine.thread import EngineThread, Result
from forerun.engine.turns import Turns
from forerun.errors import ForerunError
from forerun.runner.loaded import LoadedModel
from forerun.speculation.costs import PassCosts

MAX_RUNNING = 32  # more rows than this no longer share a read of the weights to any gain


class Engine:
    """Its thread ends when it is dropped, so whoever waits for a submission must hold it."""

    def __init__(self, model: LoadedModel, batch_size: int, turns: Turns | None = None) -> None:
        self.model = model
        self.costs = PassCosts()
        self._stepper = Stepper(model, self.costs, batch_size)
        self._queue: FairQueue[Submission, Request] = FairQueue()
        self._turns = turns
        self._thread = EngineThread(self._step_in_turn if turns else self._step, self._after_fork)
        if turns:
            weakref.finalize(self, turns.leave, self._thread)
        weakref.finalize(self, self._thread.stop).atexit = False

    def new_cache(self) -> SequenceCache:
        return self.model.backbone.new_cache()

    def run(self, requests: Sequence[Request]) -> None:
        """Returns when all are done. The first error, or Ctrl-C, cancels the rest."""
        submission = Submission(requests)
        try:
            self.submit(submission)
            self.wait(submission, until=lambda: submission.failed)
        finally:
            self.cancel(submission)
        self.wait(submission)
        for request in requests:
            if request.error:
                raise request.error

    def submit(self, submission: Submission) -> None:
        self._thread.check()
        self._thread.post(partial(self._add, submission))

    def wait(self, submission: Submission, until: Callable[[], bool] = lambda: False) -> None:
        """Sleeps until it has ended or the condition holds, which the engine checks after each step."""
        if self._thread.is_current:
            raise ForerunError("A drafter cannot generate with the LLM that it drafts for. Load a second one.")
        mailbox: SimpleQueue[None] = SimpleQueue()
        watcher = Watcher(until, partial(mailbox.put, None))
        submission.watchers.append(watcher)
        try:
            while not (submission.ended or until()):
                self._thread.receive(mailbox)
        finally:
            submission.watchers.remove(watcher)

    def cancel(self, submission: Submission) -> None:
        """Work on it stops after the current step. This never blocks, so a finalizer may call it."""
        if not submission.ended:
            for request in submission.requests:
                request.cancelled = True
            self._thread.post(partial(self._retire_done, submission))

    def allow(self, request: Request, horizon: int) -> None:
        """Lets a request go on until it is beyond this position. There it pauses, and gives up its place."""
        before = request.horizon
        request.horizon = horizon
        if before < request.reached <= horizon:
            self._thread.post()

    def call(self, function: Callable[[], Result]) -> Result:
        """Runs it on the engine's thread, between two steps."""
        return self._thread.call(function)

    def step(self, requests: Sequence[Request]) -> None:
        """One step of requests that were not submitted, for a sole user who must look at them between steps."""

        def step() -> None:
            if unfinished := [request for request in requests if not request.done]:
                self._stepper.step(unfinished, leaders=0)
            for request in requests:
                if request.done:
                    self._stepper.retire(request)

        self.call(step)

    # The rest runs on the engine's thread.

    def _add(self, submission: Submission) -> None:
        self._queue.add(submission, (request for request in submission.requests if not request.done))

    def _step_in_turn(self) -> bool:
        assert self._turns
        if not self._queue.place(1):  # with nothing to compute, it waits for nobody
            self._turns.leave(self._thread)
            self._report()
            return bool(self._queue.place(1))
        self._turns.before_step(self._thread)
        has_more = self._step()
        self._turns.after_step(self._thread, has_more=has_more)
        return has_more

    def _step(self) -> bool:
        """Says whether there is more to do."""
        placed = self._queue.place(MAX_RUNNING)
        if placed and not any(request.done for request in placed):
            self._stepper.step(list(placed), leaders=len(set(placed.values())))
        for request, submission in placed.items():
            if request.done:
                self._retire(submission, request)
        self._report()
        return bool(self._queue.place(1))

    def _retire_done(self, submission: Submission) -> None:
        for request in [request for request in self._queue.groups.get(submission, ()) if request.done]:
            self._retire(submission, request)
        self._report()

    def _retire(self, submission: Submission, request: Request) -> None:
        self._stepper.retire(request)
        self._queue.remove(submission, request)
        submission.failed |= request.error is not None

    def _report(self) -> None:
        """A thread that wakes takes a core from the next pass, so only those with news are woken."""
        for submission, unfinished in list(self._queue.groups.items()):
            if not unfinished:
                del self._queue.groups[submission]
                submission.ended = True
            for watcher in submission.watchers.copy():
                if submission.ended or watcher.has_news():
                    self._thread.wake(watcher.wake)

    def _after_fork(self) -> None:
        """Only the thread that forked is left to want its results."""
        survivor = threading.current_thread()

        def drop_orphans() -> None:
            for submission, unfinished in list(self._queue.groups.items()):
                if submission.thread is not survivor:
                    for request in unfinished:
                        request.error = ForerunError("Another thread made this request before the fork. Make it again.")
                    self._retire_done(submission)

        self._thread.post(drop_orphans)
