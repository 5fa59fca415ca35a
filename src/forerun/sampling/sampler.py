"""A request's sampler: bias, penalties, temperature, top-k, top-p and min-p, in transformers' order."""

import math
import secrets
from array import array
from collections.abc import Collection, Sequence
from typing import TypeAlias

from forerun import _native
from forerun.checkpoint.types import Floats
from forerun.errors import ModelError
from forerun.options.params import SamplingParams

_COLDEST = 1e-6  # below this the scaled logits overflow, and the draw is the argmax anyway
_RIVALS = 10

# One sequence's rows of a pass, as _native.sample_all takes them.
Draw: TypeAlias = tuple[_native.Sampler, Floats, "array[int]", int, Sequence[int]]


class Sampler:
    """Has no state: the same logits after the same tokens always give the same token."""

    def __init__(self, params: SamplingParams, prompt_length: int, end_ids: Collection[int] = ()) -> None:
        self._prompt_length = prompt_length
        bias = dict(params.logit_bias or {})
        if params.ignore_eos:
            bias |= dict.fromkeys(end_ids, -math.inf)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._temperature = params.temperature if params.temperature >= _COLDEST else 0
        self.is_greedy = not self._temperature
        self._native = _native.Sampler(
            seed=self._seed,
            temperature=self._temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=list(bias.items()),
        )

    def sample(self, logits: Floats, tokens: "array[int]") -> int:
        """The token that follows `tokens`, which are the prompt and the reply so far."""
        try:
            return self._native.sample(logits, tokens, self._prompt_length)
        except ValueError:
            raise ModelError(
                "No token has a finite logit: the weights are damaged, or logit_bias rules out every token."
            ) from None

    def draw(self, logits: Floats, tokens: "array[int]", draft: Sequence[int]) -> Draw | None:
        """For sampling these rows with those of other sequences. None if they must be sampled one by one."""
        return self._native, logits, tokens, self._prompt_length, draft

    def sureness(self, logits: Floats, tokens: "array[int]", drawn: int) -> float:
        """Roughly, the chance that logits near these give the same draw: its lead once the noise is in."""
        weights, index = dict(likeliest(logits, _RIVALS)), len(tokens) - self._prompt_length
        if self._temperature:
            for token in weights:  # times exp(temperature * Gumbel noise)
                weights[token] *= (-math.log(_native.uniform_noise(self._seed, index, token))) ** -min(
                    self._temperature, 2
                )
        return weights[drawn] / sum(weights.values()) if drawn in weights else 0.5

    def permitted(self, tokens: "array[int]", draft: Sequence[int]) -> int:
        """How many of the drafted tokens a grammar lets follow."""
        return len(draft)

    def forced(self, tokens: "array[int]") -> list[int]:
        """Those that must follow, whatever the logits."""
        return []

    def is_complete(self, tokens: "array[int]") -> bool:
        """Whether a grammar lets nothing more follow."""
        return False


def log_probabilities(logits: Floats, token: int, alternatives: int) -> tuple[float, dict[int, float]]:
    """Of one token and of the likeliest ones, under the model itself: no sampling option applies."""
    total = _native.log_sum_exp(logits)
    top = {other: float(logits[other]) - total for other in _native.top_tokens(logits, alternatives)}
    return float(logits[token]) - total, top


def likeliest(logits: Floats, count: int) -> list[tuple[int, float]]:
    """The top tokens, with their probabilities in a softmax over them alone."""
    return _native.likeliest(logits, count)


def confidence(logits: Floats) -> float:
    """The top probability among the ten highest logits, as llama.cpp's drafters have it."""
    return max((probability for _, probability in likeliest(logits, _RIVALS)), default=0.0)
