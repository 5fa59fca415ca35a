"""Embeddings and reranking over HTTP, and in a batch."""

import json

import numpy as np
import openai
import pytest

from forerun import LLM
from support.commands import forerun
from support.encoders import TEXTS
from support.serving import serving

TOO_LONG = "the quick brown fox " * 400


@pytest.fixture(scope="module")
def server(embedder, reranker, tiny):
    with serving(embedder(), reranker(), tiny(), "-t", 1) as running:
        running.reranker = reranker().name
        yield running


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # by default the client asks for base64
def test_the_openai_client_gets_pythons_bits(server, embedder, encoding):
    llm = LLM(embedder())
    response = server.client().embeddings.create(model="bert", input=TEXTS * 30, dimensions=20, **encoding)
    assert [each.index for each in response.data] == list(range(30 * len(TEXTS)))
    np.testing.assert_array_equal([each.embedding for each in response.data], llm.embed(TEXTS * 30, dimensions=20))
    assert response.usage.prompt_tokens == 30 * sum(len(llm._tokenizer.core.encode(text)) for text in TEXTS)


def test_token_ids_must_be_the_models_own(server, embedder):
    create, ids = server.client().embeddings.create, LLM(embedder())._tokenizer.core.encode("the fox").ids
    assert create(model="bert", input=ids).data == create(model="bert", input="the fox").data
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        create(model="bert", input=[ids[1:-1]])


def test_reranking_gives_the_best_first(server, reranker):
    documents = [*TEXTS[:4], {"text": TEXTS[4]}]
    body = {"model": server.reranker, "query": "fox", "documents": documents, "top_n": 3, "return_documents": True}
    wanted = LLM(reranker()).rerank("fox", TEXTS[:5])[:3]
    assert json.loads(server.ask("/v1/rerank", body).text)["results"] == [
        {"index": each.index, "relevance_score": each.relevance_score, "document": {"text": TEXTS[each.index]}}
        for each in wanted
    ]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": TOO_LONG}, 400, "context_length_exceeded"),
        ({"input": TOO_LONG, "truncate": True}, 200, '"prompt_tokens":300'),
        ({"input": "half a pair: \ud83d"}, 200, "embedding"),
        ({"input": [""] * 8193}, 400, "at most 8,192"),
        ({"input": "a", "dimensions": 0}, 400, "dimensions must be"),
        ({"input": "a", "truncate_prompt_tokens": 5}, 400, "Set truncate"),
        ({"input": [[2, 9999, 3]]}, 400, "not a token id"),
        ({"input": ["a", 1]}, 400, "input is invalid"),
    ],
)
def test_limits(server, body, status, words):
    response = server.ask("/v1/embeddings", {"model": "bert", **body})
    assert (response.status, words in response.text) == (status, True), response.text


def test_a_long_query_cannot_be_copied_for_thousands_of_documents(server):
    body = {"model": server.reranker, "query": "a" * (1 << 20), "documents": [""] * 17, "truncate": True}
    response = server.ask("/v1/rerank", body)
    assert (response.status, "at most 16 documents" in response.text) == (400, True), response.text


def test_each_model_says_what_it_is_for(server, tiny):
    assert "is not an embedding model" in server.ask("/v1/embeddings", {"model": tiny().name, "input": "a"}).text
    chat = {"model": "bert", "messages": [{"role": "user", "content": "Hi"}]}
    assert "use /v1/embeddings" in server.ask("/v1/chat/completions", chat).text
    cards = json.loads(server.ask("/v1/models").text)["data"]
    assert [(card["kind"], card["meta"]["n_ctx"]) for card in cards] == [
        ("embedding", 300),
        ("reranking", 300),
        ("chat", 1024),
    ]


def test_the_lines_of_a_batch_name_their_models(embedder, reranker, tiny, llm, tmp_path):
    lines = [
        {"url": "/v1/embeddings", "body": {"model": "bert", "input": "the fox"}},
        {"model": reranker().name, "query": "fox", "documents": TEXTS[:3]},
        {"model": tiny().name, "prompt": "Hi", "max_tokens": 5},
        {"model": "missing", "input": "the fox"},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out, models = tmp_path / "out.jsonl", (embedder(), reranker(), tiny())
    assert forerun("batch", *models, source, out)[0] == 0
    vector, ranking, chat, missing = (json.loads(line)["response"] for line in out.read_text().splitlines())
    assert vector["body"]["data"][0]["embedding"] == LLM(embedder()).embed("the fox").tolist()
    assert ranking["body"]["results"][0]["index"] == LLM(reranker()).rerank("fox", TEXTS[:3])[0].index
    wanted = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=5).message["content"]
    assert chat["body"]["choices"][0]["message"]["content"] == wanted
    assert missing["status_code"] == 404
    status, _, log = forerun("batch", *models[:2], source, out)
    assert (status, "made in another way" in log) == (2, True)


def test_a_batch_embeds_the_lines_of_a_text(embedder, tmp_path):
    (source := tmp_path / "in.txt").write_text(f"the fox\n{TOO_LONG}\n")
    out = tmp_path / "out.jsonl"
    assert forerun("batch", embedder(), source, out, "--embed", "--truncate")[0] == 0
    found = [json.loads(line)["response"]["body"]["data"][0]["embedding"] for line in out.read_text().splitlines()]
    assert found == LLM(embedder()).embed(["the fox", TOO_LONG], truncate=True).tolist()
