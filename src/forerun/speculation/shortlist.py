"""The part of the vocabulary that a drafter scores, chosen for each sequence.

The output matrix is most of what a draft step reads. FR-Spec (Zhao et al., arXiv:2502.14856) keeps its commonest
rows, which suits one language. But a row of the target's logits rates the whole vocabulary, and what it finds
likelier than usual is the text's language and subject. So panels of neighbouring tokens are ranked by those odds.
"""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.ops import PANEL_TOKENS, Shortlist
from forerun.backends.recorder import Recording
from forerun.checkpoint.types import Floats

_MOST_SCORED = 32768  # as in FR-Spec, where it is a quarter of the vocabulary
_FEWEST_SCORED = 8192
_OUTPUT_SHARE = 1.5  # times the rest of a step: a smaller matrix has little left to save
# BPE numbers its tokens roughly by how common they are, so a panel starts with odds by Zipf's law.
_PRIOR_ODDS, _PRIOR_OFFSET = 1e5, 200
_IN_THE_TEXT = 1e12  # above what any rows of logits add up to
_DECAY = 0.998  # for each row, so that a long chat can change its language
_MOST_SPECIAL = 512  # some vocabularies reserve thousands


def scored_tokens(network: Recording, vocab_size: int) -> int:
    """How many are worth their rows of this network's output matrix."""
    rest = network.step_bytes(0)
    balanced = int(_OUTPUT_SHARE * rest / max(1, network.step_bytes(1) - rest))
    return min(max(_FEWEST_SCORED, balanced), _MOST_SCORED, max(_MOST_SCORED // 2, vocab_size // 3))


def panels_for(vocab_size: int) -> int:
    return -(-vocab_size // PANEL_TOKENS)


def shortlist_of(tokens: NDArray[np.int64], vocab_size: int) -> Shortlist:
    listed = np.zeros(panels_for(vocab_size), np.uint8)
    listed[tokens // PANEL_TOKENS] = 1
    return listed.tobytes()


class Vocabulary:
    """The target's, and how much of it a drafter scores."""

    def __init__(self, size: int, special_ids: Iterable[int], scored: int) -> None:
        self.size, self.scored = size, scored
        self.prior = _PRIOR_ODDS / (np.arange(panels_for(size), dtype=np.float32) + _PRIOR_OFFSET)
        special = [token for token in special_ids if token < size][:_MOST_SPECIAL]
        self.prior[np.array(special, int) // PANEL_TOKENS] = np.inf


class TrimmedVocabulary:
    """Of one sequence."""

    def __init__(self, whole: Vocabulary) -> None:
        self._whole = whole
        self._odds = np.zeros_like(whole.prior)
        self._read = 0
        self._shortlist: Shortlist = b""

    def learn(self, rows: Sequence[Floats] | Floats) -> None:
        """From the target's logits."""
        for logits in rows:
            self._odds *= _DECAY
            _native.add_panel_odds(logits, self._odds)

    def for_text(self, tokens: "array[int]") -> Shortlist:
        """The text may only grow from call to call."""
        left_out = len(self._odds) - self._whole.scored // PANEL_TOKENS
        if len(tokens) > self._read and left_out > 0:
            self._odds[np.array(tokens[self._read :]) // PANEL_TOKENS] += _IN_THE_TEXT
            self._read = len(tokens)
            best = np.argpartition(self._odds + self._whole.prior, left_out)[left_out:]
            self._shortlist = shortlist_of(best * PANEL_TOKENS, self._whole.size)
        return self._shortlist
