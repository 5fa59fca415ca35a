"""Copies what followed the latest earlier occurrence of the last n tokens.

Prompt lookup (Saxena, 2023), with the rules of llama.cpp's `ngram-simple`.
"""

from array import array
from collections.abc import Iterator, Sequence

from forerun.speculation.protocol import Drafter, DraftRequest


def occurrences(tokens: "array[int]", n: int, first: int, last: int) -> Iterator[int]:
    """The starts from `last` down to `first` at which the text has its last n tokens."""
    if last < first:
        return
    # Searching the bytes is far faster than any loop here; a hit must start on a token.
    size, text, key = tokens.itemsize, tokens[first : last + n].tobytes(), tokens[-n:].tobytes()
    found = text.rfind(key)
    while found >= 0:
        if found % size == 0:
            yield first + found // size
        found = text.rfind(key, 0, found + len(key) - 1)


class NgramSimple(Drafter):
    def __init__(self, n: int, m: int) -> None:
        self._n, self.default_length = n, m

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request.tokens)[: request.limit] if request.limit else [] for request in requests]

    def _continuation(self, tokens: "array[int]") -> list[int]:
        n, m, pending = self._n, self.default_length, len(tokens) - 1
        if pending <= n + m + 1 or not (match := next(occurrences(tokens, n, 1, pending - n - 1), 0)):
            return []
        count = min(m, pending - match - n)
        return tokens[match + n : match + n + count].tolist() if count >= n else []
