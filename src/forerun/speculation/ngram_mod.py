"""One hash table from long n-grams to the token that last followed, shared by all requests.

The rules are those of llama.cpp's `ngram-mod`. Collisions go unnoticed: the target rejects what they draft.
"""

import functools
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.speculation.ngram_map_k import ngram_slots
from forerun.speculation.protocol import Drafter, DraftRequest, Verification

_SLOTS = 1 << 22
_MULTIPLIER = 6364136223846793005 % _SLOTS
_EMPTY = -1
_INSERT_EVERY = 32
_POOR_ROUNDS = 5


@dataclass
class _Sequence:
    inserted: int  # the starts before this one
    poor_rounds: int = 0


class NgramMod(Drafter):
    def __init__(self, n: int, shortest: int, longest: int) -> None:
        self._n, self._shortest, self.default_length = n, shortest, longest
        self._sequences: dict[Hashable, _Sequence] = {}
        self._used = 0

    @functools.cached_property
    def _table(self) -> NDArray[np.int32]:
        return np.full(_SLOTS, _EMPTY, np.int32)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request)[: request.limit] if request.limit else [] for request in requests]

    def observe(self, verification: Verification) -> None:
        if verification.key not in self._sequences:
            if verification.start + verification.kept + 1 == len(verification.tokens) and len(
                verification.rows["logits"]
            ):
                self._begin(verification.key, verification.tokens[:-1])
        elif verification.drafted:
            sequence = self._sequences[verification.key]
            sequence.poor_rounds = sequence.poor_rounds + 1 if 4 * verification.accepted < verification.drafted else 0
            if sequence.poor_rounds == _POOR_ROUNDS:
                self._clear()
                self._sequences[verification.key] = _Sequence(0)

    def release(self, key: Hashable) -> None:
        self._sequences.pop(key, None)

    def _begin(self, key: Hashable, prompt: "array[int]") -> None:
        self._insert(prompt)
        self._sequences[key] = _Sequence(max(0, len(prompt) - self._n))
        if 4 * self._used > _SLOTS:
            self._clear()

    def _clear(self) -> None:
        self._table[:], self._used = _EMPTY, 0

    def _insert(self, tokens: "array[int]") -> None:
        """Every n-gram that has a successor."""
        slots = ngram_slots(tokens[:-1], self._n, _MULTIPLIER, _SLOTS)
        self._used += len(np.unique(slots[self._table[slots] == _EMPTY]))
        self._table[slots] = tokens[self._n :]

    def _continuation(self, request: DraftRequest) -> list[int]:
        n, pending = self._n, len(request.tokens) - 1
        if pending < n or not (sequence := self._sequences.get(request.key)):
            return []
        if sequence.inserted + _INSERT_EVERY < pending:
            self._insert(request.tokens[sequence.inserted : pending])
            sequence.inserted = pending - n
        window, oldest_weight = request.tokens[-n:].tolist(), pow(_MULTIPLIER, n - 1, _SLOTS)
        slot = int(ngram_slots(window, n, _MULTIPLIER, _SLOTS)[0])
        while len(window) - n < self.default_length:
            if (token := int(self._table[slot])) == _EMPTY:
                return window[n:] if len(window) - n >= self._shortest else []
            slot = ((slot - window[-n] * oldest_weight) * _MULTIPLIER + token) % _SLOTS
            window.append(token)
        return window[n:]
