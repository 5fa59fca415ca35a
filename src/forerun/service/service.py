"""What a transport calls. All that takes time happens off its event loop."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import anyio.to_thread

from forerun.engine.generation import Generation
from forerun.errors import ForerunError
from forerun.service.bodies import json_object, with_characters_mended
from forerun.service.call import Call
from forerun.service.catalog import Entry
from forerun.service.errors import ApiError
from forerun.service.listing import Listing
from forerun.service.metrics import Metrics
from forerun.service.ollama.body import keep_alive_in
from forerun.service.ollama.handlers import farewell
from forerun.service.pool import ModelPool
from forerun.service.queue import RequestQueue
from forerun.service.reply import Handled, Json, Reply
from forerun.service.routes import HANDLERS, error_body
from forerun.service.served import Client

_log = logging.getLogger("forerun")


class Exchange(NamedTuple):
    handled: Handled
    call: Call | None = None  # for a Reply, whose requests are with the engine


class _Wish(NamedTuple):
    """What a request says of its model."""

    entry: Entry
    keep_alive: float | None = None
    farewell: Json | None = None  # the answer, if it only asks for the model to leave


class Service:
    """One event loop uses it at a time."""

    def __init__(self, pool: ModelPool) -> None:
        self.pool = pool
        self.listing = Listing(pool)
        self.metrics = Metrics(lambda: sum(resident.queue.load for resident in pool.residents))

    @contextlib.asynccontextmanager
    async def exchange(
        self, path: str, body: bytes, client: Client, model: str | None = None
    ) -> AsyncIterator[Exchange]:
        """`model` is for a body that names none. Leaving the block cancels what is left of the work."""
        if (only := self.pool.catalog.only) and b"keep_alive" not in body:
            wish = _Wish(only)  # which saves parsing the body twice
        else:
            wish = await anyio.to_thread.run_sync(self._read_wish, path, body, model)
        if wish.farewell:
            self.pool.dismiss(wish.entry)
            yield Exchange(wish.farewell)
            return
        async with self.pool.using(wish.entry, wish.keep_alive) as resident:
            handled = await anyio.to_thread.run_sync(HANDLERS[path], resident.model, body, client)
            if not isinstance(handled, Reply):
                yield Exchange(handled)
                return
            with self._running(handled, resident.queue) as call:
                yield Exchange(handled, call)

    async def answer(self, path: str, body: bytes, client: Client) -> tuple[int, Json]:
        """The status and the body that answer a request which asks for no stream."""
        try:
            async with self.exchange(path, body, client) as (handled, call):
                if isinstance(handled, dict):
                    return 200, handled
                assert isinstance(handled, Reply)
                assert call
                await call.finished()
                return 200, await call.off_loop(handled.whole)
        except ForerunError as cause:
            error = ApiError.of(cause)
            return error.status, error_body(path, error)

    def _read_wish(self, path: str, body: bytes, model: str | None) -> _Wish:
        fields = json_object(with_characters_mended(body))
        entry = self.pool.catalog.find(fields.get("model") or model)
        keep_alive = keep_alive_in(fields)
        return _Wish(entry, keep_alive, farewell(path, fields, entry.name) if keep_alive == 0 else None)

    @contextlib.contextmanager
    def _running(self, reply: Reply, queue: RequestQueue) -> Iterator[Call]:
        call = Call(reply, queue)
        try:
            yield call
        finally:
            call.cancel()
            self._record(reply)

    def _record(self, reply: Reply) -> None:
        for request in reply.requests:
            if not request.error:
                self.metrics.record(request.timings)
        first = reply.requests[0]
        if isinstance(first, Generation) and first.cache_miss:
            _log.info("prompt cache: a prompt of %d tokens differs at token %d", first.prompt_length, first.cache_miss)
