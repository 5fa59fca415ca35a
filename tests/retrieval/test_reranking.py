"""Scores against sentence-transformers', and for Qwen3 against the program on its model card."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from tokenizers import Tokenizer, models, pre_tokenizers

from forerun import LLM, ArgumentError, ContextLengthError, ModelError
from forerun.jobs.convert import convert
from forerun.retrieval.lengths import shared_room
from support.encoders import TEXTS, make_network
from support.gguf_files import rewrite

QUERY, TOO_LONG = "the quick brown fox", "over the lazy dog " * 400
RAW = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


def scores(ranking):
    return [each.relevance_score for each in sorted(ranking, key=lambda each: each.index)]


@pytest.mark.parametrize(("family", "config"), [("bert", {}), ("bert", RAW), ("xlm-roberta", {})])
@pytest.mark.parametrize("query", [QUERY, QUERY * 25])
def test_encoders_agree_from_their_folders_and_converted(reranker, family, config, query, tmp_path):
    folder, documents = reranker(family, **config), [*filter(str.strip, TEXTS), TOO_LONG]
    ranking = LLM(folder).rerank(query, documents, truncate=True)
    wanted = CrossEncoder(str(folder), device="cpu").predict([(query, each) for each in documents], batch_size=1)
    np.testing.assert_allclose(scores(ranking), wanted, atol=2e-5)
    assert [each.index for each in ranking] == np.argsort(-wanted, kind="stable").tolist()
    convert(folder, tmp_path / "model.gguf")
    assert LLM(tmp_path / "model.gguf").rerank(query, documents, truncate=True) == ranking


@given(first=st.integers(1, 30), second=st.integers(1, 30), room=st.integers(2, 40))
def test_a_pair_is_cut_as_tokenizers_cuts_it(first, second, room):
    core = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    halves = core.encode("a " * first), core.encode("b " * second)
    core.enable_truncation(room)
    pair = core.post_process(*halves)
    assert shared_room(first, second, room) == (pair.ids.count(0), pair.ids.count(1))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_network(
        tmp_path_factory.mktemp("qwen"), "qwen3", transformers.AutoModelForCausalLM, max_position_embeddings=900
    )


def as_on_the_card(folder, instruction, query, document):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    system = 'Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the answer can only be "yes" or "no".'  # noqa: E501
    parts = (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    )
    ids = [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, -1]
    return logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()


def test_qwen3_is_asked_for_yes_or_no(qwen):
    llm = LLM(qwen, kv_type="f32")
    ranking = llm.rerank(QUERY, TEXTS, instruction="Find the fox")
    np.testing.assert_allclose(
        scores(ranking), [as_on_the_card(qwen, "Find the fox", QUERY, each) for each in TEXTS], atol=2e-5
    )
    assert [llm.rerank(QUERY, [each], instruction="Find the fox")[0].relevance_score for each in TEXTS] == scores(
        ranking
    )


def test_qwen3_as_llama_cpp_converts_it(qwen, tmp_path):
    """Its output head is cut down to two rows."""
    convert(qwen, tmp_path / "whole.gguf")
    llm = LLM(qwen)
    rows = [llm._tokenizer.core.token_to_id(word) for word in ("yes", "no")]

    def edit(tensors):
        tensors["cls.output.weight"] = tensors.pop("output.weight")[rows]

    keys = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    model = LLM(rewrite(tmp_path / "whole.gguf", tmp_path / "model.gguf", keys=keys, edit=edit))
    assert model.rerank(QUERY, TEXTS) == llm.rerank(QUERY, TEXTS)
    with pytest.raises(ArgumentError, match="is a reranking model"):
        model.generate("Hi")


def test_a_file_that_lost_its_pooler_is_refused(reranker, tmp_path):
    convert(reranker(), tmp_path / "whole.gguf")
    cut = rewrite(
        tmp_path / "whole.gguf",
        tmp_path / "cut.gguf",
        edit=lambda tensors: [tensors.pop(f"cls.{k}") for k in ("weight", "bias")],
    )
    with pytest.raises(ModelError, match="lacks its pooler"):
        LLM(cut)


def test_limits(reranker):
    llm = LLM(reranker())
    assert llm.rerank(QUERY, []) == []
    assert llm.rerank(QUERY, TEXTS, top_n=2) == llm.rerank(QUERY, TEXTS)[:2]
    with pytest.raises(ContextLengthError, match="document 1 has more than"):
        llm.rerank(QUERY, ["short", TOO_LONG])
    with pytest.raises(ArgumentError, match="must be a list of texts"):
        llm.rerank(QUERY, "one text")


def test_a_real_reranker_agrees(downloaded):
    folder, query = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    documents = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", *TEXTS[:6], TOO_LONG]
    ranking = LLM(folder).rerank(query, documents, truncate=True)
    wanted = CrossEncoder(str(folder), device="cpu").predict([(query, each) for each in documents])
    np.testing.assert_allclose(scores(ranking), wanted, atol=1e-4)
    assert ranking[0].index == 1
