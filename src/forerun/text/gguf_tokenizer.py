"""Rebuilds a tokenizer from GGUF metadata, and describes one as such."""

import json
import math
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from forerun.errors import ModelError
from forerun.text import encoder_tokenizers
from forerun.text.pretokenizers import SPLIT_RULES, SplitRule, identify
from forerun.text.template_files import Templates, named_templates
from forerun.text.tokenizer import BYTE_TOKEN, SPACE_MARK, Tokenizer, missing_tokenizer

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_TOOL_TEMPLATE = "tokenizer.chat_template.tool_use"
_TEMPLATE_NAMES = "tokenizer.chat_templates"
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_END_IDS = ("eos_token_id", "eot_token_id", "eom_token_id")
# GGUF has room for three end tokens, and a generation config can name more.
_ALL_END_IDS = "forerun.end_token_ids"
# GGUF cannot say these. Tokens that swallow the white space on one side, by the name of the flag:
_STRIPPING_IDS = {"lstrip": "forerun.lstrip_token_ids", "rstrip": "forerun.rstrip_token_ids"}
_IGNORE_MERGES = "forerun.ignore_merges"
# In the SentencePiece vocabulary that has this token, nearly all markers swallow the white space after them.
_STRIPPING_SIGN, _NOT_STRIPPING = "<|placeholder1|>", ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp's converter keeps only the first end of a generation config, and a template need not show the others.
# Makers use these for nothing else; a template that writes one inside a turn still overrules that.
_DROPPED_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<eos>",
    "<|flush|>",
    "<|calls|>",
)
_LLAMA3_END = 128_009
_STARCODER_SIGN = "<empty_output>"  # SmolLM and Granite 3 have StarCoder's markers, and its splitting rule
_PADDING = re.compile(r"\[PAD\d+]")
# Settings that change how text is split, and that Forerun lacks.
_LACKING = ("normalizer.lowercase", "normalizer.strip_accents", "dna_auto_tags")


