"""A reply whose requests are with the engine, as an event loop sees it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

from forerun.service.queue import Job, RequestQueue
from forerun.service.reply import Reply, StreamableReply

Result = TypeVar("Result")


class Call:
    def __init__(self, reply: Reply, queue: RequestQueue) -> None:
        loop = asyncio.get_running_loop()
        news = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        self.cancelled = False
        self._news = news
        self._queue = queue
        # Under the shared limit on threads, other clients' slow templates would hold this reply up.
        self._own_thread = anyio.CapacityLimiter(1)
        streamed = isinstance(reply, StreamableReply) and reply.streamed
        self._job = Job(reply.requests, wake, streamed=streamed, as_one=reply.queues_as_one)
        queue.submit(self._job)

    async def finished(self) -> None:
        while not all(request.done for request in self._job.requests):
            await self.news()

    async def news(self, seconds: float | None = None) -> None:
        """Waits for more to send, or for so long. A stream that does not come back here is paused."""
        self._queue.caught_up(self._job)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        self._news.clear()

    async def off_loop(self, build: Callable[[], Result]) -> Result:
        """For building and serialising a body: many choices with log-probabilities take seconds."""
        return await anyio.to_thread.run_sync(build, limiter=self._own_thread)

    def cancel(self) -> None:
        self.cancelled = True
        self._queue.cancel(self._job)
        self._news.set()
