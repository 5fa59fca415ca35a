"""The part of the vocabulary that a drafter scores (FR-Spec: Zhao et al., arXiv:2502.14856).

The output matrix is most of what a draft step reads. BPE numbers its tokens roughly by how common
they are, so the first ones, the control tokens and the text's own cover nearly all that comes next.
"""

from array import array
from collections.abc import Iterable

from forerun.backends.ops import Shortlist

_MOST_COMMON, _FEWEST_COMMON = 32768, 16384
_RUN = 32  # kernels compute a token's neighbours along with it
_MAX_RUNS = 512


def common_tokens(vocab_size: int) -> int:
    return max(_FEWEST_COMMON, min(_MOST_COMMON, vocab_size // 3))


class TrimmedVocabulary:
    def __init__(self, special_ids: Iterable[int], vocab_size: int) -> None:
        self._common = common = common_tokens(vocab_size)
        self._special = list({token // _RUN: token for token in special_ids if token >= common}.values())[:_MAX_RUNS]
        self._recent: dict[int, None] = {}  # in the order of their last use
        self._read = 0

    def for_text(self, tokens: "array[int]") -> Shortlist:
        """The text may only grow from call to call."""
        for token in tokens[self._read :]:
            if token >= self._common:
                self._recent.pop(token, None)
                self._recent[token] = None
                if len(self._recent) > _MAX_RUNS:
                    del self._recent[next(iter(self._recent))]
        self._read = len(tokens)
        return Shortlist(self._common, [*self._special, *self._recent])
