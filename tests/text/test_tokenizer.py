import functools

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, ArgumentError, ModelError
from forerun.jobs.convert import convert
from forerun.models.model_spec import ModelSpec
from forerun.text.gguf_tokenizer import from_metadata
from support.gguf_files import rewrite
from support.vocabularies import AWKWARD_TEXTS, sentencepiece_model

FRAGMENTS = [*AWKWARD_TEXTS, " ", "  ", "\n", "\r\n", "'s", "12", "the"]
MARKERS = ["<|im_end|>", "<think>", "<|endoftext|>", "<|im"]


def texts(*more):
    return st.lists(st.sampled_from([*FRAGMENTS, *more]) | st.text(max_size=5), max_size=6).map("".join)


@functools.cache
def tokenizer_of(model):
    return ModelSpec.open(model, None).tokenizer


@functools.cache
def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("variant", ["llama", "llama3", "qwen3"])
@given(text=texts(*MARKERS))
def test_folder_and_gguf_give_the_ids_of_transformers(tiny, tiny_gguf, variant, text):
    expected = reference(tiny(variant)).encode(text)
    for model in (tiny(variant), tiny_gguf(variant)):
        tokenizer = tokenizer_of(model)
        assert tokenizer.encode(text) == expected
        decoded = b"".join(map(tokenizer.token_bytes, expected)).decode()
        assert decoded == reference(tiny(variant)).decode(expected, skip_special_tokens=True)


@functools.cache
def tokenizer_file(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def smollm_gguf(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "model.gguf"
    convert(smollm, path, "q4_0")
    return path


@given(text=texts(*MARKERS))
def test_smollm2_rebuilt_from_gguf_gives_the_original_ids(smollm, smollm_gguf, text):
    # Not AutoTokenizer: transformers 5 drops this file's rule for digits, with which the model was trained.
    expected = tokenizer_file(smollm).encode(text).ids
    assert tokenizer_of(smollm_gguf).encode(text) == tokenizer_of(smollm).encode(text) == expected


@functools.cache
def sentencepiece_pair():
    original = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    ids = range(original.vocab_size())
    kinds = {
        TokenType.UNKNOWN: original.is_unknown,
        TokenType.CONTROL: original.is_control,
        TokenType.BYTE: original.is_byte,
    }
    keys = {
        "model": "llama",
        "tokens": [original.id_to_piece(i) for i in ids],
        "scores": np.array([original.get_score(i) for i in ids]),
        "token_type": np.array([next((k for k, test in kinds.items() if test(i)), TokenType.NORMAL) for i in ids]),
        "bos_token_id": original.bos_id(),
    }
    return original, from_metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "test")


@given(text=texts())
def test_a_sentencepiece_vocabulary_gives_the_ids_of_sentencepiece(text):
    original, rebuilt = sentencepiece_pair()
    ids = rebuilt.encode(text)
    assert ids == original.encode(text, add_bos=True)
    assert rebuilt.pads_first_word
    assert b"".join(map(rebuilt.token_bytes, ids)).decode().removeprefix(" ") == original.decode(ids)


def test_a_sentencepiece_folder_survives_conversion(editable, tmp_path):
    folder = editable()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    original = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    original.save_pretrained(folder)
    convert(folder, tmp_path / "model.gguf")
    for text in (text for text in AWKWARD_TEXTS if not text.startswith(" ")):
        assert tokenizer_of(folder).encode(text) == original.encode(text)
        assert tokenizer_of(tmp_path / "model.gguf").encode(text) == original.encode(text)


def test_a_bos_in_the_text_is_not_doubled(tiny):
    llm = LLM(tiny("llama3"))
    assert llm.tokenize("<|begin_of_text|>fox") == llm.tokenize("fox") == reference(tiny("llama3")).encode("fox")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "rule 'novel'"),
        ({"tokenizer.ggml.pre": None}, "too old"),
        ({"tokenizer.ggml.model": "rwkv"}, "kind 'rwkv'"),
        ({"tokenizer.ggml.merges": ["no suchtoken"]}, "damaged tokenizer"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "damaged tokenizer"),
    ],
)
def test_a_gguf_tokenizer_that_cannot_be_rebuilt_is_refused(tiny_gguf, tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(tiny_gguf(), tmp_path / "changed.gguf", keys=keys))


def test_a_model_without_a_tokenizer_takes_ids_and_says_why_not_text(editable, tmp_path, llm):
    folder = editable()
    (folder / "tokenizer.json").unlink()
    convert(folder, tmp_path / "bare.gguf")
    for bare in (LLM(folder), LLM(tmp_path / "bare.gguf")):
        assert bare.generate([1, 2], max_tokens=5).token_ids == llm.generate([1, 2], max_tokens=5).token_ids
        with pytest.raises(ModelError, match="takes only token ids"):
            bare.generate("text")


def test_a_lone_surrogate_is_refused(llm):
    with pytest.raises(ArgumentError, match="not valid Unicode after 'ab'"):
        llm.generate("ab\udc80")


def test_text_inside_other_text_gets_no_space_before_it():
    tokenizer = sentencepiece_pair()[1]
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_inside("A"))) == b"A"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("A"))) == b" A"
