"""Sampling under a grammar."""

from array import array
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.types import Floats
from forerun.errors import ArgumentError
from forerun.options.params import SamplingParams
from forerun.replies.grammar import Grammar
from forerun.sampling.sampler import Sampler

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _Cursor:
    """A matcher that is moved to wherever a reply ends, forward or back."""

    def __init__(self, start: "LLMatcher", prompt_length: int) -> None:
        self.matcher = start.deep_copy()
        self._prompt_length = prompt_length
        self._fed = array("i")

    def follow(self, tokens: "array[int]") -> bool:
        """False if they break the grammar."""
        reply, fed = tokens[self._prompt_length :], self._fed
        shared = min(len(reply), len(fed))
        if len(differing := np.flatnonzero(np.not_equal(reply[:shared], fed[:shared]))):
            shared = int(differing[0])
        if shared < len(fed):
            self.matcher.rollback(len(fed) - shared)
        taken = self.matcher.try_consume_tokens(reply[shared:].tolist()) if shared < len(reply) else 0
        self._fed = reply[: shared + taken]
        return len(self._fed) == len(reply) and not self.matcher.is_error()

    def allowed(self, tokens: "array[int]", vocab_size: int) -> NDArray[np.bool_] | None:
        bits = self.matcher.compute_bitmask() if self.follow(tokens) else b""
        if not bits or self.matcher.is_error():
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=vocab_size, bitorder="little").view(bool)


class GuidedSampler(Sampler):
    """Its results too depend on the tokens alone."""

    def __init__(self, grammar: Grammar, params: SamplingParams, prompt_length: int, end_ids: Collection[int]) -> None:
        super().__init__(params, prompt_length, end_ids)
        self._whole = _Cursor(grammar.start, prompt_length)
        self._answering = grammar.answering and _Cursor(grammar.answering, prompt_length)

    def sample(self, logits: Floats, tokens: "array[int]") -> int:
        return super().sample(self._masked(logits, tokens), tokens)

    def draw(self, logits: Floats, tokens: "array[int]", draft: Sequence[int]) -> None:
        return None  # a row's mask follows from the tokens before it

    def sureness(self, logits: Floats, tokens: "array[int]", drawn: int) -> float:
        return super().sureness(self._masked(logits, tokens), tokens, drawn)

    def permitted(self, tokens: "array[int]", draft: Sequence[int]) -> int:
        return self._whole.matcher.validate_tokens(list(draft)) if draft and self._whole.follow(tokens) else 0

    def forced(self, tokens: "array[int]") -> list[int]:
        return self._whole.matcher.compute_ff_tokens() if self._whole.follow(tokens) else []

    def is_complete(self, tokens: "array[int]") -> bool:
        return self._whole.follow(tokens) and self._whole.matcher.is_stopped()

    def _masked(self, logits: Floats, tokens: "array[int]") -> Floats:
        if (allowed := self._whole.allowed(tokens, len(logits))) is None:
            reason = self._whole.matcher.get_error().partition("\n")[0] or "no token fits"
            raise ArgumentError(f"The reply cannot go on under its constraint: {reason:.200}. Simplify that.")
        answers = self._answering.allowed(tokens, len(logits)) if self._answering else None
        if answers is not None and (calls := allowed & ~answers).any():
            # A model that wants to answer starts in prose, which the schema bans. The call must not win by that.
            allowed = calls if calls[super().sample(logits, tokens)] else answers
        return np.where(allowed, logits, np.float32(-np.inf))
