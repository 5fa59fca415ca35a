"""/v1/chat/completions, /v1/completions and /v1/models."""

import secrets
import time
from collections.abc import Sequence

from forerun.engine.builder import TokenizedPrompt
from forerun.engine.generation import Generation
from forerun.engine.scored import ScoredGeneration
from forerun.service.fields import check_stop_ids, refusal
from forerun.service.infill import infill_generation
from forerun.service.listing import Listed
from forerun.service.openai.body import ChatBody, CompletionBody
from forerun.service.openai.choices import ChatChoice, TextChoice
from forerun.service.openai.generations import chat_generations, for_each_choice
from forerun.service.openai.reply import ChoicesReply
from forerun.service.reply import Json, Reply
from forerun.service.served import Client, ServedModel
from forerun.text.tokenizer import Tokenizer


def _envelope(model: ServedModel, prefix: str, kind: str) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": model.runtime.name,
    }


def _written(prompt: str | list[int], tokenizer: Tokenizer) -> str:
    return prompt if isinstance(prompt, str) else tokenizer.written(prompt)


def chat(model: ServedModel, data: bytes, client: Client) -> Reply:
    body = ChatBody.parse(data)
    choices = [
        ChatChoice(index, request, model.runtime.tokenizer, shows_reasoning=body.shows_reasoning)
        for index, request in enumerate(chat_generations(model, body, client))
    ]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return ChoicesReply(choices, body, _envelope(model, "chatcmpl", kind))


def completions(model: ServedModel, data: bytes, client: Client) -> Reply:
    body = CompletionBody.parse(data)
    builder, tokenizer = model.runtime.builder, model.runtime.tokenizer
    options = model.presets.under(body.options())
    check_stop_ids(body.extra, builder.vocab_size)
    scored = bool(body.echo) and body.logprobs is not None
    prompt_only = scored and options.get("max_tokens") == 0
    if prompt_only:
        options |= {"max_tokens": 1, "ignore_eos": True, "stop": None}
    each_params = for_each_choice(builder.params(options), body.n)
    choices: list[TextChoice] = []
    for prompt in body.prompts():
        if body.suffix and (body.echo or not isinstance(prompt, str)):
            raise refusal("suffix", "It needs a prompt that is text, and no echo")
        ids = [] if body.suffix else builder.token_ids(prompt, add_special=body.add_special_tokens is not False)
        echo = _written(prompt, tokenizer) if body.echo else None
        for params in each_params:
            if body.suffix:
                request = infill_generation(model, params, prompt, body.suffix)
            else:
                request = builder.generation(TokenizedPrompt(ids), params, ScoredGeneration if scored else Generation)
            request.scope = client.scope(body.extra)
            choices.append(TextChoice(len(choices), request, tokenizer, echo, prompt_only))
    return ChoicesReply(choices, body, _envelope(model, "cmpl", "text_completion"))


def model_card(model: Listed) -> Json:
    card = model.card
    return {
        "id": model.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "forerun",
        "max_model_len": model.ctx_size,
        "kind": card.kind,
        "meta": {
            "n_ctx": model.ctx_size,
            "n_ctx_train": card.context,
            "n_params": card.parameters,
            "size": card.nbytes,
        },
    }


def model_list(models: Sequence[Listed]) -> Json:
    def for_typesafe(model: Listed) -> Json:
        date = time.strftime("%Y-%m-%d", time.gmtime(model.card.modified))
        return {"name": model.name, "description": "Served by Forerun.", "release_date": date}

    return {"object": "list", "data": list(map(model_card, models)), "models": list(map(for_typesafe, models))}
