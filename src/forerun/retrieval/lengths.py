"""Fits texts to a model's length, without reading more of a huge one than that takes."""

from collections.abc import Sequence

from forerun.errors import ContextLengthError
from forerun.text.messages import mended
from forerun.text.tokenizer import Tokenizer

_CHARACTERS_FOR_A_TOKEN = 8  # at first; more are read if they give too few tokens
_UNSURE_TOKENS = 128  # the last ones before a cut, which may be in the middle of a word
_TEXTS_AT_ONCE = 64


def leading_ids(tokenizer: Tokenizer, texts: Sequence[str], limit: int, *, literal: bool = False) -> list[list[int]]:
    """For each text, all of its ids, or else more than `limit` of which the first `limit` are right."""
    found: dict[int, list[int]] = {}
    enough = limit + _UNSURE_TOKENS
    size = _CHARACTERS_FOR_A_TOKEN * enough
    while left := [index for index in range(len(texts)) if index not in found]:
        for start in range(0, len(left), _TEXTS_AT_ONCE):
            some = left[start : start + _TEXTS_AT_ONCE]
            encoded = tokenizer.encode_each([mended(texts[index][:size]) for index in some], literal=literal)
            for index, ids in zip(some, encoded, strict=True):
                if len(texts[index]) <= size or len(ids) > enough:
                    found[index] = ids[: enough + 1]
        size *= 4
    return [found[index] for index in range(len(texts))]


def shared_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer is cut first, as transformers does."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def too_long(what: str, model: str, limit: int) -> ContextLengthError:
    return ContextLengthError(
        f"{what} has more than the {limit:,} tokens that {model} reads. Split it, or set truncate to drop its end.",
        limit + 1,
        limit,
    )
