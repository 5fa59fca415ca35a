"""Sends what a handler gave: as one JSON body, as server-sent events, or as lines of JSON."""

import asyncio
import json
import time
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import anyio
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.service.call import Call
from forerun.service.errors import ApiError
from forerun.service.reply import Event, Json, Reply, StreamableReply
from forerun.service.routes import error_body
from forerun.service.service import Exchange

KEEP_ALIVE_SECONDS = 4.0
_RETRY_SECONDS = 5
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_COMMENT = b": keep-alive\n\n"


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """An encoder holds the GIL until it ends, which stops the event loop too. msgspec's is the quicker by far."""
    try:
        content = msgspec.json.encode(body)
    except UnicodeEncodeError:  # half a surrogate pair that the client sent, which only an escape can spell
        content = json.dumps(body).encode()
    return Response(content, status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    headers = {"Retry-After": str(_RETRY_SECONDS)} if error.status == 429 else None
    return json_response(error_body(path, error), error.status, headers)


def _event_lines(events: Iterable[Event]) -> bytes:
    lines = []
    for data, name in events:
        if name:
            lines.append(f"event: {name}\n")
        lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
    return "".join(lines).encode()


def _json_lines(events: Iterable[Event]) -> bytes:
    return "".join(f"{json.dumps(event.data)}\n" for event in events).encode()


def _written(reply: StreamableReply, events: Iterable[Event]) -> bytes:
    return _json_lines(events) if reply.is_json_lines else _event_lines(events)


class ExchangeResponse(Response):
    """Its model stays while there is work. A client that goes away cancels its work, streamed or not."""

    def __init__(self, exchange: AbstractAsyncContextManager[Exchange]) -> None:
        super().__init__()
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            with anyio.CancelScope() as waiting:  # for its model, which may take minutes
                watcher = asyncio.create_task(_cancel_on_disconnect(waiting, receive))
                try:
                    handled, call = await stack.enter_async_context(self._exchange)
                finally:
                    watcher.cancel()
            if waiting.cancelled_caught:
                return
            if isinstance(handled, Reply):
                assert call
                response = await _follow(handled, call, receive, send)
            elif isinstance(handled, dict):
                response = await run_in_threadpool(json_response, handled)
            else:
                response = Response(await run_in_threadpool(_event_lines, handled), media_type="text/event-stream")
        if response:
            await response(scope, receive, send)


async def _follow(reply: Reply, call: Call, receive: Receive, send: Send) -> Response | None:
    """Streams it, or gives the whole response."""
    watcher = asyncio.create_task(_cancel_on_disconnect(call, receive))
    try:
        if isinstance(reply, StreamableReply) and reply.streamed:
            await _stream(reply, call, send)
            return None
        return await _whole(reply, call)
    finally:
        watcher.cancel()


async def _cancel_on_disconnect(work: Call | anyio.CancelScope, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _whole(reply: Reply, call: Call) -> Response:
    await call.finished()
    if call.cancelled:
        return Response()
    return await call.off_loop(lambda: json_response(reply.whole()))


def _new_lines(reply: StreamableReply) -> tuple[bytes, bool]:
    """All that there is to send, and whether the stream ends with it."""
    lines = []
    while True:
        try:
            events, last = reply.events()
        except ForerunError as error:
            events, last = reply.failure(ApiError.of(error)), True
        lines.append(_written(reply, events))
        if last or not events:
            return b"".join(lines), last


async def _stream(reply: StreamableReply, call: Call, send: Send) -> None:
    async def emit(lines: bytes, *, last: bool = False) -> float:
        """Gives the time at which something more is due."""
        await send({"type": "http.response.body", "body": lines, "more_body": not last})
        return time.monotonic() + KEEP_ALIVE_SECONDS

    kind = b"application/x-ndjson" if reply.is_json_lines else b"text/event-stream"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind), *_STREAM_HEADERS]})
    due = await emit(b"" if reply.is_json_lines else _COMMENT)
    while True:
        lines, last = await call.off_loop(lambda: _new_lines(reply))
        if not lines and time.monotonic() >= due:
            lines = await call.off_loop(lambda: _written(reply, reply.keep_alive())) or _COMMENT
        if lines or last:
            due = await emit(lines, last=last)
        if last:
            return
        await call.news(due - time.monotonic())
