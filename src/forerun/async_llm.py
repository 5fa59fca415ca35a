"""The public entry point for asyncio."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self, Unpack

from forerun.async_stream import AsyncStream, wait
from forerun.backends.ops import Progress
from forerun.base_llm import BaseLLM
from forerun.calls import Prompt, TemplateVariables
from forerun.checkpoint.types import Floats
from forerun.decisions.answers import Decision
from forerun.decisions.calibration import Calibration
from forerun.decisions.questions import Questions
from forerun.engine.builder import Prepared, Result
from forerun.engine.results import Completion
from forerun.options import CallOptions, ChatOptions, DecisionOptions, EmbeddingOptions, RerankOptions
from forerun.retrieval.reranker import Ranked
from forerun.submitted import Submitted
from forerun.text.chat import Message


class AsyncLLM(BaseLLM):
    """`LLM` with awaitable calls. Those that run at the same time are batched, and each gets what it would alone.

    Cancelling a task stops its work after the current step.
    """

    async def generate(self, prompt: Prompt, **options: Unpack[CallOptions]) -> Completion:
        return await self._run(lambda: self._calls.generate(prompt, options))

    async def chat(
        self,
        messages: str | Sequence[Message],
        *,
        chat_template_kwargs: TemplateVariables = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        return await self._run(lambda: self._calls.chat(messages, chat_template_kwargs, options))

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        chat_template_kwargs: TemplateVariables = None,
        on_prompt_progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        build = partial(self._runtime.builder.completion_or_chat, prompt, chat_template_kwargs, options)
        return AsyncStream(self._engine, build, on_prompt_progress)

    async def generate_batch(
        self,
        prompts: Iterable[Prompt | Sequence[Message]],
        *,
        chat_template_kwargs: TemplateVariables = None,
        progress_bar: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        return await self._run(lambda: self._calls.generate_batch(prompts, chat_template_kwargs, options), progress_bar)

    async def decide(self, state: object, questions: Questions, **options: Unpack[DecisionOptions]) -> Decision:
        decisions = await self.decide_batch([state], questions, **options)
        return decisions[0]

    async def decide_batch(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        progress_bar: bool | None = None,
        **options: Unpack[DecisionOptions],
    ) -> list[Decision]:
        return await self._run(lambda: self._calls.decide_batch(states, questions, options), progress_bar)

    async def calibrate(
        self,
        states: Iterable[object],
        questions: Questions,
        labels: Iterable[object],
        *,
        progress_bar: bool | None = None,
        **options: Unpack[DecisionOptions],
    ) -> Calibration:
        return await self._run(lambda: self._calls.calibrate(states, questions, labels, options), progress_bar)

    async def score_spans(self, token_ids: Sequence[int], span_tags: Sequence[int]) -> Floats:
        return await self._run(lambda: self._calls.score_spans(token_ids, span_tags))

    async def embed(
        self, texts: str | Iterable[str], *, progress_bar: bool | None = None, **options: Unpack[EmbeddingOptions]
    ) -> Floats:
        return await self._run(lambda: self._calls.embed(texts, options), progress_bar)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        progress_bar: bool | None = None,
        **options: Unpack[RerankOptions],
    ) -> list[Ranked]:
        return await self._run(lambda: self._calls.rerank(query, documents, options), progress_bar)

    async def logits(self, token_ids: Sequence[int]) -> Floats:
        return await self._run(lambda: self._calls.logits(token_ids))

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, prepare: Callable[[], Prepared[Result]], progress_bar: bool | None = False) -> Result:
        # Templates, grammars and large results take long enough to stall the event loop.
        call = await asyncio.to_thread(prepare)
        with Submitted(self._engine, call.requests, progress_bar) as submitted:
            for condition in submitted.waits():
                await wait(submitted.submission, condition)
        return await asyncio.to_thread(call.result)
