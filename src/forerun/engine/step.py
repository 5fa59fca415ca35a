"""The one step: schedule, draft, forward, sample, commit. All of it runs on the engine's thread."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from forerun import _native
from forerun.backends.ops import UNDO_TOKENS
from forerun.checkpoint.types import Floats
from forerun.engine.admission import Admission
from forerun.engine.request import Request
from forerun.engine.scheduler import schedule, schedule_whole
from forerun.errors import ForerunError, ForerunWarning, InternalError, NotEnoughMemoryError
from forerun.runner.loaded import LoadedModel
from forerun.runner.runner import Chunk
from forerun.speculation.chain import Chain
from forerun.speculation.costs import PassCosts
from forerun.speculation.protocol import Drafter, DraftRequest, Verification

_log = logging.getLogger("forerun")


class _Draft(NamedTuple):
    tokens: list[int]
    author: Drafter | None
    chain: Chain | None  # if it takes part in this step


class _RaisedWarningError(InternalError, ForerunWarning):
    """A warning that the user's filters have turned into an error. Callers can still catch it as the warning."""


class Stepper:
    """No method raises: a failure becomes the `error` of the requests that it touches."""

    def __init__(self, model: LoadedModel, costs: PassCosts, batch_size: int) -> None:
        self.model, self.costs, self._batch_size = model, costs, batch_size
        self.started: dict[Request, None] = {}  # an ordered set of those that have had a place, until they are retired

    def step(self, placed: Sequence[Request], leaders: int) -> None:
        """`placed` is in order of priority, and its first `leaders` belong to different submissions."""
        self.started |= dict.fromkeys(placed)
        with self._failing(placed):
            began = time.perf_counter()
            work = self._schedule(placed, leaders)
            drafts = self._draft(work)
            chunks = [self._chunk(request, count, drafts[request]) for request, count in work]
            outputs = self._forward(chunks)
            self._sample(drafts, outputs)
            for (request, count), chunk, rows in zip(work, chunks, outputs, strict=True):
                start, draft = request.cache.length, drafts[request]
                try:
                    request.commit(count, draft.tokens, rows[request.output], time.perf_counter() - began)
                except ForerunError as error:
                    request.error = error
                    continue
                request.reached = max(request.reached, request.cache.length)
                self._tell_drafters(request, start, chunk, draft, rows)
                self._remember(request)

    def retire(self, request: Request) -> None:
        """Frees what a request that is done holds. The prompt cache keeps what it can use."""
        if request in self.started:
            del self.started[request]
            with self._failing([request]):
                self._hand_to_prompt_cache(request)
                self._free(request)

    def _chunk(self, request: Request, count: int, draft: _Draft) -> Chunk:
        cache = request.cache
        end = cache.length + count
        tokens = [*request.tokens[cache.length : end], *draft.tokens]
        last_rows = request.wanted_rows(count) + len(draft.tokens)
        wanted = {request.output: last_rows}
        if chain := draft.chain:
            wanted = dict.fromkeys(chain.reads_last, last_rows) | dict.fromkeys(chain.reads, len(tokens)) | wanted
        undo = len(draft.tokens) + max(0, self.model.lookahead - 1)
        if end in request.snapshot_positions or end == request.fork_position:
            undo = max(undo, UNDO_TOKENS)  # a copy can resume at any token that its state can take back
        return Chunk(cache, tokens, wanted, undo, request.features() if request.features else None)

    def _forward(self, chunks: Sequence[Chunk]) -> list[dict[str, Floats]]:
        started, results = time.perf_counter(), self.model.backbone.forward(chunks)
        if chunks and all(len(chunk.tokens) == chunk.wanted.get("logits") for chunk in chunks):
            record = self.costs.record_cold if self.model.backbone.program.was_cold else self.costs.record
            record(sum(len(chunk.tokens) for chunk in chunks), time.perf_counter() - started)
        else:
            self.costs.interrupt()
        return results

    def _sample(self, drafts: Mapping[Request, _Draft], outputs: Sequence[Mapping[str, Floats]]) -> None:
        """All rows in one native call, which shares the sequences among the threads."""
        draws = {}
        for (request, draft), rows in zip(drafts.items(), outputs, strict=True):
            if draw := request.draw(rows[request.output], draft.tokens):
                draws[request] = draw
        drawn = _native.sample_all(list(draws.values()), self.model.backbone.program.pool)
        for request, tokens in zip(draws, drawn, strict=True):
            request.drawn = tokens

    def _schedule(self, placed: Sequence[Request], leaders: int) -> list[tuple[Request, int]]:
        if not self.model.spec.network.is_causal:
            return schedule_whole(placed, self._batch_size)
        self.model.reclaim()
        holders = [request for request in self.started if request.cache.is_held]
        # Those that nobody reads come last, so they are the first to give up their pages.
        idle = sorted((each for each in holders if each not in placed), key=lambda each: each.paused)
        admission = Admission(self.model.backbone.prompts, placed, self.started)
        work = schedule(placed, self._batch_size, admission.admit, idle, leaders, admission.waits)
        for request in holders:
            if request.speculation and not request.cache.is_held:  # preempted: its drafter's pages are needed too
                request.speculation.release(request)
        if not work:
            placed[0].error = NotEnoughMemoryError(
                "The caches from llm.model leave no room for this request. Drop some of them."
            )
        for request, _ in work:
            try:
                request.cache.prepare(request.tokens)
            except ForerunError as error:  # a user's eviction policy
                request.error = error
        return [(request, count) for request, count in work if not request.error]

    def _draft(self, work: Sequence[tuple[Request, int]]) -> dict[Request, _Draft]:
        """One call for each chain of drafters. Reserves the slots of the drafts that it returns."""
        asked: defaultdict[Chain, dict[Request, DraftRequest]] = defaultdict(dict)
        batch = (len(work), sum(count for _, count in work))
        chains = {request.speculation for request, _ in work if request.speculation}
        resting = {chain for chain in chains if chain.sits_out()}
        drafts = {}
        for request, _ in work:
            chain = None if request.speculation in resting else request.speculation
            drafts[request] = _Draft([], None, chain)
            if chain and (question := request.draft_request(self.model.backbone.max_undo, batch)):
                asked[chain][request] = question
        for chain, questions in asked.items():
            for request, (draft, author) in zip(questions, chain.draft(list(questions.values())), strict=True):
                room = request.cache.reach(request.length + len(draft)) - request.length
                if len(draft := draft[:room]) >= chain.n_min:
                    request.cache.reserve(request.length + len(draft))
                    drafts[request] = _Draft(draft, author, chain)
        return drafts

    def _tell_drafters(
        self, request: Request, start: int, chunk: Chunk, draft: _Draft, rows: Mapping[str, Floats]
    ) -> None:
        if draft.chain:
            verification = Verification(
                key=request,
                tokens=request.tokens,
                start=start,
                fed=chunk.tokens,
                kept=request.cache.length - start,
                drafted=len(draft.tokens),
                rows=rows,
                prompt_length=request.prompt_length,
                scope=request.scope,
            )
            draft.chain.observe(verification, draft.author)

    def _remember(self, request: Request) -> None:
        if request.cached:
            snapshot = request.cache.length in request.snapshot_positions
            self.model.backbone.prompts.remember(request.cache, request.cache_text(), snapshot=snapshot)
        if request.cache.length == request.length and not request.done:
            self._hand_to_prompt_cache(request)
            request.next_prompt()

    def _hand_to_prompt_cache(self, request: Request) -> None:
        prompts = self.model.backbone.prompts
        if request.cached and prompts.enabled and not request.error:
            prompts.retire(request.cache, request.cache_text(), snapshot=request.resumes_at_end)

    def _free(self, request: Request) -> None:
        request.cache.keep(0)
        if request.speculation:
            request.speculation.release(request)

    @contextlib.contextmanager
    def _failing(self, requests: Sequence[Request]) -> Iterator[None]:
        """Whatever is raised ends these requests and no others. Their caches may be half written, so none is kept."""
        try:
            yield
        except BaseException as cause:  # even a drafter's sys.exit() must not end the thread
            error = _for_callers(cause)
            for request in requests:
                request.error = request.error or error
                with contextlib.suppress(Exception):
                    self._free(request)


def _for_callers(cause: BaseException) -> ForerunError:
    if isinstance(cause, ForerunError):
        return cause
    if isinstance(cause, ForerunWarning):
        error: ForerunError = _RaisedWarningError(str(cause))
    else:
        _log.error("A step failed", exc_info=cause)
        error = InternalError(f"The engine failed ({type(cause).__name__}). See the log, and try again.")
    error.__cause__ = cause
    return error
