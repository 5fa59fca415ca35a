"""The tokenizers of encoders in GGUF: WordPiece, which it calls bert, and Unigram, which it calls t5."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from forerun.text.tokenizer import SPACE_MARK

_MARKER = re.compile(r"\[.+]")


def _as_word_piece(token: str) -> str:
    """GGUF marks the start of a word, and WordPiece its continuation."""
    if token.startswith(SPACE_MARK) and len(token) > 1:
        return token[1:]
    return token if _MARKER.fullmatch(token) else f"##{token}"


def word_piece(keys: Mapping[str, Any], vocab: Mapping[str, int], markers: Sequence[str]) -> tokenizers.Tokenizer:
    pieces = {token if token in markers else _as_word_piece(token): index for token, index in vocab.items()}
    unknown = keys["tokens"][keys.get("unknown_token_id", 100)]
    core = tokenizers.Tokenizer(models.WordPiece(pieces, unk_token=unknown))
    lowercase = bool(keys.get("normalizer.lowercase", True))
    core.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=keys.get("normalizer.strip_accents")
    )
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    return core


def unigram(keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    scored = list(zip(keys["tokens"], keys["scores"].tolist(), strict=True))
    core = tokenizers.Tokenizer(models.Unigram(scored, keys.get("unknown_token_id", 3)))
    if "precompiled_charsmap" in keys:
        core.normalizer = normalizers.Precompiled(np.asarray(keys["precompiled_charsmap"]).astype(np.uint8).tobytes())
    marking = pre_tokenizers.Metaspace(prepend_scheme="always" if keys.get("add_space_prefix", True) else "never")
    trims = keys.get("remove_extra_whitespaces", False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking]) if trims else marking
    core.decoder = decoders.Metaspace()
    return core


def _steps(part: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """Of a normaliser or a pre-tokenizer in tokenizer.json."""
    if part and part["type"] == "Sequence":
        for step in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def describe(description: Mapping[str, Any], tokens: Sequence[str]) -> dict[str, Any] | None:
    """GGUF's keys for the contents of a tokenizer.json, if that is of either kind."""
    model = description["model"]
    steps = {step["type"]: step for part in ("normalizer", "pre_tokenizer") for step in _steps(description[part])}
    if model["type"] == "WordPiece" and steps.keys() == {"BertNormalizer", "BertPreTokenizer"}:
        markers = {added["content"] for added in description["added_tokens"]}
        marked = (t if t in markers else t[2:] if t.startswith("##") and t[2:] else SPACE_MARK + t for t in tokens)
        lowercase, strips = steps["BertNormalizer"]["lowercase"], steps["BertNormalizer"]["strip_accents"]
        return {
            "model": "bert",
            "tokens": list(marked),
            "normalizer.lowercase": lowercase,
            "normalizer.strip_accents": lowercase if strips is None else strips,
        }
    known = {"Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace"}
    if model["type"] == "Unigram" and {"Metaspace"} <= steps.keys() <= known:
        scores = [float(score) for _, score in model["vocab"]]
        keys = {
            "model": "t5",
            "scores": scores + [min(scores)] * (len(tokens) - len(scores)),
            "unknown_token_id": model["unk_id"],
            "add_space_prefix": steps["Metaspace"]["prepend_scheme"] != "never",
            "remove_extra_whitespaces": bool(steps.keys() & {"Replace", "WhitespaceSplit"}),
        }
        if charsmap := steps.get("Precompiled", {}).get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = base64.b64decode(charsmap)
        return keys
    return None
