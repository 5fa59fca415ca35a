"""How an asyncio task waits for the engine, and reads a reply while it is being made."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import Self

from forerun.backends.ops import Progress
from forerun.engine.engine import Engine
from forerun.engine.generation import Generation
from forerun.engine.results import Completion
from forerun.engine.stream import Condition, ReplyCursor
from forerun.engine.submission import Submission, Watcher


async def wait(submission: Submission, until: Condition) -> None:
    """Engine.wait for a task: the engine's thread wakes it, so no other thread is held meanwhile."""
    loop = asyncio.get_running_loop()
    news = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(news.set)

    watcher = Watcher(until, wake)
    submission.watchers.append(watcher)
    try:
        while not (submission.ended or until()):
            await news.wait()
            news.clear()
    finally:
        submission.watchers.remove(watcher)


class AsyncStream:
    """A `Stream` for `async for`. It starts when it is first awaited, and so any error in the call is raised there.

    Closing it, leaving its `async with` block, dropping it or cancelling its reader cancels the rest of the reply.
    """

    def __init__(self, engine: Engine, build: Callable[[], Generation], on_prompt_progress: Progress | None) -> None:
        self._engine = engine
        self._build = build
        self._on_prompt_progress = on_prompt_progress
        self._cursor: ReplyCursor | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        cursor = await self._follow(ReplyCursor.waits_for_piece)
        piece = cursor.take()
        if piece is None:
            raise StopAsyncIteration
        return piece

    @property
    def drafted(self) -> bool:
        """Whether the token that released the latest piece was an accepted draft."""
        return self._cursor is not None and self._cursor.drafted

    async def result(self) -> Completion:
        """The whole reply. Finishes it first, unless it was cancelled."""
        cursor = await self._follow(ReplyCursor.waits_for_end)
        return cursor.result

    async def close(self) -> None:
        """Cancels the reply. Work stops after the current step."""
        self._cancel()

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._cancel()

    def __del__(self) -> None:
        self._cancel()

    def _cancel(self) -> None:
        self._closed = True
        if self._cursor:
            self._cursor.close()

    async def _start(self) -> ReplyCursor:
        async with self._starting:
            if self._cursor is None:
                request = await asyncio.to_thread(self._build)
                self._cursor = ReplyCursor(self._engine, request, self._on_prompt_progress)
                if self._closed:
                    self._cursor.close()
                self._engine.submit(self._cursor.submission)
            return self._cursor

    async def _follow(self, waits: Callable[[ReplyCursor], Iterable[Condition]]) -> ReplyCursor:
        try:
            cursor = await self._start()
            for condition in waits(cursor):
                await wait(cursor.submission, condition)
        except asyncio.CancelledError:
            self._cancel()
            raise
        return cursor
