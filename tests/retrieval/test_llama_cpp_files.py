"""Encoders in GGUF, both ways: llama.cpp runs our files, and we read its converter's and its vocabularies."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from forerun import LLM
from forerun.checkpoint.gguf_file import read_gguf
from forerun.jobs.convert import convert
from forerun.text.gguf_tokenizer import from_metadata
from support.encoders import FAMILIES
from support.llama_server import running_llama_server
from support.vocabularies import AWKWARD_TEXTS

TEXTS = ["The quick brown fox jumps over the lazy dog.", "the dog 12 345"]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.fixture(scope="module")
def source():
    if not (folder := os.environ.get("FORERUN_LLAMA_CPP_SOURCE")):
        pytest.skip("set FORERUN_LLAMA_CPP_SOURCE to the folder of llama.cpp's source")
    return Path(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_server_embeds_with_our_file(llama_cpp, embedder, family, tmp_path):
    convert(embedder(family, "lasttoken" if family == "qwen3" else "mean"), model := tmp_path / "model.gguf")
    with running_llama_server(model, {"-c": 256, "--embeddings": None}) as post:
        theirs = np.array([each["embedding"] for each in post("/v1/embeddings", {"input": TEXTS})["data"]])
    assert cosines(theirs, LLM(model).embed(TEXTS)).min() > 0.9999


def test_llama_server_reranks_with_our_file(llama_cpp, reranker, tmp_path):
    convert(reranker("xlm-roberta"), model := tmp_path / "model.gguf")
    with running_llama_server(model, {"-c": 256, "--reranking": None}) as post:
        theirs = post("/v1/rerank", {"query": "the fox", "documents": TEXTS})["results"]
    for their, our in zip(theirs, LLM(model).rerank("the fox", TEXTS), strict=True):
        assert their["index"] == our.index
        assert 1 / (1 + np.exp(-their["relevance_score"])) == pytest.approx(our.relevance_score, abs=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_we_embed_with_what_llama_quantize_rewrites(llama_cpp, embedder, family, tmp_path):
    """It drops outer axes of one, and XLM-RoBERTa has one token type."""
    convert(embedder(family, "mean"), model := tmp_path / "model.gguf")
    llama_cpp("llama-quantize", model, copy := tmp_path / "copy.gguf", "COPY")
    np.testing.assert_array_equal(LLM(copy).embed(TEXTS), LLM(model).embed(TEXTS))


def test_we_rerank_with_what_llama_quantize_rewrites(llama_cpp, reranker, tmp_path):
    convert(reranker("xlm-roberta"), model := tmp_path / "model.gguf")
    llama_cpp("llama-quantize", model, copy := tmp_path / "copy.gguf", "COPY")
    assert LLM(copy).rerank("the fox", TEXTS) == LLM(model).rerank("the fox", TEXTS)


def test_its_converters_file_of_a_real_model(source, downloaded, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    command = [sys.executable, source / "convert_hf_to_gguf.py", downloaded(name), "--outtype", "f32"]
    subprocess.run([*command, "--outfile", tmp_path / "model.gguf"], check=True, capture_output=True)
    wanted = SentenceTransformer(str(downloaded(name)), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(LLM(tmp_path / "model.gguf").embed(TEXTS), wanted, atol=2e-5)


def test_its_word_piece_vocabulary_gives_its_recorded_ids(source):
    path = source / "models/ggml-vocab-bert-bge.gguf"
    tokenizer = from_metadata(read_gguf(path)[0], path.name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().split("\n")
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special=False) == list(map(int, line.split())), text


def test_its_unigram_vocabulary_gives_the_ids_of_xlm_robertas_tokenizer(source, downloaded):
    path = source / "models/ggml-vocab-nomic-bert-moe.gguf"
    tokenizer = from_metadata(read_gguf(path)[0], path.name)
    folder = downloaded("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.no_padding()
    for text in AWKWARD_TEXTS:
        assert tokenizer.encode(text) == original.encode(text).ids
