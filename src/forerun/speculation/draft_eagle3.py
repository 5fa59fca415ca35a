"""An EAGLE-3 head drafts, from three of the target's layers (Li et al., arXiv:2503.01840)."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Shortlist
from forerun.checkpoint.types import Floats
from forerun.runner.runner import Runner
from forerun.speculation.head_drafter import HeadDrafter
from forerun.speculation.model_drafter import Round


class DraftEagle3(HeadDrafter):
    reads = ("fused_taps",)

    def __init__(
        self,
        layer: Runner,
        target_ids: NDArray[np.int64] | None,
        special_ids: Collection[int],
        vocab_size: int,
        size: float,
    ) -> None:
        """`target_ids` are those of the head's own vocabulary, if it has one."""
        super().__init__([layer], special_ids, vocab_size, size)
        self._target_ids = target_ids

    def shortlist(self, each: Round) -> Shortlist:
        return super().shortlist(each) if self._target_ids is None else Shortlist()

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        return [None if logits is None else self._by_target_id(logits) for logits in super().next_logits(rounds)]

    def _by_target_id(self, logits: Floats) -> Floats:
        if self._target_ids is None:
            return logits[: self._vocab_size]
        spread = np.full(self._vocab_size, -np.inf, np.float32)
        spread[self._target_ids] = logits
        return spread
