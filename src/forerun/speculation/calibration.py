"""Turns the rough guesses of several sources into one token and the probability that it is right.

A small multinomial logistic model, trained as the true tokens come. It starts by taking the surest
source at its word, and the others as a little support.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

Guesses: TypeAlias = Mapping[str, tuple[int, float]]  # a token and a rough probability, by source
_Features: TypeAlias = dict[tuple[str, str], float]

_PRIOR = {"leads": 0.0, "odds": 1.0, "supports": 0.3}
_RATE = 0.1


def _features(guesses: Guesses) -> dict[int, _Features]:
    by_token: dict[int, _Features] = {}
    for source, (token, rough) in sorted(guesses.items(), key=lambda item: -item[1][1]):
        odds = (rough + 0.002) / (1.01 - rough)
        if token in by_token:
            by_token[token][source, "supports"] = math.log1p(10 * odds) / 2
        else:
            by_token[token] = {(source, "leads"): 1.0, (source, "odds"): math.log(odds)}
    return by_token


class Calibration:
    def __init__(self) -> None:
        self._weights: _Features = {}

    def best(self, guesses: Guesses) -> tuple[int, float]:
        """-1 and 0 if there is no guess."""
        probabilities = self._probabilities(_features(guesses))
        token = max(probabilities, key=probabilities.__getitem__, default=-1)
        return token, probabilities.get(token, 0.0)

    def learn(self, guesses: Guesses, truth: int) -> None:
        by_token = _features(guesses)
        for token, probability in self._probabilities(by_token).items():
            features = by_token[token]
            step = _RATE * ((token == truth) - probability) / math.sqrt(sum(x * x for x in features.values()))
            for name, x in features.items():
                self._weights[name] = self._weights.get(name, _PRIOR[name[1]]) + step * x

    def _probabilities(self, by_token: dict[int, _Features]) -> dict[int, float]:
        odds = {}
        for token, features in by_token.items():
            score = 0.0
            for name, x in features.items():
                score += self._weights.get(name, _PRIOR[name[1]]) * x
            odds[token] = math.exp(min(score, 20))
        total = 1 + sum(odds.values())  # the 1 is for a token that nobody guessed
        return {token: value / total for token, value in odds.items()}
