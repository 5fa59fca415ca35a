"""The bodies of OpenAI's requests. Fields that only give hints are passed over."""

import re
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from forerun.options import CallOptions, definitions
from forerun.server.bodies import json_object
from forerun.server.failure import HttpError

MAX_CHOICES = 64
_MAX_STOPS, _MAX_STOP_LENGTH = 32, 256
_MAX_ALTERNATIVES = 20
_OTHER_NAMES = {
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}
_OTHER_CONSTRAINTS = ("grammar", "guided_choice", "guided_grammar", "structured_outputs")
# Some coding agents start with this line. Its checksum changes with each request, and would defeat the prompt cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")

# Without fail_fast, a million bad items would make a million error objects.
Objects: TypeAlias = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_Ids: TypeAlias = Annotated[list[StrictInt], Field(fail_fast=True)]


def _answer_format(given: dict[str, Any]) -> dict[str, Any]:
    """As options. The schema may stand one level down, as in chat, or beside the type."""
    match given:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema" | "json_object",
            "schema": dict(schema),
        }:
            return {"json_schema": schema}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "regex", "regex": str(regex)}:
            return {"regex": regex}
    if given.get("type", "text") == "text":
        return {}
    raise HttpError(
        400,
        "response_format must have the type text, json_object, json_schema (with a schema) or regex (with a regex).",
        param="response_format",
    )


def _as_sent_to_the_model(message: dict[str, Any]) -> dict[str, Any]:
    match message:
        case {"role": "system" | "developer", "content": str(text)}:
            return message | {"content": _BILLING_LINE.sub("", text)}
        case {"role": "system" | "developer", "content": [{"text": str(text)} as first, *rest]}:
            return message | {"content": [{**first, "text": _BILLING_LINE.sub("", text)}, *rest]}
        case {"role": "assistant", "content": [{"type": "refusal", "refusal": str(text)}]}:
            return message | {"content": text}
        case {"role": "assistant", "refusal": str(text)} if not message.get("content"):
            return message | {"content": text}
    return message


class Parsed(BaseModel):
    model_config = ConfigDict(extra="allow")  # Forerun's own options, which options.py checks

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.of(json_object(body))

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            field = str(fault["loc"][0]) if fault["loc"] else None
            raise HttpError(400, f"{field or 'The body'} is invalid: {fault['msg']}.", param=field) from None

    def own_options(self) -> dict[str, Any]:
        """With other servers' names for them, and those that must be refused."""
        known = {*definitions(CallOptions), *_OTHER_NAMES, *_OTHER_CONSTRAINTS}
        return {name: value for name, value in (self.model_extra or {}).items() if name in known}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(Parsed):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    show_drafts: bool | None = None
    response_format: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)

    def options(self) -> Any:
        extra = self.model_extra or {}
        if param := next((name for name in _OTHER_CONSTRAINTS if extra.get(name)), None):
            raise HttpError(
                400, f"Forerun does not read {param}. Use response_format: a schema or a regex.", param=param
            )
        options = {name: extra[name] for name in definitions(CallOptions) if name in extra}
        options |= _answer_format(self.response_format or {})
        options |= {ours: extra[theirs] for theirs, ours in _OTHER_NAMES.items() if extra.get(theirs) is not None}
        # JSON has one kind of number, and some clients say "no limit" with their largest.
        options |= {name: int(value) for name, value in options.items() if type(value) is float and value.is_integer()}
        if type(options.get("max_tokens")) is int:
            options["max_tokens"] = min(options["max_tokens"], 1 << 30)
        if type(seed := options.get("seed")) is int and seed < -1:  # OpenAI's are signed
            options["seed"] = seed % 2**64
        stops = stop if isinstance(stop := options.get("stop"), list) else [stop]
        if len(stops) > _MAX_STOPS or any(isinstance(each, str) and len(each) > _MAX_STOP_LENGTH for each in stops):
            raise HttpError(400, f"stop may have {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters.", param="stop")
        return options | {"stop": [each for each in stops if each not in (None, "")]}


class ChatBody(Body):
    messages: Objects
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=_MAX_ALTERNATIVES)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None

    def turns(self) -> list[dict[str, Any]]:
        return list(map(_as_sent_to_the_model, self.messages))

    def options(self) -> Any:
        extra = self.model_extra or {}
        if param := next((name for name in ("audio", "web_search_options") if extra.get(name) is not None), None):
            raise HttpError(400, f"Forerun only writes text, by itself. Drop {param}.", param=param)
        if self.functions:
            raise HttpError(400, "Forerun does not read the older functions. Send them as tools.", param="functions")
        for content in (message.get("content") for message in self.turns()):
            for part in content if isinstance(content, list) else ():
                if isinstance(part, dict) and (kind := part.get("type", "text")) not in ("text", "input_text"):
                    raise HttpError(400, f"Forerun reads only text, not parts of type {kind!r:.40}.", param="messages")
        tools = {"tools": self.tools, "tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        return super().options() | tools | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}

    def template_variables(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        thinking = {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return thinking | (self.chat_template_kwargs or {})


class CompletionBody(Body):
    prompt: str | _Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[_Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=_MAX_ALTERNATIVES)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def options(self) -> Any:
        if (self.best_of or 1) > (self.n or 1):
            raise HttpError(400, "Forerun does not support best_of. Ask for n choices, with logprobs.", param="best_of")
        if self.suffix:
            raise HttpError(
                400, "Forerun does not support suffix. Put the model's own markers in the prompt.", param="suffix"
            )
        return super().options() | {"logprobs": self.logprobs}

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = list(self.prompt) if several else [self.prompt]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise HttpError(400, f"A request may have at most {MAX_CHOICES} choices: prompts times n.", param="prompt")
        return prompts
