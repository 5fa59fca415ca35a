"""Turns the candidates of several sources into one token and the probability that it is right.

A multinomial logistic model with one weight for each source, trained as the true tokens come. Every source
that names a token adds to its score, so a token that several think possible can beat the favourite of each.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

NO_TOKEN = -1
MODEL_SOURCES = {"model": 0.9, "confidence": 0.2}  # with their first weights

Candidates: TypeAlias = Sequence[tuple[int, float]]  # tokens, each with a rough chance
Guesses: TypeAlias = Mapping[str, Candidates]  # by source


class Guess(NamedTuple):
    token: int
    chance: float


# Rounded from fits on replies of SmolLM2 and Granite. They name sources and no tokens, so they suit any vocabulary.
_PRIOR = {"bias": -3.3, "text": 1.0, "replies": 0.5, "recycled": 0.4, "runners-up": 0.3, "lookahead": 0.4}
_PRIOR_WITH_MODEL = _PRIOR | MODEL_SOURCES | {"text": 0.5, "replies": 0.3, "recycled": 0.2, "lookahead": 0.2}
_RATE = 0.1  # the most that one token moves a weight; ten or so can correct a prior that is far off
_MEMORY = 0.999  # gradients fade in some 1,000 tokens, so the steps stay large enough to follow the text
_ODDS_SCALE = 50  # evidence grows with the odds up to about 1 in 50, and with their logarithm beyond
_CEILING = 1.01  # keeps the odds of a chance of 1 finite


class AcceptanceModel:
    def __init__(self, with_model: bool) -> None:
        self._weights = dict(_PRIOR_WITH_MODEL if with_model else _PRIOR)
        self._squares = dict.fromkeys(self._weights, 0.0)  # of past gradients

    def ranked(self, guesses: Guesses) -> Iterator[Guess]:
        """From the likeliest. Each chance is for the case that those before it are ruled out."""
        odds, total = self._odds(guesses)
        for token in sorted(odds, key=odds.__getitem__, reverse=True):
            yield Guess(token, odds[token] / total)
            total -= odds[token]

    def learn(self, guesses: Guesses, truth: int) -> None:
        """One step of AdaGrad on the log-loss."""
        odds, total = self._odds(guesses)
        gradients = {"bias": 1 / total - (truth not in odds)}
        for source, candidates in guesses.items():
            gradients[source] = sum(
                ((token == truth) - odds[token] / total) * math.log(_evidence(chance)) for token, chance in candidates
            )
        for name, gradient in gradients.items():
            self._squares[name] = _MEMORY * self._squares[name] + gradient**2
            self._weights[name] += _RATE * gradient / math.sqrt(1 + self._squares[name])

    def _odds(self, guesses: Guesses) -> tuple[dict[int, float], float]:
        """Each token's, against one that nobody named; and the sum of them all."""
        odds: dict[int, float] = {}
        base = math.exp(self._weights["bias"])
        for source, candidates in guesses.items():
            weight = self._weights[source]
            for token, chance in candidates:
                odds[token] = odds.get(token, base) * _evidence(chance) ** weight
        return odds, 1 + sum(odds.values())


def _evidence(chance: float) -> float:
    return 1 + _ODDS_SCALE * chance / (_CEILING - chance)
