"""/completion, /infill, /tokenize, /detokenize, /apply-template and /props."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from forerun import __version__
from forerun.checks import check_token_ids
from forerun.engine.builder import TokenizedPrompt
from forerun.engine.engine import MAX_RUNNING
from forerun.engine.generation import Generation
from forerun.engine.suggestion import Suggestion
from forerun.options import ChatOptions
from forerun.options.params import CallParams, SamplingParams
from forerun.service.errors import ApiError
from forerun.service.fields import check_stop_ids
from forerun.service.infill import infill_generation
from forerun.service.listing import Details, Listed
from forerun.service.llama_server.body import CompletionBody, DetokenizeBody, InfillBody, SamplingBody, TokenizeBody
from forerun.service.llama_server.reply import SuggestionReply
from forerun.service.openai.body import ChatBody
from forerun.service.openai.generations import chat_prompt
from forerun.service.presets import Presets
from forerun.service.reply import Json, Reply
from forerun.service.served import Client, ServedModel
from forerun.text.infill import OtherFile
from forerun.text.messages import mended
from forerun.text.tokenizer import Tokenizer

_MOST_CHARACTERS = 2 << 20  # to tokenise, which takes a hundred times as many bytes
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "ignore_eos")


def _settings(params: SamplingParams) -> Json:
    return {name: getattr(params, name) for name in _SAME_NAMES} | {
        "n_predict": -1 if params.max_tokens is None else params.max_tokens,
        "repeat_penalty": params.repetition_penalty,
        "seed": -1 if params.seed is None else params.seed,
        "stop": [stop for stop in params.stop or () if isinstance(stop, str)],
    }


def _reply(model: ServedModel, body: SamplingBody, client: Client, make: Callable[[CallParams], Generation]) -> Reply:
    runtime = model.runtime
    check_stop_ids(body.extra, runtime.vocab_size)
    params = runtime.builder.params(model.presets.under(body.options()))
    only_reads = params.max_tokens == 0  # so that the prompt cache has it
    request = make(replace(params, max_tokens=1) if only_reads else params)
    assert isinstance(request, Suggestion)
    request.scope = client.scope(body.extra)
    request.least_indent = body.n_indent or 0
    request.most_seconds = (body.t_max_predict_ms or 0) / 1000
    settings = _settings(params) | {"model": runtime.name, "n_ctx": runtime.ctx_size}
    return SuggestionReply(request, body, settings, only_reads=only_reads)


def completion(model: ServedModel, data: bytes, client: Client) -> Reply:
    body, builder = CompletionBody.parse(data), model.runtime.builder
    parts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(parts) > 1 and all(isinstance(part, str) for part in parts):
        raise ApiError(400, "This route takes one prompt. Send several to /v1/completions.", param="prompt")
    ids: list[int] = []
    for index, part in enumerate(parts):
        ids += builder.token_ids(mended(part), add_special=index == 0) if isinstance(part, str) else [part]
        if len(ids) > model.runtime.ctx_size:
            break  # for the builder to refuse
    return _reply(model, body, client, lambda params: builder.generation(TokenizedPrompt(ids), params, Suggestion))


def infill(model: ServedModel, data: bytes, client: Client) -> Reply:
    body = InfillBody.parse(data)
    prefix = body.input_prefix + (body.prompt or "")
    others = [OtherFile(chunk.filename, chunk.text) for chunk in body.input_extra or ()]

    def make(params: CallParams) -> Generation:
        return infill_generation(model, params, prefix, body.input_suffix, others, Suggestion)

    return _reply(model, body, client, make)


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    spelling = tokenizer.written_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def tokenize(model: ServedModel, data: bytes, client: Client) -> Json:
    body, tokenizer = TokenizeBody.parse(data), model.runtime.tokenizer
    if len(body.content) > _MOST_CHARACTERS:
        raise ApiError(400, f"content may have {_MOST_CHARACTERS:,} characters. Send it in parts.", param="content")
    ids = tokenizer.encode(mended(body.content), add_special=body.add_special, literal=not body.parse_special)
    return {"tokens": [{"id": token, "piece": _piece(tokenizer, token)} for token in ids] if body.with_pieces else ids}


def detokenize(model: ServedModel, data: bytes, client: Client) -> Json:
    ids = check_token_ids(DetokenizeBody.parse(data).tokens, model.runtime.vocab_size, "tokens")
    return {"content": model.runtime.tokenizer.written(ids)}


def apply_template(model: ServedModel, data: bytes, client: Client) -> Json:
    body = ChatBody.parse(data)
    ids = chat_prompt(model, body, cast(ChatOptions, body.options())).ids
    return {"prompt": model.runtime.tokenizer.written(ids)}


def props(model: Listed, details: Details, presets: Presets) -> Json:
    sampling = SamplingParams.among({**details.sampling, **presets.options})
    has_template = bool(details.template)
    return {
        "default_generation_settings": {"n_ctx": model.ctx_size, "params": _settings(sampling)},
        "total_slots": MAX_RUNNING,
        "model_alias": model.name,
        "model_path": model.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": details.template,
        "chat_template_caps": dict.fromkeys(
            ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls", "supports_system_role"),
            has_template,
        ),
        "bos_token": details.named_tokens.get("bos_token", ""),
        "eos_token": details.named_tokens.get("eos_token", ""),
        "build_info": f"forerun {__version__}",
    }
