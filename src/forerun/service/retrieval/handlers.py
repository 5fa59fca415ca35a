"""/v1/embeddings and /v1/rerank."""

import base64
import secrets
from dataclasses import asdict
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, Field, StrictInt

from forerun.errors import OptionError
from forerun.options.fields import Params
from forerun.options.params import EmbeddingParams, RerankParams
from forerun.service.bodies import MAX_BODY_BYTES
from forerun.service.errors import ApiError
from forerun.service.fields import refusal
from forerun.service.openai.body import Parsed
from forerun.service.reply import Json, Reply
from forerun.service.retrieval.reply import check_count, reply_to
from forerun.service.served import Client, ServedModel

Group = TypeVar("Group", bound=Params)
Texts: TypeAlias = Annotated[list[str], Field(fail_fast=True)]
_Ids: TypeAlias = Annotated[list[StrictInt], Field(fail_fast=True)]

_OTHER_CUTS = ("truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc")


class _EmbeddingsBody(Parsed):
    input: str | Texts | _Ids | Annotated[list[_Ids], Field(fail_fast=True)]
    encoding_format: Literal["float", "base64"] | None = None


class _Document(BaseModel):
    text: str


class _RerankBody(Parsed):
    query: str
    documents: Annotated[list[str | _Document], Field(fail_fast=True)]
    return_documents: bool | None = None


def params_in(fields: dict[str, Any], group: type[Group]) -> Group:
    for name in filter(fields.get, _OTHER_CUTS):
        raise refusal(name, "Set truncate to true, which cuts at the model's own length")
    for name in group.definitions().keys() & fields.keys():
        try:
            group.check(name, fields[name])
        except OptionError as error:
            raise ApiError(400, f"{name} {error.complaint}", param=name) from None
    return group.among(fields)


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def embeddings(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    embedder = model.runtime.retriever.embedder
    body = _EmbeddingsBody.parse(data)
    params = params_in(body.extra, EmbeddingParams)
    is_one = isinstance(body.input, str) or any(isinstance(item, int) for item in body.input[:1])
    inputs: list[Any] = [body.input] if is_one else list(body.input)
    check_count(inputs, "input")
    are_ids = any(isinstance(item, list) for item in inputs[:1])
    requests = embedder.prepare_ids(inputs, params) if are_ids else embedder.prepare(inputs, params)

    def describe(tokens: int) -> Json:
        vectors = embedder.vectors(requests, params)
        if body.encoding_format == "base64":
            written = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            written = vectors.tolist()
        listed = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        return {"object": "list", "data": listed, "model": model.runtime.name, "usage": _usage(tokens)}

    return reply_to(requests, describe)


def _check_repeats(question: str, documents: int) -> None:
    """Each document is read with a copy of it, so a small body could ask for gigabytes."""
    if len(question) * documents > MAX_BODY_BYTES:
        message = f"With so long a query, send at most {MAX_BODY_BYTES // len(question):,} documents at a time."
        raise ApiError(400, message, param="documents")


def rerank(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    reranker = model.runtime.retriever.reranker
    body = _RerankBody.parse(data)
    params = params_in(body.extra, RerankParams)
    check_count(body.documents, "documents")
    _check_repeats(body.query + (params.instruction or ""), len(body.documents))
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    requests = reranker.prepare(body.query, texts, params)
    for request in requests:
        request.scope = client.scope(body.extra)

    def describe(tokens: int) -> Json:
        results = [asdict(ranked) for ranked in reranker.ranking(requests, params)]
        for result in results if body.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        envelope = {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "model": model.runtime.name}
        return envelope | {"results": results, "usage": _usage(tokens)}

    return reply_to(requests, describe)
