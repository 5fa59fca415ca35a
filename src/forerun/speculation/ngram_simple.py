"""Copies what followed the latest earlier occurrence of the last n tokens.

Prompt lookup (Saxena, 2023), with the rules of llama.cpp's `ngram-simple`.
"""

from array import array
from collections.abc import Sequence

from forerun.speculation.protocol import Drafter, DraftRequest


class NgramSimple(Drafter):
    def __init__(self, n: int = 12, m: int = 48) -> None:
        self._n = n
        self.default_length = m

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request.tokens)[: request.limit] if request.limit else [] for request in requests]

    def _continuation(self, tokens: "array[int]") -> list[int]:
        n, m, pending = self._n, self.default_length, len(tokens) - 1
        if pending <= n + m + 1:
            return []
        # Searching the bytes is far faster than any loop here; a hit must start on a token.
        size, text, key = tokens.itemsize, tokens.tobytes(), tokens[-n:].tobytes()
        found = text.rfind(key, size, (pending - 1) * size)
        while found > 0 and found % size:
            found = text.rfind(key, size, found + len(key) - 1)
        start = found // size + n
        count = min(m, pending - start)
        return tokens[start : start + count].tolist() if found > 0 and count >= n else []
