"""Text to token ids, and token ids to bytes."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import tokenizers
from tokenizers import normalizers
from tokenizers.pre_tokenizers import Metaspace

from forerun.errors import ArgumentError, ContextLengthError, ModelError

SPACE_MARK = "\u2581"  # SentencePiece's space
_LONG_TEXT, _ONE_LONG_TEXT = 1 << 16, threading.Lock()
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


@dataclass
class Tokenizer:
    core: tokenizers.Tokenizer
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like, as templates use them
    add_bos: bool = False
    add_eos: bool = False
    end_ids: frozenset[int] = frozenset()  # any of these ends a reply
    chat_template: str | None = None
    tool_template: str | None = None  # takes its place when a request has tools
    missing: str | None = None  # why there is no vocabulary; token ids still work

    def __post_init__(self) -> None:
        self.core.no_truncation()
        self.core.no_padding()
        self.added: dict[int, tokenizers.AddedToken] = self.core.get_added_tokens_decoder()
        decoder = self.core.decoder.__getstate__().decode() if self.core.decoder else ""
        self.byte_level = '"ByteLevel"' in decoder
        # Such a tokenizer puts a space before the first word, and takes it off again when decoding.
        self.pads_first_word = '"Strip"' in decoder or ('"Metaspace"' in decoder and '"never"' not in decoder)

    def named_id(self, name: str) -> int | None:
        token: int | None = self.core.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None
        return token

    def encode(self, text: str, *, add_special: bool = True, literal: bool = False) -> list[int]:
        """`add_special` adds the BOS or EOS that the model expects; `literal` reads markers as text."""
        ids = self._ids(self._literal_core(starts_text=True) if literal else self.core, text)
        bos, eos = self.named_id("bos_token"), self.named_id("eos_token")
        if add_special and self.add_bos and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
        if add_special and self.add_eos and eos is not None:
            ids.append(eos)
        return ids

    def encode_each(self, texts: Sequence[str], *, literal: bool = False) -> list[list[int]]:
        """With no BOS or EOS. The texts must be valid Unicode. Other threads run meanwhile."""
        if self.missing:
            raise ModelError(self.missing)
        core = self._literal_core(starts_text=True) if literal else self.core
        return [each.ids for each in core.encode_batch_fast(list(texts), add_special_tokens=False)]

    def refuse_beyond(self, text: str, ctx_size: int) -> None:
        """Stops early at a text that is far too long, which could take seconds and gigabytes to read whole."""
        if len(text) > max(_LONG_TEXT, 4 * ctx_size):
            pieces = (text[start : start + _LONG_TEXT // 2] for start in range(0, len(text), _LONG_TEXT // 2))
            if any(count > 2 * ctx_size + 64 for count in accumulate(len(self._ids(self.core, p)) for p in pieces)):
                raise ContextLengthError(
                    f"The prompt has over {2 * ctx_size:,} tokens, but the context holds {ctx_size:,}. "
                    "Shorten it, or raise ctx_size (-c).",
                    2 * ctx_size,
                    ctx_size,
                )

    def encode_after_marker(self, text: str) -> list[int]:
        """Literal text that follows an added token."""
        return self._ids(self._literal_core(starts_text=False), text)

    def encode_inside(self, text: str) -> list[int]:
        """Literal text in the middle of other text, so with no space put before it."""
        core = self._literal_core(starts_text=False)
        if isinstance(splitter := core.pre_tokenizer, Metaspace):
            core.pre_tokenizer = Metaspace(splitter.replacement, "never", splitter.split)
        if isinstance(sequence := core.normalizer, normalizers.Sequence):
            steps = (sequence[index] for index in range(len(sequence)))
            core.normalizer = normalizers.Sequence([s for s in steps if not isinstance(s, normalizers.Prepend)])
        return self._ids(core, text)

    def token_bytes(self, token: int) -> bytes:
        """Empty for control tokens, and for the padding rows after the vocabulary."""
        if added := self.added.get(token):
            text: str = added.content
            return b"" if added.special else (text if self.byte_level else text.replace(SPACE_MARK, " ")).encode()
        spelling: str = self.core.id_to_token(token) or ""
        if self.byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in spelling)
        if match := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        return spelling.replace(SPACE_MARK, " ").encode()

    def written_bytes(self, token: int) -> bytes:
        """As a prompt has it, control tokens too."""
        return str(added.content).encode() if (added := self.added.get(token)) else self.token_bytes(token)

    def written(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.written_bytes, ids)).decode(errors="replace")

    def spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.core.get_vocab().items()}

    def _ids(self, core: tokenizers.Tokenizer, text: str) -> list[int]:
        if self.missing:
            raise ModelError(self.missing)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(
                f"The text is not valid Unicode after {text[: error.start][-20:]!r}. Use UTF-8."
            ) from None
        if len(text) < _LONG_TEXT:
            return list(core.encode(text, add_special_tokens=False).ids)
        with _ONE_LONG_TEXT:  # it takes a hundred times its size in memory
            return list(core.encode_batch_fast([text], add_special_tokens=False)[0].ids)  # lets other threads run

    def _literal_core(self, *, starts_text: bool) -> tokenizers.Tokenizer:
        """Shares the vocabulary, and has no added tokens."""
        core, splitter = tokenizers.Tokenizer(self.core.model), self.core.pre_tokenizer
        if isinstance(splitter, Metaspace) and splitter.prepend_scheme == "first" and not starts_text:
            splitter = Metaspace(splitter.replacement, "never", splitter.split)
        core.normalizer, core.pre_tokenizer = self.core.normalizer, splitter
        return core


def missing_tokenizer(why: str) -> Tokenizer:
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), missing=why)
