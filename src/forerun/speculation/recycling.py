"""Token recycling (Luo et al., arXiv:2408.08696): what the target expected after a token, it will expect again.

Every verified row teaches the table, rejected ones too. We keep a fading sum of the target's
probabilities, rather than only its latest ones.
"""

from collections import Counter

from forerun.checkpoint.types import Floats
from forerun.sampling.sampler import likeliest

_TOP = 4  # of a row's tokens
_KEPT = 8  # for each token of the vocabulary, which bounds the table
_FADE = 0.98
_DOUBT = 4  # the weight of all that has not been seen after a token
_BLIND_CHANCE = 0.08  # of the commonest token, after one that is new


class Recycling:
    def __init__(self) -> None:
        self._table: dict[int, tuple[float, dict[int, float]]] = {}  # rows seen, and weights from the highest
        self._favourites: Counter[int] = Counter()
        self._commonest = -1

    def learn(self, token: int, logits: Floats) -> None:
        seen, weights = self._table.get(token, (0.0, {}))
        weights = {follower: _FADE * weight for follower, weight in weights.items()}
        for follower, probability in (expected := likeliest(logits, _TOP)):
            weights[follower] = weights.get(follower, 0) + probability
        ranked = sorted(weights, key=weights.__getitem__, reverse=True)[:_KEPT]
        self._table[token] = (_FADE * seen + 1, {follower: weights[follower] for follower in ranked})
        for favourite, _ in expected[:1]:
            self._favourites[favourite] += 1
            self._commonest = max(self._commonest, favourite, key=self._favourites.__getitem__)

    def predict(self, token: int) -> tuple[int, float]:
        """The next token and a rough probability; -1 until it has learnt anything."""
        seen, weights = self._table.get(token, (0.0, {}))
        if not weights:
            return self._commonest, _BLIND_CHANCE
        follower, weight = next(iter(weights.items()))
        return follower, weight / (seen + _DOUBT)
