"""What drafters with weights share: they draft token by token, for all their requests at once.

They sample with each request's own sampler and noise, so at any temperature they tend to draw the
very token that the target will.
"""

from abc import abstractmethod
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Shortlist
from forerun.checkpoint.types import Floats
from forerun.errors import ForerunError
from forerun.sampling.sampler import confidence
from forerun.speculation.protocol import Drafter, DraftRequest, Verification
from forerun.speculation.shortlist import TrimmedVocabulary, Vocabulary

SHORT_BACKLOG = 40  # rows that a draft step takes along: more than any one round of auto can add


@dataclass(eq=False)
class Round:
    """One request's draft, while it grows."""

    request: DraftRequest
    text: "array[int]"  # with the draft so far
    trimmed: bool  # whether to score only part of the vocabulary
    block: int = 0  # how many tokens a pass is to propose, if it can propose several
    confidence: float | None = None  # that its next token is right, if the drafter says so itself

    @property
    def depth(self) -> int:
        return len(self.text) - len(self.request.tokens)

    @property
    def draft(self) -> list[int]:
        return self.text[len(self.request.tokens) :].tolist()

    def draw(self, logits: Floats | None) -> int | None:
        """None if the drafter is too unsure, or broken: that must not fail a request that the target can serve."""
        if logits is None:
            return None
        p_min = self.request.p_min
        if p_min and (confidence(logits) if self.confidence is None else self.confidence) < p_min:
            return None
        try:
            return self.request.sampler.sample(logits, self.text)
        except ForerunError:
            return None


class ModelDrafter(Drafter):
    trims = False  # when it is chosen by name
    reading_share = 1.0  # of its weights, that rows need which draft nothing
    window: int | None = None  # under a KV budget, the most rows that its own cache may hold
    block_size = 1  # the most tokens that one pass proposes

    def __init__(self, vocabulary: Vocabulary, size: float, target_ids: NDArray[np.int64] | None = None) -> None:
        """`target_ids` are those of the drafter's own vocabulary, if it has one."""
        self.size = size  # the weights that a step reads, as a share of the target's
        self._vocabulary, self._target_ids = vocabulary, target_ids
        self._trimmed: dict[Hashable, TrimmedVocabulary] = {}

    @abstractmethod
    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        """For the token after each text, by the target's ids; None where it can draft no further."""

    def finish(self, rounds: Sequence[Round]) -> None:
        """Ends a round, with or without steps, and may read a chunk of what it has fallen behind on."""

    def backlog(self, request: DraftRequest) -> int:
        """The tokens that it would have to read first."""
        return 0

    def has_block(self, each: Round) -> bool:
        """Whether the pass for its next logits has been made already."""
        return False

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        rounds = growing = [Round(request, request.tokens[:], self.trims, request.limit) for request in requests]
        while growing := [each for each in growing if each.depth < each.request.limit]:
            drawn = [(each, each.draw(logits)) for each, logits in zip(growing, self.next_logits(growing), strict=True)]
            growing = []
            for each, token in drawn:
                if token is not None:
                    each.text.append(token)
                    growing.append(each)
        self.finish(rounds)
        return [each.draft for each in rounds]

    def observe(self, verification: Verification) -> None:
        if self._target_ids is None:
            self._trimmed_for(verification.key).learn(verification.kept_rows("logits"))

    def release(self, key: Hashable) -> None:
        self._trimmed.pop(key, None)

    def shortlist(self, each: Round) -> Shortlist:
        if not each.trimmed or self._target_ids is not None:
            return b""
        return self._trimmed_for(each.request.key).for_text(each.request.tokens)

    def _trimmed_for(self, key: Hashable) -> TrimmedVocabulary:
        if key not in self._trimmed:
            self._trimmed[key] = TrimmedVocabulary(self._vocabulary)
        return self._trimmed[key]

    def _by_target_id(self, logits: Floats) -> Floats:
        if self._target_ids is None:
            return logits[: self._vocabulary.size]
        return self._spread(logits, self._target_ids)

    def _spread(self, logits: Floats, tokens: NDArray[np.int64]) -> Floats:
        """A whole row, in which only these tokens can be drawn."""
        row = np.full(self._vocabulary.size, -np.inf, np.float32)
        row[tokens] = logits
        return row
