"""What the engine asks of a drafter. Whatever it proposes, the text stays that of plain decoding."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from forerun.checkpoint.types import Floats
from forerun.sampling.sampler import Sampler


class DraftRequest(NamedTuple):
    key: Hashable  # the same in every round of one sequence
    tokens: "array[int]"  # the text so far, pending token included; it only grows, and must not be changed
    limit: int  # 0 while the target reads the prompt: a drafter may then read a chunk of it too
    p_min: float
    sampler: Sampler


class Drafter(ABC):
    default_length: int  # the longest draft when the user sets no limit
    reads: tuple[str, ...] = ()  # the target's outputs that observe() needs

    @abstractmethod
    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """For each request, the tokens likely to follow: up to its limit, and possibly none."""

    def observe(self, key: Hashable, start: int, rows: Mapping[str, Floats]) -> None:  # noqa: B027
        """Takes the target's outputs for the tokens that a pass has confirmed, from position `start` on."""

    def release(self, key: Hashable) -> None:  # noqa: B027
        """Drops any state kept for a sequence. The key may be one that it has never seen."""
