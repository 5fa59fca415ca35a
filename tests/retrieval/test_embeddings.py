"""Vectors against sentence-transformers'."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from forerun import LLM, ArgumentError, ContextLengthError, ModelError, Noul
from forerun.jobs.convert import convert
from support.devices import DEVICES
from support.encoders import FAMILIES, LONGEST, TEXTS, make_embedder, make_network
from support.tiny import edit_json

TOO_LONG = "the quick brown fox " * 400


def exact(folder, **options):
    return LLM(folder, kv_type="f32", **options)


def expected(folder, texts, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options)


def usual(embedder, family):
    return embedder(family, "lasttoken" if family == "qwen3" else "mean")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_vectors_of_sentence_transformers(embedder, family, device):
    folder, texts = usual(embedder, family), [*TEXTS, TOO_LONG]
    found = exact(folder, device=device).embed(texts, truncate=True)
    np.testing.assert_allclose(found, expected(folder, texts), atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("pooling", ["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"])
def test_the_pooling_and_the_layers_are_those_that_the_files_name(embedder, family, pooling):
    folder = embedder(family, pooling, normalize=False, dense=pooling == "max")
    np.testing.assert_allclose(exact(folder, batch_size=7).embed(TEXTS), expected(folder, TEXTS), atol=2e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts(tmp_path, include_prompt):
    prompts = {"query": "the fox: ", "document": "over the dog: "}
    folder = make_embedder(
        tmp_path, "bert", include_prompt=include_prompt, prompts=prompts, default_prompt_name="document"
    )
    llm = exact(folder)
    for name in (None, "query"):
        np.testing.assert_allclose(
            llm.embed(TEXTS, prompt_name=name), expected(folder, TEXTS, prompt_name=name), atol=2e-5
        )
    with pytest.raises(ArgumentError, match=r"no prompt named 'passage'\. It has: document, query"):
        llm.embed("x", prompt_name="passage")


def test_a_network_with_no_modules_takes_the_mean(tmp_path):
    folder = make_network(tmp_path, "bert")
    np.testing.assert_allclose(exact(folder).embed(TEXTS), expected(folder, TEXTS), atol=2e-5)


def test_nomics_first_config_reads_as_the_later_one(embedder, tmp_path):
    folder = shutil.copytree(embedder("nomic_bert"), tmp_path / "first")
    sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 8192, "vocab_size": 416}
    rest = {"rotary_emb_base": 1000, "layer_norm_epsilon": 1e-12, "activation_function": "swiglu", "prenorm": False}
    (folder / "config.json").write_text(json.dumps({"model_type": "nomic_bert", **sizes, **rest}))
    np.testing.assert_array_equal(LLM(folder).embed(TEXTS), LLM(embedder("nomic_bert")).embed(TEXTS))


def test_fewer_dimensions_are_normalised_again(embedder):
    want = expected(embedder(), TEXTS, truncate_dim=10, normalize_embeddings=True)
    np.testing.assert_allclose(LLM(embedder()).embed(TEXTS, dimensions=10), want, atol=2e-5)


@pytest.fixture(scope="module", params=[("bert", "mean"), ("nomic_bert", "cls"), ("qwen3", "mean")], ids=str)
def loaded_twice(request, embedder):
    folder = embedder(*request.param)
    alone = LLM(folder, quant="q8_0", threads=1)
    return [alone.embed(text) for text in TEXTS], LLM(folder, quant="q8_0", threads=3, batch_size=100)


@settings(max_examples=20)
@given(chosen=st.lists(st.integers(0, len(TEXTS) - 1), min_size=1, max_size=50))
def test_a_vector_has_the_same_bits_in_any_batch(loaded_twice, chosen):
    alone, llm = loaded_twice
    np.testing.assert_array_equal(llm.embed(TEXTS[index] for index in chosen), [alone[index] for index in chosen])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_file_gives_the_same_vectors(embedder, family, tmp_path):
    convert(usual(embedder, family), tmp_path / "model.gguf")
    texts = [*TEXTS, TOO_LONG]
    found, wanted = (
        LLM(model).embed(texts, truncate=True) for model in (tmp_path / "model.gguf", usual(embedder, family))
    )
    np.testing.assert_array_equal(found, wanted)


def test_a_text_is_refused_from_one_token_past_the_length(embedder):
    llm = LLM(embedder(), ctx_size=100_000, kv_budget=64)  # as a server's flags for its chat models may be
    assert llm.embed("0 " * (LONGEST - 2)).shape == (64,)
    with pytest.raises(ContextLengthError, match=f"Input 1 has more than the {LONGEST} tokens .* truncate"):
        llm.embed(["short", "0 " * (LONGEST - 1)])


def test_a_huge_text_is_read_only_as_far_as_it_matters(embedder, monkeypatch):
    llm, read = LLM(embedder()), []
    encode = llm._tokenizer.encode_each
    monkeypatch.setattr(
        llm._tokenizer, "encode_each", lambda texts, **more: read.extend(texts) or encode(texts, **more)
    )
    spaced = " " * 20_000 + TOO_LONG * 2000
    np.testing.assert_array_equal(llm.embed(spaced, truncate=True), llm.embed(TOO_LONG, truncate=True))
    assert max(map(len, read)) < 100_000


def test_mistakes_are_named(embedder, llm):
    encoder = LLM(embedder())
    assert encoder.embed([]).shape == (0, 64)
    for call, message in [
        (lambda: encoder.generate("Hi"), "is an embedding model, and writes no text"),
        (lambda: encoder.chat([{"role": "user", "content": "Hi"}]), "writes no text"),
        (lambda: encoder.logits([5]), "writes no text"),
        (lambda: encoder.decide("Hi", {"q": Noul("Is it?")}), "writes no text"),
        (lambda: encoder.rerank("q", ["d"]), "not a reranking model"),
        (lambda: encoder.embed(["a", None]), r"texts\[1\] must be text"),
        (lambda: encoder.embed("a", dimensions=65), "has only 64"),
        (lambda: llm.embed("a"), "not an embedding model"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pools by 'weightedmean'"),
        ("1_Pooling/config.json", None, "Copy the whole model"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_what_would_change_the_vectors_is_refused(embedder, tmp_path, file, changes, message):
    folder = shutil.copytree(embedder(), tmp_path / "model")
    edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_models_agree_from_their_folders_and_converted(downloaded, name, tmp_path):
    folder, texts = downloaded(name), [*TEXTS, TOO_LONG, "Ｆｕｌｌ width ﬁ and\x00 Ωmega"]
    wanted = expected(folder, texts)
    found = LLM(name).embed(texts, truncate=True)
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    convert(name, tmp_path / "model.gguf", "q8_0")
    rounded = LLM(tmp_path / "model.gguf").embed(texts, truncate=True)
    cosines = (rounded * wanted).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(wanted, axis=1)
    assert cosines.min() > 0.998
