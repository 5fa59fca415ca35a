"""What each method of LLM and AsyncLLM asks of the engine. Nothing here waits for it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from forerun.checkpoint.types import Floats
from forerun.decisions.answers import Decision
from forerun.decisions.calibration import Calibration
from forerun.decisions.questions import Questions
from forerun.engine.builder import Prepared, TokenizedPrompt
from forerun.engine.results import Completion
from forerun.errors import ArgumentError, NotEnoughMemoryError
from forerun.loading.runtime import Runtime
from forerun.options import CallOptions, ChatOptions, DecisionOptions, EmbeddingOptions, RerankOptions
from forerun.options.params import DecisionParams, EmbeddingParams, RerankParams
from forerun.retrieval.embedder import listed_texts
from forerun.retrieval.reranker import Ranked
from forerun.system import format_bytes
from forerun.text.chat import Message

Prompt: TypeAlias = str | Sequence[int]
TemplateVariables: TypeAlias = Mapping[str, object] | None


class Calls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._builder = runtime.builder

    def generate(self, prompt: Prompt, options: CallOptions) -> Prepared[Completion]:
        request = self._builder.completion(prompt, options)
        return Prepared([request], request.completion)

    def chat(
        self, messages: str | Sequence[Message], variables: TemplateVariables, options: ChatOptions
    ) -> Prepared[Completion]:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = self._builder.chat(messages, variables, options)
        return Prepared([request], request.completion)

    def generate_batch(
        self, prompts: Iterable[Prompt | Sequence[Message]], variables: TemplateVariables, options: ChatOptions
    ) -> Prepared[list[Completion]]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError("generate_batch takes a list of prompts; for a single one, use generate.")
        requests = [self._builder.completion_or_chat(prompt, variables, options) for prompt in prompts]
        return Prepared(requests, lambda: [request.completion() for request in requests])

    def decide_batch(
        self, states: Iterable[object], questions: Questions, options: DecisionOptions
    ) -> Prepared[list[Decision]]:
        return self._runtime.decider.decisions(states, questions, DecisionParams.of(options))

    def calibrate(
        self, states: Iterable[object], questions: Questions, labels: Iterable[object], options: DecisionOptions
    ) -> Prepared[Calibration]:
        return self._runtime.decider.calibration(states, questions, labels, DecisionParams.of(options))

    def score_spans(self, token_ids: Sequence[int], span_tags: Sequence[int]) -> Prepared[Floats]:
        return self._runtime.decider.span_scores(self._builder.token_ids(token_ids), span_tags)

    def embed(self, texts: str | Iterable[str], options: EmbeddingOptions) -> Prepared[Floats]:
        if isinstance(texts, str):
            batch = self.embed([texts], options)
            return Prepared(batch.requests, lambda: np.asarray(batch.result()[0]))
        embedder = self._runtime.retriever.embedder
        params = EmbeddingParams.of(options)
        requests = embedder.prepare(listed_texts(texts, "texts"), params)
        return Prepared(requests, lambda: embedder.vectors(requests, params))

    def rerank(self, query: str, documents: Iterable[str], options: RerankOptions) -> Prepared[list[Ranked]]:
        if not isinstance(query, str):
            raise ArgumentError(f"The query must be text, not {type(query).__name__}.")
        reranker = self._runtime.retriever.reranker
        params = RerankParams.of(options)
        requests = reranker.prepare(query, listed_texts(documents, "documents"), params)
        return Prepared(requests, lambda: reranker.ranking(requests, params))

    def logits(self, token_ids: Sequence[int]) -> Prepared[Floats]:
        ids = self._builder.fitting(self._builder.token_ids(token_ids), with_reply=False)
        vocab_size = self._runtime.vocab_size
        try:
            out = np.empty((len(ids), vocab_size), np.float32)
        except MemoryError:
            size = format_bytes(4 * len(ids) * vocab_size)
            raise NotEnoughMemoryError(f"The logits of {len(ids):,} tokens take {size}. Pass fewer.") from None

        def store(first: int, rows: Floats) -> None:
            out[first : first + len(rows)] = rows

        return Prepared([self._builder.scoring(TokenizedPrompt(ids), 0, store)], lambda: out)
