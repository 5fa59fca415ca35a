"""A reply, read while it is being made."""

from typing import Self

from forerun.backends.ops import Progress
from forerun.engine.engine import Engine
from forerun.engine.generation import Generation
from forerun.engine.results import Completion


class Stream:
    """Iterates over pieces of text, which join to `result.text`. Work is done as they are asked for.

    Closing it, leaving its `with` block or dropping it cancels the rest of the reply.
    """

    def __init__(self, engine: Engine, request: Generation, on_prompt_progress: Progress | None) -> None:
        self._engine, self._request, self._on_prompt_progress = engine, request, on_prompt_progress
        self._read = 0
        self._result: Completion | None = None
        engine.submit([request])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        request = self._request
        self._read_prompt()
        while not request.cancelled:
            self._engine.advance(lambda: request.done or len(request.pieces) > self._read)
            if unread := request.pieces[self._read : self._read + 1]:
                self._read += 1
                if unread[0]:
                    return unread[0]
            elif request.error:
                raise request.error
            elif request.done:
                break
        raise StopIteration

    @property
    def drafted(self) -> bool:
        """Whether the token that released the latest piece was an accepted draft."""
        return self._read > 0 and self._request.from_draft[self._read - 1]

    def _read_prompt(self) -> None:
        request, report = self._request, self._on_prompt_progress
        while report and not request.done and not request.pieces:
            cached = request.cache.length
            report(cached, request.prompt_length)
            self._engine.advance(lambda: request.done or request.cache.length != cached)  # noqa: B023
        if report:
            self._on_prompt_progress = None
            report(request.prompt_length, request.prompt_length)

    @property
    def result(self) -> Completion:
        """The whole reply. Finishes it first, unless it was cancelled."""
        if self._result is None:
            self._engine.advance(lambda: self._request.done)
            self._result = self._request.completion()
        return self._result

    def close(self) -> None:
        """Cancels the reply. Any thread may call this; work stops after the current step."""
        self._request.cancelled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
