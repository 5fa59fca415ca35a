"""Answers a batch with the handlers that the server uses, so that a line gets just what a client would."""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any

from anyio.from_thread import start_blocking_portal

from forerun.engine.engine import MAX_RUNNING
from forerun.errors import InternalError
from forerun.jobs.batch.items import EMBEDDINGS, RERANK, SYSTEM_ONE, Item, Outcome
from forerun.jobs.batch.settings import BatchParams
from forerun.jobs.batch.window import Window
from forerun.service.catalog import Catalog, Entry
from forerun.service.pool import ModelPool, PoolSettings
from forerun.service.presets import Presets
from forerun.service.served import Client
from forerun.service.service import Service

_PAUSES = (0, 1, 4)  # seconds before each attempt at a line
# Anthropic counts cached tokens apart.
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "cache_read_input_tokens")
_log = logging.getLogger("forerun")


class Answerer:
    def __init__(self, entries: Sequence[Entry], params: BatchParams) -> None:
        limits = replace(params.limits, keep_alive=math.inf)
        machine = entries[0].params if len(entries) == 1 else params.loading
        settings = PoolSettings(Presets(params.sampling), params.calibration, sys.maxsize, limits, machine)
        self._service = Service(ModelPool(Catalog(entries), settings))

    def answers(self, items: Iterable[Item], on_finished: Callable[[], None]) -> Generator[Outcome, None, None]:
        room = asyncio.Semaphore(MAX_RUNNING)
        window = Window()
        with start_blocking_portal() as portal:  # a loop in this thread could be broken by Ctrl-C, and never end
            for item in items:
                window.add(portal.start_task_soon(self._answer, item, room), len(item.body))
                while window.is_full or window.has_news:
                    yield from window.take_next()
                    on_finished()
            while window.has_unfinished:
                yield from window.take_next()
                on_finished()

    def close(self) -> None:
        self._service.pool.close()

    async def _answer(self, item: Item, room: asyncio.Semaphore) -> Outcome:
        if item.fault:
            refusal = {"error": {"code": "invalid_line", "message": item.fault}}
            return Outcome(item.line, item.custom_id, item.digest, None, refusal)
        async with room:
            status, body = await self._ask_until_answered(item)
        return Outcome(item.line, item.custom_id, item.digest, status, body, self._reached_limit(item, body))

    def _reached_limit(self, item: Item, body: dict[str, Any]) -> bool:
        if item.url == SYSTEM_ONE:
            return bool(body.get("truncated"))
        usage = body.get("usage") or {}
        if item.url in (EMBEDDINGS, RERANK) or not usage:
            return False
        return bool(sum(usage.get(name) or 0 for name in _TOKEN_COUNTS) >= self._service.pool.ctx_sizes[body["model"]])

    async def _ask_until_answered(self, item: Item) -> tuple[int, dict[str, Any]]:
        """A fault of ours says nothing about the line, so it is never the line's result."""
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            try:
                status, body = await self._service.answer(item.url, item.body, Client(is_owner=True))
            except Exception as error:
                _log.debug("Line %d failed", item.line, exc_info=True)
                cause = f"{error!r:.300}."
                continue
            if status < 500:
                return status, body
            cause = body["error"]["message"]
        raise InternalError(
            f"Forerun failed {len(_PAUSES)} times at line {item.line}: {cause} "
            "The results before it are kept, and the same command goes on from there."
        )