class TokenType(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ", 1)) for merge in keys.get("merges", [])]


def _split_rule(keys: Mapping[str, Any], vocab: Mapping[str, int], source: str) -> SplitRule:
    if keys.get("pre") in (None, "", "default"):  # Ollama names none for a rule that it does not know
        if vocab.get("<|eot_id|>") == _LLAMA3_END:
            return SPLIT_RULES["llama-bpe"]
        if _STARCODER_SIGN in vocab:
            return SPLIT_RULES["smollm"]
    if "pre" not in keys:
        raise ModelError(
            f"{source} is too old to say how it splits text (tokenizer.ggml.pre). Download a newer conversion."
        )
    if not (rule := SPLIT_RULES.get(keys["pre"])):
        raise ModelError(
            f"{source} splits text by the rule {keys['pre']!r:.60} (tokenizer.ggml.pre), which Forerun does not "
            f"know. It knows: {', '.join(SPLIT_RULES)}. The model's Hugging Face folder needs no such rule."
        )
    return rule


def _byte_level(keys: Mapping[str, Any], vocab: dict[str, int], rule: SplitRule) -> tokenizers.Tokenizer:
    ignore_merges = bool(keys.get(_IGNORE_MERGES, rule.ignore_merges))
    core = tokenizers.Tokenizer(models.BPE(vocab, _merges(keys), ignore_merges=ignore_merges))
    if keys.get("normalizer.nfc", rule.nfc):
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer = rule.pre_tokenizer()
    core.decoder = decoders.ByteLevel()
    return core


def _demote_blanks(vocab: dict[str, int], types: list[int], scores: list[float]) -> None:
    """Makes runs of one blank, which a file may list as markers, the ordinary tokens that are joined first."""
    user_defined = int(TokenType.USER_DEFINED)
    for token in sorted((token for token, i in vocab.items() if types[i] == user_defined), key=len):
        run = token.replace(" ", SPACE_MARK)
        if len(set(run)) == 1 and run[0] in f"{SPACE_MARK}\t\n" and (len(run) == 1 or run[1:] in vocab):
            i = vocab[run] = vocab.pop(token)
            types[i], scores[i] = TokenType.NORMAL, math.inf


def _sentencepiece(keys: Mapping[str, Any], vocab: dict[str, int], types: list[int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the pair whose joined token scores highest: BPE, with merges in that order."""
    scores = keys["scores"].tolist()
    pad = bool(keys.get("add_space_prefix", True))
    if not pad:  # or a space would follow each run, as it does each marker
        _demote_blanks(vocab, types, scores)
    normal = [token for token, i in vocab.items() if types[i] == TokenType.NORMAL]
    normal.sort(key=lambda token: (-scores[vocab[token]], -len(token)))
    # The longest left part first, so that a run of one character joins from the left.
    splits = ((token[:cut], token[cut:]) for token in normal for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    return _with_space_marks(vocab, types, merges, pad)


def _with_space_marks(
    vocab: dict[str, int], types: list[int], merges: list[tuple[str, str]], pad: bool
) -> tokenizers.Tokenizer:
    """BPE over characters, with bytes for those that it lacks. With `pad`, a text starts with a space."""
    unknown = next((token for token, i in vocab.items() if types[i] == TokenType.UNKNOWN), None)
    core = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE_MARK)] * pad + [normalizers.Replace(" ", SPACE_MARK)]
    )
    core.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()] + [decoders.Strip(" ", 1)] * pad
    )
    return core


def _markers(keys: Mapping[str, Any], vocab: Mapping[str, int], types: list[int]) -> list[AddedToken]:
    hidden: dict[int, bool] = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    markers = {i: token for i, token in enumerate(keys["tokens"]) if types[i] in hidden}
    left, right = (set(keys.get(key, ())) for key in _STRIPPING_IDS.values())
    if keys["model"] == "llama" and _STRIPPING_SIGN in vocab and _ALL_END_IDS not in keys:
        right = {i for i, token in markers.items() if token not in _NOT_STRIPPING}
    return [
        AddedToken(token, special=hidden[types[i]], normalized=False, lstrip=i in left, rstrip=i in right)
        for i, token in markers.items()
    ]


def _token_types(keys: Mapping[str, Any]) -> list[int]:
    """Ollama fills the end of a vocabulary with markers, which no text should be read as."""
    tokens = keys["tokens"]
    types: list[int] = keys["token_type"].tolist() if "token_type" in keys else [TokenType.NORMAL] * len(tokens)
    for i in reversed(range(len(tokens))):
        if types[i] != TokenType.USER_DEFINED or not _PADDING.fullmatch(tokens[i]):
            break
        types[i] = TokenType.UNUSED
    return types


def _has_lost_its_bos(keys: Mapping[str, Any], vocab: Mapping[str, int], rule: SplitRule) -> bool:
    """Ollama says to add none where only tokenizer.json adds it. No other converter scores byte-level tokens."""
    is_also_an_end = keys.get("bos_token_id") == vocab.get("<|endoftext|>")  # as in Phi-4, which adds none
    return rule.add_bos and "scores" in keys and "bos_token_id" in keys and not is_also_an_end


def _rebuild(keys: Mapping[str, Any], source: str) -> Tokenizer:
    if keys["model"] != "bert" and (lacking := next((key for key in _LACKING if keys.get(key)), None)):
        raise ModelError(f"{source} needs {_PREFIX}{lacking}, which Forerun lacks. Use its Hugging Face folder.")
    tokens: list[str] = keys["tokens"]
    types = _token_types(keys)
    unused = int(TokenType.UNUSED)
    vocab = {token: i for i, (token, kind) in enumerate(zip(tokens, types, strict=True)) if kind != unused}
    if keys["model"] == "gpt2":
        rule = _split_rule(keys, vocab, source)
        core, add_bos = _byte_level(keys, vocab, rule), rule.add_bos
        if _has_lost_its_bos(keys, vocab, rule):
            keys = {**keys, "add_bos_token": True}
    elif keys["model"] == "llama":
        core, add_bos = _sentencepiece(keys, vocab, types), True
    elif keys["model"] == "gemma4":
        core, add_bos = _with_space_marks(vocab, types, _merges(keys), pad=False), True
        keys = {**keys, "add_bos_token": True}  # the first conversions said no, and the model needs it
    elif keys["model"] == "bert":
        markers = [marker.content for marker in _markers(keys, vocab, types)]
        core, add_bos = encoder_tokenizers.word_piece(keys, vocab, markers), True
        # Older files name only these, and llama.cpp adds them whatever a file says.
        ends = {"bos_token_id": keys.get("cls_token_id", 101), "eos_token_id": keys.get("seperator_token_id", 102)}
        keys = {**ends, **keys, "add_bos_token": True, "add_eos_token": True}
    elif keys["model"] == "t5":
        core, add_bos = encoder_tokenizers.unigram(keys), False
    else:
        raise ModelError(
            f"{source} has a tokenizer of the kind {keys['model']!r:.60}; "
            "Forerun reads gpt2, llama, gemma4, bert and t5."
        )

    core.add_tokens(_markers(keys, vocab, types))
    ids = {key: keys[key] for key in (*_NAMED_IDS.values(), *_END_IDS) if 0 <= keys.get(key, -1) < len(tokens)}
    if _ALL_END_IDS in keys:
        end_ids = keys[_ALL_END_IDS].tolist()
    else:
        end_ids = [vocab[spelling] for spelling in _DROPPED_ENDS if spelling in vocab]
        end_ids += list(keys.get("eos_token_ids", ()))  # as Ollama writes them
    return Tokenizer(
        core,
        named_tokens={name: tokens[ids[key]] for name, key in _NAMED_IDS.items() if key in ids},
        add_bos=bool(keys.get("add_bos_token", add_bos)),
        add_eos=bool(keys.get("add_eos_token", False)),
        end_ids=frozenset([*map(int, end_ids), *(ids[key] for key in _END_IDS if key in ids)]),
    )


def templates_in_metadata(metadata: Mapping[str, Any]) -> Templates:
    return named_templates(metadata.get(_TEMPLATE), metadata.get(_TOOL_TEMPLATE))


def from_metadata(metadata: Mapping[str, Any], source: str) -> Tokenizer:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if "tokens" not in keys:
        return missing_tokenizer("The model's file holds no tokenizer, so it takes only token ids.")
    try:
        return _rebuild(keys, source)
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises the base class
        raise ModelError(f"{source} has a damaged tokenizer ({error!r:.200}). Download it again.") from None


def _token_type(tokenizer: Tokenizer, token: int, spelling: str | None) -> TokenType:
    if spelling is None:
        return TokenType.UNUSED
    if not tokenizer.byte_level and spelling == tokenizer.named_tokens.get("unk_token"):
        return TokenType.UNKNOWN
    if added := tokenizer.added.get(token):
        return TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return TokenType.BYTE if not tokenizer.byte_level and BYTE_TOKEN.fullmatch(spelling) else TokenType.NORMAL


def _describe_model(tokenizer: Tokenizer, tokens: list[str], source: str) -> dict[str, Any]:
    description = json.loads(tokenizer.core.to_str())
    model, normalizer = description["model"], description["normalizer"]
    if model["type"] == "BPE" and tokenizer.byte_level:
        nfc = normalizer == {"type": "NFC"}
        ignore_merges = bool(model.get("ignore_merges"))
        pre = identify(tokenizer.core.pre_tokenizer, ignore_merges)
        if pre and (nfc or not normalizer or normalizer.get("normalizers") == []):
            merges = [" ".join(pair) for pair in model["merges"]]
            return {"model": "gpt2", "pre": pre, "merges": merges, "normalizer.nfc": nfc, _IGNORE_MERGES: ignore_merges}
    elif model["type"] == "BPE" and model["byte_fallback"]:
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": tokenizer.pads_first_word}
    elif keys := encoder_tokenizers.describe(description, tokens):
        return keys
    raise ModelError(
        f"The tokenizer of {source} has no GGUF form that Forerun knows. It writes WordPiece, SentencePiece, and "
        f"byte-level BPE that splits like: {', '.join(SPLIT_RULES)}. The model still runs from its folder."
    )


def to_metadata(tokenizer: Tokenizer, vocab_size: int, source: str) -> dict[str, Any]:
    if tokenizer.missing:
        return {_PREFIX + "model": "none"}
    spellings = tokenizer.spellings()
    tokens = [spellings.get(token, f"[PAD{token}]") for token in range(vocab_size)]
    keys = {
        "tokens": tokens,
        **_describe_model(tokenizer, tokens, source),
        "token_type": np.array([_token_type(tokenizer, token, spellings.get(token)) for token in range(vocab_size)]),
        "add_bos_token": tokenizer.add_bos,
        "add_eos_token": tokenizer.add_eos,
        _ALL_END_IDS: sorted(tokenizer.end_ids),
    }
    keys |= {key: token for name, key in _NAMED_IDS.items() if (token := tokenizer.named_id(name)) is not None}
    for flag, key in _STRIPPING_IDS.items():
        if stripping := sorted(token for token, added in tokenizer.added.items() if getattr(added, flag)):
            keys[key] = stripping
    unnamed_ends = sorted(tokenizer.end_ids - {keys.get("eos_token_id")})
    keys |= zip([key for key in _END_IDS if key not in keys], unnamed_ends, strict=False)
    metadata = {_PREFIX + key: value for key, value in keys.items()}
    if tokenizer.chat_template:
        metadata[_TEMPLATE] = tokenizer.chat_template
    if tokenizer.tool_template:
        metadata[_TOOL_TEMPLATE] = tokenizer.tool_template
        metadata[_TEMPLATE_NAMES] = ["tool_use"]
    return metadata
