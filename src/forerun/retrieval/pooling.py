"""A request that reads one text, and pools the states of its tokens into a vector."""

from collections.abc import Callable, Sequence

import numpy as np

from forerun.cache.manager import SequenceCache
from forerun.checkpoint.pipeline import Pooling
from forerun.checkpoint.types import Floats
from forerun.engine.prefill import PrefillRequest

_POOLERS: dict[Pooling, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0].copy(),
    "lasttoken": lambda rows: rows[-1].copy(),
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / np.float32(len(rows) ** 0.5),
}


class Pooled(PrefillRequest):
    """`skipped` is how many of the first tokens are left out of the pooling."""

    output = "hidden"
    cached = False  # an index's documents are read once, and would push everything else out

    def __init__(self, ids: Sequence[int], cache: SequenceCache, pooling: Pooling, skipped: int = 0) -> None:
        super().__init__((), [ids], cache)
        self._pool = _POOLERS[pooling]
        self._first_wanted = len(ids) - 1 if pooling == "lasttoken" else min(skipped, len(ids) - 1)
        self._states: Floats | None = None

    def reusable(self) -> int:
        return self._first_wanted

    def wanted_rows(self, fed: int) -> int:
        return max(0, min(fed, self.cache.length + fed - self._first_wanted))

    def take(self, rows: Floats, end: int) -> Floats | None:
        """All rows are pooled at once, so the sum has one order however the text was cut."""
        if not len(rows):
            return None
        states = self._states
        if states is None:
            states = np.empty((self.length - self._first_wanted, rows.shape[1]), np.float32)
        stop = end - self._first_wanted
        states[stop - len(rows) : stop] = rows
        self._states = states if end < self.length else None
        return self._pool(states) if end == self.length else None
