"""One sequence of a response, in the words of OpenAI's chat and completions formats."""

import codecs
from abc import ABC, abstractmethod
from itertools import accumulate, groupby
from typing import Any

from forerun.engine.generation import Generation
from forerun.engine.results import TokenLogprobs
from forerun.engine.scored import ScoredGeneration
from forerun.replies.reader import Block
from forerun.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity


def scored_token(tokenizer: Tokenizer, score: TokenLogprobs, *, with_ids: bool = False) -> dict[str, Any]:
    """A token of a chat's reply with its alternatives. Ollama and llama-server have this form too."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.written_bytes(token).decode(errors="replace")
        fields = {"token": spelling, "logprob": max(_LOWEST, logprob), "bytes": list(tokenizer.token_bytes(token))}
        return {"id": token, **fields} if with_ids else fields

    return entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top_logprobs.items()]}


class ReplyChoice(ABC):
    """Each call of take() gives what is new. Called once at the end, that is all of it."""

    def __init__(self, index: int, request: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.request, self.tokenizer = index, request, tokenizer
        self.taken, self.ended = 0, False

    @property
    def reply_tokens(self) -> int:
        return self.taken

    def take(self, streaming: bool, by_runs: bool = False) -> dict[str, Any] | None:
        """`by_runs` stops where accepted drafts begin or end, and says which these tokens are."""
        request, start = self.request, self.taken
        done, end = request.done, len(request.pieces)  # in this order: the engine adds to both
        if self.ended or (end == start and not done):
            return None
        extra = {}
        if by_runs and end > start:
            drafted, run = next(groupby(request.from_draft[start:end]))
            count = len(list(run))
            extra = {"run": {"tokens": count, "drafted": drafted}}
            done = done and start + count == end
            end = start + count
        self.taken, self.ended = end, done
        reason: str | None = request.completion().finish_reason if done else None
        fields = self.describe(start, end, streaming)
        return {"index": self.index, **fields, **extra, "finish_reason": reason and self.named(reason)}

    def named(self, finish_reason: str) -> str:
        return finish_reason

    @abstractmethod
    def describe(self, start: int, end: int, streaming: bool) -> dict[str, Any]:
        """Those of the reply's tokens."""

    def spelling(self, token: int) -> str:
        return self.tokenizer.written_bytes(token).decode(errors="replace")


class ChatChoice(ReplyChoice):
    def __init__(self, index: int, request: Generation, tokenizer: Tokenizer, *, shows_reasoning: bool) -> None:
        super().__init__(index, request, tokenizer)
        self._reader, self._announced = request.shape.reader(), 0
        self._shows_reasoning = shows_reasoning

    def named(self, finish_reason: str) -> str:
        if self._reader.is_cut_off:
            return "length"
        return "tool_calls" if finish_reason == "stop" and self._reader.awaits_results else finish_reason

    def describe(self, start: int, end: int, streaming: bool) -> dict[str, Any]:
        gains = self._reader.push(self.request.sections(start, end))
        message = self._delta(gains, start == 0) if streaming else self._reader.message()
        if not self._shows_reasoning:
            message.pop("reasoning_content", None)
        scores = self.request.logprobs(start, end)
        logprobs = None if scores is None else {"content": [scored_token(self.tokenizer, score) for score in scores]}
        return {"delta" if streaming else "message": message, "logprobs": logprobs}

    def _delta(self, gains: list[tuple[Block, str]], first: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        for block, text in gains:
            if block.kind != "call":
                delta["content" if block.kind == "text" else "reasoning_content"] = text
                continue
            index = block.index - self._reader.calls[0].index
            call = {"function": {"arguments": text}} if index < self._announced else block.as_call(text)
            delta.setdefault("tool_calls", []).append({"index": index, **call})
            self._announced = index + 1
        return delta


class TextChoice(ReplyChoice):
    def __init__(
        self, index: int, request: Generation, tokenizer: Tokenizer, echo: str | None, prompt_only: bool
    ) -> None:
        """With `prompt_only`, the one token that scoring the prompt made is left out."""
        super().__init__(index, request, tokenizer)
        self._echo, self._prompt_only = echo, prompt_only
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def reply_tokens(self) -> int:
        return 0 if self._prompt_only else self.taken

    def describe(self, start: int, end: int, streaming: bool) -> dict[str, Any]:
        first, scores = start == 0, self.request.logprobs(start, end)
        text = self._echo if self._echo and first else ""
        if not self._prompt_only:
            text += "".join(self.request.pieces[start:end])
        if scores is None:
            return {"text": text, "logprobs": None}
        scored: list[tuple[int, TokenLogprobs | None]] = [(s.token_id, s) for s in scores if not self._prompt_only]
        if first and isinstance(self.request, ScoredGeneration):
            scored[:0] = [(self.request.tokens[0], None), *((s.token_id, s) for s in self.request.prompt_logprobs)]
        tokens = [self.spelling(token) for token, _ in scored]
        # A token that is part of a character has that character's offset.
        lengths = (len(self._decoder.decode(self.tokenizer.written_bytes(token))) for token, _ in scored)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [score and max(_LOWEST, score.logprob) for _, score in scored],
            "top_logprobs": [score and self._alternatives(score) for _, score in scored],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, score: TokenLogprobs) -> dict[str, float]:
        by_spelling: dict[str, float] = {}
        for token, logprob in (*score.top_logprobs.items(), (score.token_id, score.logprob)):  # as OpenAI's has
            by_spelling.setdefault(self.spelling(token), max(_LOWEST, logprob))
        return by_spelling
