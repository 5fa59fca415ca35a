"""The public entry point."""

from collections.abc import Iterable, Sequence
from typing import Self, Unpack

from forerun.backends.ops import Progress
from forerun.base_llm import BaseLLM
from forerun.calls import Prompt, TemplateVariables
from forerun.checkpoint.types import Floats
from forerun.decisions.answers import Decision
from forerun.decisions.calibration import Calibration
from forerun.decisions.questions import Questions
from forerun.engine.builder import Prepared, Result
from forerun.engine.results import Completion
from forerun.engine.stream import Stream
from forerun.options import CallOptions, ChatOptions, DecisionOptions, EmbeddingOptions, RerankOptions
from forerun.retrieval.reranker import Ranked
from forerun.submitted import Submitted
from forerun.text.chat import Message


class LLM(BaseLLM):
    """A loaded model. Threads may share it: their calls are batched, and each gets what it would alone.

    `model` is a GGUF file, a Hugging Face folder, "org/repo", "org/repo:Q4_K_M" or a set-up's name. The options
    are those of `forerun.options.ModelOptions`, and for each call those of `CallOptions`. Unless `progress_bar`
    says otherwise, a long batch shows one in a terminal or a notebook.
    """

    def generate(self, prompt: Prompt, **options: Unpack[CallOptions]) -> Completion:
        """Continues a text, or a list of token ids, with no chat template."""
        return self._run(self._calls.generate(prompt, options))

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        chat_template_kwargs: TemplateVariables = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Replies to a user's text, or to [{"role": ..., "content": ...}, ...], through the chat template."""
        return self._run(self._calls.chat(messages, chat_template_kwargs, options))

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        chat_template_kwargs: TemplateVariables = None,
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
        chat_template_kwargs: TemplateVariables = None,
        progress_bar: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Runs prompts, or lists of messages, together. The results are in their order."""
        return self._run(self._calls.generate_batch(prompts, chat_template_kwargs, options), progress_bar)

    def decide(self, state: object, questions: Questions, **options: Unpack[DecisionOptions]) -> Decision:
        """A probability for every option of every question, about a text or anything that JSON can hold."""
        return self.decide_batch([state], questions, **options)[0]

    def decide_batch(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        progress_bar: bool | None = None,
        **options: Unpack[DecisionOptions],
    ) -> list[Decision]:
        """Asks the same questions about each state. Each gets what it would alone."""
        return self._run(self._calls.decide_batch(states, questions, options), progress_bar)

    def calibrate(
        self,
        states: Iterable[object],
        questions: Questions,
        labels: Iterable[object],
        *,
        progress_bar: bool | None = None,
        **options: Unpack[DecisionOptions],
    ) -> Calibration:
        """Fits temperatures. A label is a state's right option, or a mapping from the questions' ids to theirs."""
        return self._run(self._calls.calibrate(states, questions, labels, options), progress_bar)

    def score_spans(self, token_ids: Sequence[int], span_tags: Sequence[int]) -> Floats:
        """Clef's raw score for each option. Tags 1 to 3 mark a noul, choice or score question, and 4 its options."""
        return self._run(self._calls.score_spans(token_ids, span_tags))

    def embed(
        self, texts: str | Iterable[str], *, progress_bar: bool | None = None, **options: Unpack[EmbeddingOptions]
    ) -> Floats:
        """float32 [texts, dimensions], or one vector for one text. Each gets what it would alone."""
        return self._run(self._calls.embed(texts, options), progress_bar)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        progress_bar: bool | None = None,
        **options: Unpack[RerankOptions],
    ) -> list[Ranked]:
        """The `index` and `relevance_score` of each document, the best first."""
        return self._run(self._calls.rerank(query, documents, options), progress_bar)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """float32 [tokens, vocabulary]; row i predicts token i + 1."""
        return self._run(self._calls.logits(token_ids))

    def close(self) -> None:
        """Frees the model's memory and threads, as dropping the object does. Open streams still finish."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Prepared[Result], progress_bar: bool | None = False) -> Result:
        engine = self._engine
        with Submitted(engine, call.requests, progress_bar) as submitted:
            for condition in submitted.waits():
                engine.wait(submitted.submission, condition)
        return call.result()
