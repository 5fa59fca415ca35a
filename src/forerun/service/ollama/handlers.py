"""/api/chat, /api/generate, /api/embed and /api/embeddings."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.engine.builder import TokenizedPrompt
from forerun.engine.generation import Generation
from forerun.options.params import EmbeddingParams
from forerun.retrieval.embedder import normalized
from forerun.service.infill import infill_generation
from forerun.service.ollama.body import EmbedBody, GenerateBody, OldEmbedBody, OllamaChatBody
from forerun.service.ollama.reply import OllamaReply, as_message, as_response, envelope, nanoseconds
from forerun.service.openai.body import ChatBody
from forerun.service.openai.generations import chat_generations, chat_prompt
from forerun.service.reply import Json, Reply
from forerun.service.retrieval.handlers import params_in
from forerun.service.retrieval.reply import check_count, reply_to
from forerun.service.served import Client, ServedModel
from forerun.text.messages import mended

_WORDING = {"/api/chat": as_message, "/api/generate": as_response}


def _without_work(path: str, model: str, reason: str) -> Json:
    return envelope(model) | _WORDING[path]() | {"done": True, "done_reason": reason}


def farewell(path: str, fields: Mapping[str, Any], model: str) -> Json | None:
    """The answer to a request whose keep_alive is 0, if it asks for nothing else."""
    has_work = any(fields.get(name) for name in ("messages", "prompt", "suffix"))
    return _without_work(path, model, "unload") if path in _WORDING and not has_work else None


def chat(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    body = OllamaChatBody.parse(data)
    if not body.messages:
        return _without_work("/api/chat", model.runtime.name, "load")
    translated = body.as_chat()
    [request] = chat_generations(model, translated, client)
    return OllamaReply(request, translated, client, model.runtime.name, as_message)


def generate(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    body = GenerateBody.parse(data)
    if not (body.prompt or body.suffix):
        return _without_work("/api/generate", model.runtime.name, "load")
    translated = body.as_chat()
    request = _generation(model, body, translated)
    request.scope = client.scope(body.extra)
    return OllamaReply(request, translated, client, model.runtime.name, as_response, with_context=not body.raw)


def _generation(model: ServedModel, body: GenerateBody, translated: ChatBody) -> Generation:
    builder, tokenizer = model.runtime.builder, model.runtime.tokenizer
    options = model.presets.under(translated.options())
    params = builder.params(options)
    if body.suffix:
        return infill_generation(model, params, body.prompt or "", body.suffix)
    if body.raw or not tokenizer.chat_template:
        text = "\n\n".join(filter(None, (body.system, body.prompt)))
        prompt = TokenizedPrompt(builder.token_ids(mended(text)))
    else:
        prompt = chat_prompt(model, translated, options)
    if body.context:
        repeats_bos = prompt.ids[0] == tokenizer.named_id("bos_token") and tokenizer.add_bos
        prompt = replace(prompt, ids=[*body.context, *prompt.ids[repeats_bos:]], opening=0, system=())
    return builder.generation(prompt, params)


def embed(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    """It cuts long texts unless it is told not to, and always normalises."""
    embedder, load_seconds = model.runtime.retriever.embedder, time.monotonic() - client.asked_at
    body = EmbedBody.parse(data)
    fields = {
        name: value for name, value in body.extra.items() if value is not None and (name, value) != ("dimensions", 0)
    }
    params = params_in({"truncate": True} | fields, EmbeddingParams)
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input or ())
    check_count(texts, "input")
    requests = embedder.prepare(texts, params)

    def describe(tokens: int) -> Json:
        return {
            "model": model.runtime.name,
            "embeddings": normalized(embedder.vectors(requests, params)).tolist(),
            "total_duration": nanoseconds(time.monotonic() - client.asked_at),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": tokens,
        }

    return reply_to(requests, describe)


def embeddings(model: ServedModel, data: bytes, client: Client) -> Reply | Json:
    embedder, body = model.runtime.retriever.embedder, OldEmbedBody.parse(data)
    params = params_in(body.extra, EmbeddingParams)
    requests = embedder.prepare([body.prompt] if body.prompt else [], params)
    return reply_to(requests, lambda tokens: {"embedding": embedder.vectors(requests, params).ravel().tolist()})
