"""What the engine asks of a drafter. Whatever it proposes, the text stays that of plain decoding."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from forerun.cache.manager import SequenceCache
from forerun.cache.scope import Scope
from forerun.checkpoint.types import Floats
from forerun.sampling.sampler import Sampler


class DraftRequest(NamedTuple):
    key: Hashable  # the same in every round of one sequence
    tokens: "array[int]"  # the text so far; it only grows, and must not be changed
    prompt_length: int
    limit: int  # 0 if no draft is wanted, as while the target reads the prompt
    room: int  # tokens that the reply may still have
    p_min: float
    sampler: Sampler  # sample(logits, tokens) draws as the target will, with the same noise
    n_min: int = 0  # a shorter draft is discarded
    batch_sequences: int = 1  # in this pass
    batch_rows: int = 1  # likewise, before any draft
    scope: Scope = Scope()  # which other requests may be served by what is learnt from this one
    cache: SequenceCache | None = None  # the target's, for our own drafters that attend to it


class Verification(NamedTuple):
    """What one pass did for one sequence."""

    key: Hashable
    tokens: "array[int]"  # the text after the pass
    start: int  # the position of the first token that it fed
    fed: Sequence[int]  # draft included
    kept: int  # how many of those were right
    drafted: int  # how many of those this drafter proposed
    rows: Mapping[str, Floats]  # "logits" for the last of those, and for all of them what the drafter reads
    prompt_length: int = 0
    scope: Scope = Scope()

    @property
    def accepted(self) -> int:
        return max(0, self.drafted - (len(self.fed) - self.kept))

    def kept_rows(self, output: str) -> Floats:
        """Without those of rejected tokens."""
        rows = self.rows[output]
        return rows[: max(0, len(rows) - (len(self.fed) - self.kept))]


class Drafter(ABC):
    """Calls come from one thread at a time. Only draft() has to be written."""

    default_length: int = 3  # the longest draft when the user sets no limit
    reads: tuple[str, ...] = ()  # the target's outputs that observe() needs, such as "hidden"
    reads_last: tuple[str, ...] = ()  # likewise, but only for the rows that have logits

    @abstractmethod
    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int]]:
        """For each request, the tokens likely to follow: up to its limit, and possibly none."""

    def observe(self, verification: Verification) -> None:  # noqa: B027
        """Follows each pass over a sequence, whoever drafted for it."""

    def release(self, key: Hashable) -> None:  # noqa: B027
        """Drops any state kept for a sequence that ended or was preempted. The key may be new to it."""
