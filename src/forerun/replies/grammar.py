"""Compiles grammars for a model's vocabulary, with llguidance."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.errors import ArgumentError, ModelError
from forerun.text.markers import any_of
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CONTROL = b"\xff"  # starts a token that llguidance never takes for text
_KEPT_GRAMMARS = 32


class Vocabulary:
    """What llguidance asks of a tokenizer. The control tokens among `markers` count as the text that they spell."""

    def __init__(self, tokenizer: Tokenizer, size: int, markers: Collection[int]) -> None:
        if tokenizer.missing:
            raise ModelError(tokenizer.missing)
        self._tokenizer, self._markers = tokenizer, set(markers)
        self._marker_ids = {tokenizer.added[token].content: token for token in markers}
        self._at_markers = any_of(self._marker_ids)
        self.end_ids = sorted(tokenizer.end_ids) or [size]  # it needs one, if only beyond the model's
        self.eos_token_id, self.bos_token_id = self.end_ids[0], None
        texts = (b"" if token in self.end_ids else self.spell(token) for token in range(size + 1))
        self.tokens = [text or b"%b<%d>" % (_CONTROL, token) for token, text in enumerate(texts)]
        self._byte_ids = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def spell(self, token: int) -> bytes:
        return self._tokenizer.written_bytes(token) if token in self._markers else self._tokenizer.token_bytes(token)

    def __call__(self, data: bytes) -> list[int]:
        """The tokens that the model would choose for text which a grammar forces."""
        ids: list[int] = []
        for part in filter(None, self._at_markers.split(data.decode())):
            own = [self._marker_ids[part]] if part in self._marker_ids else self._tokenizer.encode_inside(part)
            if b"".join(self.tokens[token] for token in own) != part.encode():  # a normaliser has changed it
                own = [self._byte_ids[byte] for byte in part.encode() if byte in self._byte_ids]
            ids += own
        return ids


@dataclass(frozen=True)
class Grammar:
    start: "LLMatcher"  # is only ever copied
    vocabulary: Vocabulary


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

        tokens = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.end_ids)
        limits = LLParserLimits(verbose_errors=False)  # those would quote the reply

        @functools.lru_cache(_KEPT_GRAMMARS)
        def compiled(lark: str) -> Grammar:
            if (matcher := LLMatcher(tokens, lark, log_level=0, limits=limits)).is_error():
                reason = " ".join(line.strip() for line in matcher.get_error().splitlines() if " | " not in line)
                raise ArgumentError(f"The schema, regex or tools cannot be enforced: {reason:.400}")
            return Grammar(matcher, vocabulary)

        self.compiled = compiled
