"""What the engine asks of a drafter. Whatever it proposes, the text stays that of plain decoding."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from forerun.sampling.sampler import Sampler


class DraftRequest(NamedTuple):
    key: Hashable  # the same in every round of one sequence
    tokens: "array[int]"  # the text so far, pending token included; it only grows, and must not be changed
    limit: int  # 0 while the target reads the prompt: a drafter may then read a chunk of it too
    p_min: float
    sampler: Sampler


class Drafter(Protocol):
    @property
    def default_length(self) -> int:
        """The longest draft when the user sets no limit."""

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """For each request, the tokens likely to follow: up to its limit, and possibly none."""

    def release(self, key: Hashable) -> None:
        """Drops any state kept for a sequence. The key may be one that it has never seen."""
