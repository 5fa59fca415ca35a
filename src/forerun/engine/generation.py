"""A request that samples a reply, and the rule by which it accepts drafts."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from forerun.backends.ops import UNDO_TOKENS
from forerun.cache.boundaries import Text
from forerun.cache.manager import SequenceCache
from forerun.checkpoint.types import Floats
from forerun.engine.cycles import is_cycling
from forerun.engine.request import SHORTEST_GAP, Request
from forerun.engine.results import Completion, FinishReason, Timings, TokenLogprobs
from forerun.options.params import CallParams
from forerun.replies.sections import Section
from forerun.replies.shape import Shape
from forerun.sampling.guided import GuidedSampler
from forerun.sampling.sampler import Draw, Sampler, log_probabilities
from forerun.speculation.chain import Chain
from forerun.speculation.protocol import DraftRequest

_SNAPSHOT_EVERY = 2048


class Generation(Request):
    cached = True

    def __init__(
        self,
        prompt: Sequence[int],
        cache: SequenceCache,
        params: CallParams,
        *,
        ctx_size: int,
        speculation: Chain | None,
        shape: Shape,
    ) -> None:
        super().__init__(prompt, cache)
        self.speculation, self.shape = speculation, shape
        self._tokenizer = shape.tokenizer
        # The reply's sampler and the drafts' must share a seed.
        self._params = replace(params, seed=secrets.randbits(64)) if params.seed is None else params
        self._max_length = ctx_size if params.max_tokens is None else min(ctx_size, len(prompt) + params.max_tokens)
        self._has_no_limit = params.max_tokens is None
        self._p_min = params.spec_p_min
        self._alternatives = params.logprobs
        self._prompt_seconds = self._reply_seconds = 0.0
        self._reused = self._prompt_read = self._drafted = self._accepted = self._evicted = 0
        self.cache_miss: int | None = None  # the first token that the prompt cache lacked, if before the last turns
        self._logprobs: list[TokenLogprobs] = []
        self.from_draft: list[bool] = []
        self._sections: list[list[Section]] = []
        self.pieces: list[str] = []  # the text that each token released; a token counts once it is here
        # Drafts get a sampler of their own, so that nothing which they try can reach the reply's.
        self._sampler, self._draft_sampler = self._new_sampler(), self._new_sampler()
        self._detokenizer = self.shape.detokenizer(
            self._params.stop or (), shows_controls=not self._params.skip_special_tokens
        )
        self.reasoning_tokens = 0
        self._closing: list[int] = []  # what is left of the tokens that end the reasoning, once its budget is spent
        self._reason: FinishReason | None = "length" if self.prompt_length == self._max_length else None
        self._mind_the_budget()
        self.finished = self._reason is not None

    def _new_sampler(self) -> Sampler:
        settings = (self._params, self.prompt_length, self._tokenizer.end_ids)
        return GuidedSampler(self.shape.grammar, *settings) if self.shape.grammar else Sampler(*settings)

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stop_string

    @property
    def progress(self) -> int:
        return len(self.pieces) + self.done

    def cache_text(self) -> Text:
        """A reply ends before its stop string, which the next turn will not have."""
        text = super().cache_text()
        if not self.stop_string:
            return text
        end, tail = self.length, b""
        while end > self.prompt_length and self.stop_string.encode() not in tail:
            end -= 1
            tail = self._tokenizer.written_bytes(self.tokens[end]) + tail
        return text.ending_at(end)

    def reusable(self) -> int:
        return self.length - 1

    def resumed(self, known: int, needs_snapshots: bool) -> None:
        if not self.pieces:
            self._reused = self._prompt_read = self.cache.length
            turns = [position for position, token in enumerate(self.tokens) if token in self._tokenizer.end_ids]
            self.cache_miss = known if len(turns) > 1 and 0 < known < turns[-2] else None
        if needs_snapshots:
            # Under a KV budget each is a copy of the whole cache.
            self.snapshot_positions = self._snapshot_places(known)[-2 if self.protection else 0 :]

    def _snapshot_places(self, known: int) -> list[int]:
        """Where later prompts are likely to leave this one: as others have, between turns, or at its end."""
        end = self.length
        turns = [position for position, token in enumerate(self.tokens, 1) if token in self._tokenizer.end_ids]
        places, last = [], self.cache.length
        for place in sorted({known, *turns[:1], *turns[-2:], *range(_SNAPSHOT_EVERY, end, _SNAPSHOT_EVERY)}):
            # The snapshot at the end also covers the tokens just before it.
            if last + SHORTEST_GAP <= place < end - UNDO_TOKENS + 1:
                places.append(last := place)
        return [*places, end]

    def draft_request(self, most: int, batch: tuple[int, int]) -> DraftRequest | None:
        # A round ends with one token of the target's own, which needs room too.
        if self.speculation is None or (room := self._max_length - self.length - 1) < 1:
            return None
        decoding = self.pieces and self.cache.length + 1 == self.length
        limit = min(most, room, self.cache.barrier - self.length) if decoding else 0
        return DraftRequest(
            self,
            self.tokens,
            self.prompt_length,
            limit,
            room + 1,
            self._p_min,
            self._draft_sampler,
            self.speculation.n_min,
            *batch,
            self.scope,
            self.cache,
        )

    def wanted_rows(self, fed: int) -> int:
        return int(self.cache.length + fed == self.length)

    def draw(self, rows: Floats, draft: Sequence[int]) -> Draw | None:
        return self._sampler.draw(rows, self.tokens, draft) if len(rows) else None

    def commit(self, fed: int, draft: Sequence[int], logits: Floats, seconds: float) -> None:
        self._evicted = max(self._evicted, self.cache.evicted)
        if self.pieces:
            self._reply_seconds += seconds
        else:
            self._prompt_seconds += seconds
            self._prompt_read = self.cache.length + fed
        if not len(logits):
            self.cache.length += fed
            return
        # Row i is valid if the first i drafted tokens are the ones that sampling gives anyway.
        self._drafted += len(draft)
        for row, guess, token in zip_longest(logits, draft, self.drawn):
            if self._closing:
                token = self._closing[0]
            elif token is None:
                token = self._sampler.sample(row, self.tokens)
            self._accepted += token == guess
            self.from_draft.append(token == guess)
            self._emit(token, row)
            if self.finished or token != guess:
                break
        self.cache.keep(self.length - 1)

    def _emit(self, token: int, logits: Floats) -> None:
        self.tokens.append(token)
        if self._alternatives is not None:
            self._logprobs.append(TokenLogprobs(token, *log_probabilities(logits, token, self._alternatives)))
        self._sections.append(self._read())
        self.pieces.append(self._released_text())
        self.finished = self._reason is not None

    def _released_text(self) -> str:
        return self._detokenizer.text(self._sections[-1])

    def _read(self) -> list[Section]:
        """Passes the last token to the detokenizer, and sees whether the reply ends with it."""
        tokens = self.tokens
        if tokens[-1] not in self._tokenizer.end_ids and self._sampler.is_complete(tokens):
            self._reason = "stop"
        elif len(tokens) == self._max_length or (self._has_no_limit and is_cycling(tokens, self.prompt_length)):
            self._reason = "length"
        self.reasoning_tokens += self._detokenizer.is_reasoning
        sections = self._detokenizer.push(tokens[-1], last=self._reason is not None)
        if self._detokenizer.has_ended:
            self._reason = "stop"
        self._mind_the_budget()
        return sections

    def _mind_the_budget(self) -> None:
        del self._closing[:1]
        budget, detokenizer = self._params.reasoning_budget, self._detokenizer
        is_spent = budget is not None and self.reasoning_tokens >= budget
        if is_spent and not self._closing and detokenizer.can_end_reasoning:
            self._closing = self.shape.end_of_reasoning()

    def sections(self, start: int, end: int) -> list[Section]:
        """What those of the reply's tokens released."""
        return [section for released in self._sections[start:end] for section in released]

    def logprobs(self, start: int, end: int) -> list[TokenLogprobs] | None:
        return None if self._alternatives is None else self._logprobs[start:end]

    @property
    def timings(self) -> Timings:
        """Unlike completion(), it does not parse the reply."""
        return self._timings(self.finished, len(self.pieces))

    def _timings(self, finished: bool, count: int) -> Timings:
        return Timings(
            prompt_n=(self.prompt_length if finished else self._prompt_read) - self._reused,
            prompt_ms=1000 * self._prompt_seconds,
            predicted_n=count,
            predicted_ms=1000 * self._reply_seconds,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
            cache_n=self._reused,
            evicted_n=self._evicted,
        )

    def completion(self, cut: int | None = None) -> Completion:
        """With `cut`, it is as if it had been cancelled after that many tokens, if it has more."""
        # Read once: after a cancellation, the engine may still add tokens.
        error, finished, count = self.error, self.finished, len(self.pieces)
        if cut is not None and cut < count:
            finished = False
            count = cut
        elif error:
            raise error
        text, reason = "".join(self.pieces[:count]), (self._reason if finished else None) or "cancelled"
        reader = self.shape.reader()
        reader.push(self.sections(0, count))
        schema = self._params.json_schema
        answered = reason == "stop" and not self.stop_string and not reader.calls
        return Completion(
            text=text,
            token_ids=self.tokens[self.prompt_length : self.prompt_length + count].tolist(),
            finish_reason=reason,
            timings=self._timings(finished, count),
            logprobs=self.logprobs(0, count),
            message=reader.message(),
            _parse=schema.parse if schema and answered else None,
        )
