"""The one step: schedule, draft, forward, sample, commit."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from forerun.cache.pages import PageTable
from forerun.engine.request import Request
from forerun.engine.scheduler import schedule
from forerun.errors import ForerunError, NotEnoughMemoryError
from forerun.runner.loaded import LoadedModel
from forerun.runner.runner import Feed
from forerun.speculation.protocol import Drafter, DraftRequest

MAX_RUNNING = 32  # more rows than this no longer share a read of the weights to any gain


def _feed(request: Request, count: int, draft: Sequence[int]) -> Feed:
    tokens = [*request.tokens[request.cache.length : request.cache.length + count], *draft]
    wanted = dict.fromkeys(request.speculation.drafter.reads if request.speculation else (), len(tokens))
    return Feed(request.cache, tokens, wanted | {"logits": request.logit_rows(count) + len(draft)}, undo=len(draft))


class Engine:
    """Has no thread of its own: whoever waits for a result runs the steps, for everyone's requests."""

    def __init__(self, model: LoadedModel, batch_size: int) -> None:
        self.model = model
        self._batch_size = batch_size
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._turn = threading.Condition()
        self._driver: int | None = None

    def new_cache(self) -> PageTable:
        return self.model.backbone.new_cache()

    def submit(self, requests: Iterable[Request]) -> None:
        self._waiting.extend(requests)

    def run(self, requests: Sequence[Request]) -> None:
        """Returns when all are done. If it raises, none of them is left in the engine."""
        try:
            self.submit(requests)
            for request in requests:
                self.advance(lambda: request.done)  # noqa: B023
                if request.error:
                    raise request.error
        finally:
            for request in requests:
                request.cancelled = True

    def advance(self, until: Callable[[], bool]) -> None:
        """Steps, or waits while another thread does, until the condition holds."""
        me = threading.get_ident()
        while True:
            try:
                with self._turn:
                    self._turn.wait_for(lambda: until() or self._driver in (None, me))
                    if until():
                        return
                    self._driver = me
                with self.model.lock:
                    self._step()
            finally:
                with self._turn:
                    if self._driver == me:
                        self._driver = None
                        self._turn.notify_all()

    def _step(self) -> None:
        started = time.perf_counter()
        self._refresh()
        work = self._schedule()
        drafts = self._draft([request for request, _ in work])
        feeds = [_feed(request, count, drafts.get(request, [])) for request, count in work]
        for (request, count), rows in zip(work, self.model.backbone.forward(feeds), strict=True):
            start = request.cache.length
            try:
                request.commit(count, drafts.get(request, []), rows["logits"], time.perf_counter() - started)
            except ForerunError as error:
                request.error = error
            except BaseException:  # Ctrl-C, with a token half recorded
                request.recover()
                raise
            if request.speculation and not request.done:
                drafter, kept = request.speculation.drafter, request.cache.length - start
                drafter.observe(request, start, {name: rows[name][:kept] for name in drafter.reads})
        self._refresh()

    def _schedule(self) -> list[tuple[Request, int]]:
        self.model.reclaim()
        for request in self._running:
            if request.cache.length < request.cache.settled:  # Ctrl-C came between a pass and its commit
                request.cache.keep(0)
        work = schedule(self._running, self._batch_size)
        for request in self._running:
            if request.speculation and not request.cache.pages:  # preempted: its drafter's pages are needed too
                request.speculation.drafter.release(request)
        if self._running and not work:
            self._running[0].error = NotEnoughMemoryError(
                "The caches from llm.model leave no room for this request. Drop some of them."
            )
        return work

    def _draft(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """One call for each drafter. Reserves the slots of the drafts that it returns."""
        asked: defaultdict[Drafter, dict[Request, DraftRequest]] = defaultdict(dict)
        longest = self.model.backbone.max_undo
        for request in requests:
            if request.speculation and (question := request.draft_request()):
                asked[request.speculation.drafter][request] = question._replace(limit=min(question.limit, longest))
        drafts = {}
        for drafter, questions in asked.items():
            for request, draft in zip(questions, drafter.draft(list(questions.values())), strict=True):
                draft = draft[: min(questions[request].limit, request.cache.reach - request.length)]
                if request.speculation and len(draft) >= request.speculation.n_min:
                    request.cache.reserve(request.length + len(draft))
                    drafts[request] = draft
        return drafts

    def _refresh(self) -> None:
        """Retires the requests that are done, and gives their places to waiting ones."""
        for request in [request for request in self._running if request.done]:
            request.cache.keep(0)
            if request.speculation:
                request.speculation.drafter.release(request)
            self._running.remove(request)
        while self._waiting and len(self._running) < MAX_RUNNING:
            if not self._waiting[0].done and self._waiting[0] not in self._running:
                self._running.append(self._waiting[0])
            self._waiting.popleft()  # only now, so that Ctrl-C cannot drop a request between the two
