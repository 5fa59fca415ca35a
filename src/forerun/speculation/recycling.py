"""Token recycling (Luo et al., arXiv:2408.08696): what the target expected after a token, it will expect again.

Every verified row teaches the table, rejected ones too. We keep a fading sum of the target's
probabilities rather than only its latest, and key it by the last two tokens as well as by the last.
"""

from collections.abc import Sequence

from forerun.checkpoint.types import Floats
from forerun.sampling.sampler import likeliest

_TOP = 4  # of a row's tokens
_KEPT = 8  # for a key
_FADE = 0.9
_MAX_KEYS = 1 << 15


class Recycling:
    def __init__(self, order: int, doubt: float) -> None:
        """`doubt` is the weight of the tokens that have not been seen after a key."""
        self._order, self._doubt = order, doubt
        # Keys that are not used while one table fills up are dropped with the older one.
        self._newer: dict[tuple[int, ...], tuple[float, dict[int, float]]] = {}
        self._older = self._newer.copy()

    def learn(self, context: Sequence[int], probabilities: Sequence[tuple[int, float]]) -> None:
        key = tuple(context[-self._order :])
        total, weights = self._newer.get(key) or self._older.get(key) or (0.0, {})
        weights = {token: _FADE * weight for token, weight in weights.items()}
        for token, probability in probabilities:
            weights[token] = weights.get(token, 0) + probability
        ranked = sorted(weights, key=weights.__getitem__, reverse=True)[:_KEPT]
        self._newer[key] = (_FADE * total + 1, {token: weights[token] for token in ranked})
        if len(self._newer) == _MAX_KEYS:
            self._older, self._newer = self._newer, {}

    def predict(self, context: Sequence[int]) -> tuple[int, float]:
        """A token and a rough probability, or -1."""
        key = tuple(context[-self._order :])
        total, weights = self._newer.get(key) or self._older.get(key) or (0.0, {})
        token, weight = next(iter(weights.items()), (-1, 0.0))
        return token, weight / (total + self._doubt)


def expectations(logits: Floats) -> list[tuple[int, float]]:
    return likeliest(logits, _TOP)
