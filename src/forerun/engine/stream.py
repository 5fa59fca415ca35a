"""A reply, read while it is being made."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Self, TypeAlias

from forerun.backends.ops import Progress
from forerun.engine.engine import Engine
from forerun.engine.generation import Generation
from forerun.engine.results import Completion
from forerun.engine.submission import Submission
from forerun.replies.sections import Section

Condition: TypeAlias = Callable[[], bool]  # a reader sleeps until it holds, or the submission has ended

LEAD = 32  # tokens; enough that a reader who keeps up never makes the engine wait, and little work to lose


class ReplyCursor:
    """A reader's place in a reply. It only says what to wait for, so that a thread or a task may do the waiting."""

    def __init__(self, engine: Engine, request: Generation, on_prompt_progress: Progress | None) -> None:
        self.submission = Submission([request])
        self._engine = engine
        self._request = request
        self._on_prompt_progress = on_prompt_progress
        self._read = 0  # tokens
        self._closed = False
        # A prompt whose progress is reported goes on only after each report.
        request.horizon = -1 if on_prompt_progress else request.prompt_length + LEAD

    def waits_for_piece(self) -> Iterator[Condition]:
        """Ends when take() has a piece, or never will."""
        request = self._request
        yield from self._waits_for_prompt()
        while not self._closed:
            ended = self.submission.ended  # first: the engine may add pieces at any time
            if self._read < len(request.pieces):
                if request.pieces[self._read]:
                    return
                self._read += 1
            elif ended:
                return
            else:
                yield self._allow(request.prompt_length + self._read + LEAD, lambda: len(request.pieces) > self._read)

    def take(self) -> str | None:
        """None at the end."""
        request = self._request
        if self._closed:
            return None
        if self._read < len(request.pieces):
            self._read += 1
            return request.pieces[self._read - 1]
        if request.error:
            raise request.error
        return None

    def waits_for_end(self) -> Iterator[Condition]:
        if not (self._closed or self.submission.ended):
            yield self._allow(sys.maxsize, lambda: False)

    @cached_property
    def result(self) -> Completion:
        """After waits_for_end(). What the engine made ahead of a reader who cancelled is no part of it."""
        request = self._request
        is_whole = request.finished and not any(request.pieces[self._read :])
        return request.completion(self._read if self._closed and not is_whole else None)

    @property
    def drafted(self) -> bool:
        return self._read > 0 and self._request.from_draft[self._read - 1]

    @property
    def sections(self) -> list[Section]:
        return self._request.sections(max(0, self._read - 1), self._read)

    def close(self) -> None:
        self._closed = True
        self._engine.cancel(self.submission)

    def _waits_for_prompt(self) -> Iterator[Condition]:
        request, report = self._request, self._on_prompt_progress
        if not report:
            return
        while not request.done and not request.pieces:
            report(request.reached, request.prompt_length)
            yield self._allow(request.reached, lambda: request.paused)
        self._on_prompt_progress = None
        report(request.prompt_length, request.prompt_length)

    def _allow(self, horizon: int, until: Condition) -> Condition:
        self._engine.allow(self._request, max(horizon, self._request.horizon))
        return lambda: self._closed or until()


class Stream:
    """Iterates over pieces of text, which join to `result.text`. The engine stays a few tokens ahead, and then waits.

    Closing it, leaving its `with` block or dropping it cancels the rest of the reply. So does Ctrl-C while it waits.
    """

    def __init__(self, engine: Engine, request: Generation, on_prompt_progress: Progress | None) -> None:
        self._engine = engine
        self._cursor = ReplyCursor(engine, request, on_prompt_progress)
        engine.submit(self._cursor.submission)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._wait(self._cursor.waits_for_piece())
        piece = self._cursor.take()
        if piece is None:
            raise StopIteration
        return piece

    @property
    def drafted(self) -> bool:
        """Whether the token that released the latest piece was an accepted draft."""
        return self._cursor.drafted

    @property
    def sections(self) -> list[Section]:
        """The latest piece, cut where its reasoning or its answer begins or ends."""
        return self._cursor.sections

    @property
    def result(self) -> Completion:
        """The whole reply. Finishes it first, unless it was cancelled."""
        self._wait(self._cursor.waits_for_end())
        return self._cursor.result

    def close(self) -> None:
        """Cancels the reply. Any thread may call this; work stops after the current step."""
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _wait(self, conditions: Iterable[Condition]) -> None:
        try:
            for condition in conditions:
                self._engine.wait(self._cursor.submission, condition)
        except KeyboardInterrupt:
            self.close()
            raise
