"""The public entry point."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypeAlias, Unpack

import numpy as np

from forerun.backends.ops import Progress
from forerun.checkpoint.setups import with_setup
from forerun.checkpoint.types import Floats
from forerun.checks import check_token_ids
from forerun.decisions.answers import Decision
from forerun.decisions.calibration import Calibration
from forerun.decisions.questions import Questions
from forerun.engine.builder import TokenizedPrompt
from forerun.engine.engine import Engine
from forerun.engine.results import Completion
from forerun.engine.stream import Stream
from forerun.errors import ArgumentError, ForerunError, NotEnoughMemoryError
from forerun.loading.loader import load
from forerun.loading.runtime import Runtime
from forerun.options import CallOptions, ChatOptions, DecisionOptions, EmbeddingOptions, ModelOptions, RerankOptions
from forerun.options.params import DecisionParams, EmbeddingParams, ModelParams, RerankParams
from forerun.retrieval.embedder import listed_texts
from forerun.retrieval.reranker import Ranked
from forerun.runner.model import Model
from forerun.system import format_bytes
from forerun.text.chat import Message

Prompt: TypeAlias = str | Sequence[int]


class LLM:
    """A loaded model. Threads may share it: their calls are batched, and each gets what it would alone.

    `model` is a GGUF file, a Hugging Face folder, "org/repo", "org/repo:Q4_K_M" or a set-up's name. The options
    are those of `forerun.options.ModelOptions`, and for each call those of `CallOptions`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[ModelOptions]) -> None:
        runtime = load(model, ModelParams.of(with_setup(model, options)))
        self._open: Runtime | None = runtime
        # These outlast close().
        self._ctx_size = runtime.ctx_size
        self._vocab_size = runtime.vocab_size
        self._tokenizer = runtime.tokenizer

    @property
    def ctx_size(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._ctx_size

    @property
    def model(self) -> Model:
        """Single passes of the backbone and of its MTP head."""
        if refusal := self._engine.model.spec.why_no_text:
            raise ArgumentError(refusal)
        return Model(self._engine.model, self._engine.call)

    def generate(self, prompt: Prompt, **options: Unpack[CallOptions]) -> Completion:
        """Continues a text, or a list of token ids, with no chat template."""
        return self._runtime.complete([self._runtime.builder.completion(prompt, options)])[0]

    def chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Replies to [{"role": ..., "content": ...}, ...] through the model's chat template."""
        return self._runtime.complete([self._runtime.builder.chat(messages, chat_template_kwargs, options)])[0]

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, object] | None = None,
        on_prompt_progress: Progress | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Like generate() or, given messages, chat(). `on_prompt_progress` gets (tokens read, in all)."""
        request = self._runtime.builder.completion_or_chat(prompt, chat_template_kwargs, options)
        return Stream(self._engine, request, on_prompt_progress)

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Sequence[Message]],
        *,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Runs prompts, or lists of messages, together. The results are in their order."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError("generate_batch takes a list of prompts; for a single one, use generate.")
        builder = self._runtime.builder
        requests = [builder.completion_or_chat(prompt, chat_template_kwargs, options) for prompt in prompts]
        return self._runtime.complete(requests)

    def decide(self, state: object, questions: Questions, **options: Unpack[DecisionOptions]) -> Decision:
        """A probability for every option of every question, about a text or anything that JSON can hold."""
        return self.decide_batch([state], questions, **options)[0]

    def decide_batch(
        self, states: Iterable[object], questions: Questions, **options: Unpack[DecisionOptions]
    ) -> list[Decision]:
        """Asks the same questions about each state. Each gets what it would alone."""
        decided = self._runtime.decider.run(states, questions, DecisionParams.of(options))
        return [pending.decision() for pending in decided]

    def calibrate(
        self,
        states: Iterable[object],
        questions: Questions,
        labels: Iterable[object],
        **options: Unpack[DecisionOptions],
    ) -> Calibration:
        """Fits temperatures. A label is a state's right option, or a mapping from the questions' ids to theirs."""
        return self._runtime.decider.calibrate(states, questions, labels, DecisionParams.of(options))

    def score_spans(self, token_ids: Sequence[int], span_tags: Sequence[int]) -> Floats:
        """Clef's raw score for each option. Tags 1 to 3 mark a noul, choice or score question, and 4 its options."""
        return self._runtime.decider.score_spans(self._runtime.builder.token_ids(token_ids), span_tags)

    def embed(self, texts: str | Iterable[str], **options: Unpack[EmbeddingOptions]) -> Floats:
        """float32 [texts, dimensions], or one vector for one text. Each gets what it would alone."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], **options)[0])
        embedder, params = self._runtime.retriever.embedder, EmbeddingParams.of(options)
        requests = embedder.prepare(listed_texts(texts, "texts"), params)
        self._engine.run(requests)
        return embedder.vectors(requests, params)

    def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> list[Ranked]:
        """The `index` and `relevance_score` of each document, the best first."""
        if not isinstance(query, str):
            raise ArgumentError(f"The query must be text, not {type(query).__name__}.")
        reranker, params = self._runtime.retriever.reranker, RerankParams.of(options)
        requests = reranker.prepare(query, listed_texts(documents, "documents"), params)
        self._engine.run(requests)
        return reranker.ranking(requests, params)

    def tokenize(self, text: str) -> list[int]:
        """The ids that generate() would feed for this text."""
        if not isinstance(text, str):
            raise ArgumentError(f"tokenize takes text, not {type(text).__name__}.")
        return self._tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of these tokens, as a reply would show it: without control tokens."""
        ids = check_token_ids(token_ids, self._vocab_size, "token_ids")
        return b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="replace")

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """float32 [tokens, vocabulary]; row i predicts token i + 1."""
        builder = self._runtime.builder
        ids = builder.fitting(builder.token_ids(token_ids), with_reply=False)
        try:
            out = np.empty((len(ids), self._vocab_size), np.float32)
        except MemoryError:
            size = format_bytes(4 * len(ids) * self._vocab_size)
            raise NotEnoughMemoryError(f"The logits of {len(ids):,} tokens take {size}. Pass fewer.") from None

        def store(first: int, rows: Floats) -> None:
            out[first : first + len(rows)] = rows

        self._engine.run([builder.scoring(TokenizedPrompt(ids), 0, store)])
        return out

    def close(self) -> None:
        """Frees the model's memory and threads, as dropping the object does. Open streams still finish."""
        if runtime := self._open:
            self._open = None
            runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        if (runtime := self._open) is None:
            raise ForerunError("This LLM was closed. Load the model again.")
        return runtime

    @property
    def _engine(self) -> Engine:
        return self._runtime.engine
