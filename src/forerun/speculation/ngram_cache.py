"""Drafts from counts of short n-grams: in this process's texts, in earlier runs', and in a corpus.

The rules and the files are those of llama.cpp's `ngram-cache`.
"""

import warnings
import weakref
from array import array
from collections.abc import Hashable, Sequence
from pathlib import Path

from forerun.errors import ArgumentError, ForerunWarning
from forerun.speculation.ngram_table import LONGEST, Table, add_counts, read_table, write_table
from forerun.speculation.protocol import Drafter, DraftRequest

# For n from 1 to 4: the least total count, and the least share of it in percent.
_CONTEXT_RULES = ((2, 66), (2, 50), (1, 50), (1, 50))
_DYNAMIC_RULES = ((4, 75), (3, 66), (2, 66), (2, 66))
_STATIC_N, _STATIC_RULE = 2, (2, 50)
_STATIC_WEIGHT = 100
_MAX_CONTEXT_NGRAMS = 1 << 18
_MAX_DYNAMIC_NGRAMS = 1 << 21  # beyond these, a file takes more counts only for the n-grams that it has


def _passes(counts: dict[int, int], token: int, rule: tuple[int, int]) -> bool:
    total = sum(counts.values())
    return total >= rule[0] and 100 * counts[token] >= rule[1] * total


def _save(path: Path | None, context: Table, vocab_size: int) -> None:
    """Adds the counts to the file as it is now, which another process may have written meanwhile."""
    if path and context:
        try:
            table = read_table(path, vocab_size) if path.exists() else {}
            for ngram, counts in context.items():
                if ngram in table or len(table) < _MAX_DYNAMIC_NGRAMS:
                    add_counts(table, ngram, counts)
            write_table(path, table)
        except ArgumentError as error:
            warnings.warn(f"The new n-gram counts were not saved. {error}", ForerunWarning, stacklevel=2)
    context.clear()


class NgramCache(Drafter):
    default_length = 8

    def __init__(self, static: Path | None, dynamic: Path | None, vocab_size: int) -> None:
        if dynamic and not dynamic.parent.is_dir():
            raise ArgumentError(f"The folder of the n-gram table {dynamic} does not exist. Create it first.")
        if static and dynamic and static.resolve() == dynamic.resolve():
            raise ArgumentError(f"{static} is named as both tables, and the dynamic one is rewritten. Name two files.")
        self._static = read_table(static, vocab_size) if static else {}
        self._dynamic = read_table(dynamic, vocab_size) if dynamic and dynamic.exists() else {}
        self._context: Table = {}
        self._counted: dict[Hashable, tuple[array[int], int]] = {}  # each text, and how much of it
        self._saving = (dynamic and dynamic.resolve(), self._context, vocab_size)
        weakref.finalize(self, _save, *self._saving)  # at exit too

    def __deepcopy__(self, memo: object) -> "NgramCache":
        """A copy starts from the same files, and never writes to them."""
        twin = NgramCache(None, None, 0)
        twin._static, twin._dynamic = self._static, self._dynamic
        return twin

    @property
    def has_tables(self) -> bool:
        return bool(self._static or self._dynamic)

    def save(self) -> None:
        _save(*self._saving)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request) if request.limit else [] for request in requests]

    def release(self, key: Hashable) -> None:
        if key in self._counted:
            self._count(key, self._counted[key][0])
            del self._counted[key]

    def _count(self, key: Hashable, tokens: "array[int]") -> None:
        for position in range(self._counted.get(key, (tokens, 0))[1], len(tokens)):
            if len(self._context) >= _MAX_CONTEXT_NGRAMS:
                self.save()
            for n in range(1, min(LONGEST, position) + 1):
                counts = self._context.setdefault(tuple(tokens[position - n : position]), {})
                counts[tokens[position]] = counts.get(tokens[position], 0) + 1
        self._counted[key] = (tokens, len(tokens))

    def _continuation(self, request: DraftRequest) -> list[int]:
        self._count(request.key, request.tokens)
        window = tuple(request.tokens[-LONGEST:])
        draft: list[int] = []
        while len(draft) < min(request.limit, self.default_length) and (token := self._next(window)) is not None:
            draft.append(token)
            window = (*window[1 - LONGEST :], token)
        return draft

    def _next(self, window: tuple[int, ...]) -> int | None:
        static = self._static.get(window[-_STATIC_N:], {})
        for table, rules in ((self._context, _CONTEXT_RULES), (self._dynamic, _DYNAMIC_RULES)):
            for n in range(len(window), 0, -1):
                if counts := table.get(window[-n:]):
                    scores = {t: count * (_STATIC_WEIGHT * static.get(t, 0) or 1) for t, count in counts.items()}
                    if _passes(counts, token := max(scores, key=scores.__getitem__), rules[n - 1]):
                        return token
        commonest = max(static, key=static.__getitem__, default=None)
        return commonest if commonest is not None and _passes(static, commonest, _STATIC_RULE) else None
