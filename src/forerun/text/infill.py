"""Prompts that have a model fill in the middle of a text (Bavarian et al., arXiv:2207.14255)."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.text.tokenizer import SPACE_MARK, Tokenizer

# Before the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    (f"{SPACE_MARK}<PRE>", f"{SPACE_MARK}<SUF>", f"{SPACE_MARK}<MID>"),
)
_ENDINGS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "<|end_of_text|>", f"{SPACE_MARK}<EOT>")
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"  # as in Qwen2.5-Coder, arXiv:2409.12186
_SNIPPET = "\n\n--- snippet ---\n\n"  # llama.cpp's, for the other models
_MOST_CHARACTERS_FOR_A_TOKEN = 16


class OtherFile(NamedTuple):
    name: str
    text: str


def _known(tokenizer: Tokenizer, spellings: Sequence[str]) -> list[int]:
    return [token for token in map(tokenizer.core.token_to_id, spellings) if token is not None]


def infill_markers(tokenizer: Tokenizer) -> list[int] | None:
    found = (_known(tokenizer, markers) for markers in _SPELLINGS)
    return next((tokens for tokens in found if len(tokens) == 3), None)


def infill_ends(tokenizer: Tokenizer) -> list[int]:
    """Beside those that end a turn. A model that has finished the middle may begin another file."""
    return [*(infill_markers(tokenizer) or ()), *_known(tokenizer, (*_ENDINGS, _REPOSITORY, _FILE))]


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str, others: Sequence[OtherFile], room: int) -> list[int]:
    """As llama-server writes it. Of the other files, it has as many of the last as fit in `room` tokens."""
    markers = infill_markers(tokenizer)
    assert markers
    encode, bos = tokenizer.encode_after_marker, tokenizer.named_id("bos_token")
    repository, file = map(tokenizer.core.token_to_id, (_REPOSITORY, _FILE))
    start = [bos] if tokenizer.add_bos and bos is not None else []
    ids = [markers[0], *encode(prefix), markers[1], *encode(suffix), markers[2]]
    if others and repository is not None and file is not None:
        start += [repository, *encode("myproject\n")]
        ids[:0] = [file, *encode("filename\n")]
    for name, text in reversed(others):
        if len(name) + len(text) > _MOST_CHARACTERS_FOR_A_TOKEN * room:  # not worth tokenising
            break
        heading = encode(_SNIPPET) if file is None else [file, *encode(f"{name}\n")]
        more = heading + encode(text)
        if len(start) + len(more) + len(ids) > room:
            break
        ids[:0] = more
    return start + ids
