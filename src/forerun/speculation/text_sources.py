"""The guesses that cost no weights: suffix matches in this text and in earlier replies, and recycled tokens.

Suffix matching follows SuffixDecoding (Oliaro et al., arXiv:2411.04975).
"""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from forerun import _native
from forerun.speculation.protocol import DraftRequest, Verification
from forerun.speculation.recycling import Recycling

_TEXT_TOKENS = 1 << 17
_REPLY_TOKENS = 1 << 19
_LEAD_IN = 4  # tokens of the prompt that are kept with a reply, so that its start can be matched


@dataclass
class _Sequence:
    tokens: "array[int]"
    prompt_length: int
    index: _native.SuffixIndex = field(default_factory=lambda: _native.SuffixIndex(_TEXT_TOKENS))
    indexed: int = 0


class TextSources:
    def __init__(self) -> None:
        self._sequences: dict[Hashable, _Sequence] = {}
        self._replies = _native.SuffixIndex(_REPLY_TOKENS)
        self._recycled = Recycling()

    def follow(self, request: DraftRequest) -> None:
        if not (sequence := self._sequences.get(request.key)):
            sequence = self._sequences[request.key] = _Sequence(request.tokens, request.prompt_length)
        sequence.index.append(request.tokens[sequence.indexed :])
        sequence.indexed = len(request.tokens)

    def guesses(self, key: Hashable, text: "array[int]") -> dict[str, tuple[int, float]]:
        """`text` is the one that was last followed, and a draft."""
        guesses = {
            "text": self._sequences[key].index.predict(text),
            "replies": self._replies.predict(text),
            "recycled": self._recycled.predict(text[-1]),
        }
        return {source: guess for source, guess in guesses.items() if guess[0] >= 0}

    def observe(self, verification: Verification) -> None:
        for token, row in zip(reversed(verification.fed), reversed(verification.rows["logits"]), strict=False):
            self._recycled.learn(token, row)

    def release(self, key: Hashable) -> None:
        if sequence := self._sequences.pop(key, None):
            self._replies.append(sequence.tokens[max(0, sequence.prompt_length - _LEAD_IN) :] + array("i", [-1]))
