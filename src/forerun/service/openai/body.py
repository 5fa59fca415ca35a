"""The bodies of OpenAI's chat and completions requests."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, StrictInt, ValidationError

from forerun.service.bodies import json_object, with_characters_mended
from forerun.service.errors import ApiError
from forerun.service.fields import Setting, call_options, refusal
from forerun.text.effort import LEVELS

MAX_CHOICES = 64
_MAX_ALTERNATIVES = 20
# Some coding agents start with this line. Its checksum changes with each request, and would defeat the prompt cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")

_VERBOSITY = {"low": "Keep your answers brief.", "medium": None, "high": "Give thorough and detailed answers."}

# Without fail_fast, a million bad items would make a million error objects.
Objects: TypeAlias = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_Ids: TypeAlias = Annotated[list[StrictInt], Field(fail_fast=True)]


def answer_format(given: object, field: str) -> Iterator[Setting]:
    """The schema may stand one level down, as in chat, or beside the type."""
    match given:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **beside}} | {
            "type": "json_schema" | "json_object",
            "schema": dict(schema),
            **beside,
        }:
            yield Setting(field, "json_schema", schema, is_strict=beside.get("strict") is True)
        case {"type": "json_object"}:
            yield Setting(field, "json_schema", {"type": "object"})
        case {"type": "regex", "regex": str(regex)}:
            yield Setting(field, "regex", regex)
        case _ if given and given != {"type": "text"}:
            kinds = "text, json_object, json_schema (with a schema) or regex (with a regex)"
            raise ApiError(400, f"{field} must have the type {kinds}.", param=field)


def check_effort(effort: object, field: str) -> None:
    if effort and effort not in LEVELS:
        raise ApiError(400, f"{field} must be one of {', '.join(LEVELS)}, not {effort!r:.40}.", param=field)


def _as_sent_to_the_model(message: dict[str, Any]) -> dict[str, Any]:
    match message:
        case {"role": "system" | "developer", "content": str(text)}:
            return message | {"content": _BILLING_LINE.sub("", text)}
        case {"role": "system" | "developer", "content": [{"text": str(text)} as first, *rest]}:
            return message | {"content": [{**first, "text": _BILLING_LINE.sub("", text)}, *rest]}
    return message


class Parsed(BaseModel):
    model_config = ConfigDict(extra="allow")  # fields.py reads those

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.of(json_object(with_characters_mended(body)))

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            field = str(fault["loc"][0]) if fault["loc"] else None
            raise ApiError(400, f"{field or 'The body'} is invalid: {fault['msg']}.", param=field) from None

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(Parsed):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    show_drafts: bool | None = None
    response_format: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)

    def options(self, *nested: Setting) -> dict[str, Any]:
        return call_options(self.extra, [*answer_format(self.response_format, "response_format"), *nested])


class Thinking(BaseModel):
    """As Anthropic's API has it."""

    type: str = "enabled"
    budget_tokens: Any = None
    display: str | None = None


class Reasoning(BaseModel):
    """As the Responses API has it, and OpenRouter's."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: Any = None


class ChatBody(Body):
    messages: Objects
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=_MAX_ALTERNATIVES)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | str | None = None
    include_reasoning: bool | None = None
    _sources: Sequence[str] = PrivateAttr(())

    def with_sources(self, sources: Sequence[str]) -> Self:
        """For a translation of another API's body: the field there from which each message came."""
        self._sources = sources
        return self

    @property
    def sources(self) -> Sequence[str]:
        return self._sources

    @property
    def shows_reasoning(self) -> bool:
        is_excluded = (self.reasoning and self.reasoning.exclude) or (
            self.thinking and self.thinking.display == "omitted"
        )
        return self.include_reasoning is not False and not is_excluded

    def turns(self) -> list[dict[str, Any]]:
        return list(map(_as_sent_to_the_model, self.messages))

    @property
    def instruction(self) -> str | None:
        """For the end of the system prompt."""
        return _VERBOSITY[self.verbosity or "medium"]

    def options(self, *nested: Setting) -> dict[str, Any]:
        if self.add_special_tokens:
            raise refusal("add_special_tokens", "The chat template writes those that the model expects")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(
                400,
                "continue_final_message and add_generation_prompt exclude each other.",
                param="add_generation_prompt",
            )
        budgets = [
            Setting("thinking.budget_tokens", "reasoning_budget", self.thinking and self.thinking.budget_tokens),
            Setting("reasoning.max_tokens", "reasoning_budget", self.reasoning and self.reasoning.max_tokens),
        ]
        own = self.model_dump(include={"tool_choice", "parallel_tool_calls", "continue_final_message"})
        own |= {"tools": self.tools, "logprobs": self.top_logprobs or (0 if self.logprobs else None)}
        if self.max_tool_calls == 1:
            own["parallel_tool_calls"] = False
        elif self.max_tool_calls and self.tools and self.parallel_tool_calls is not False:
            raise refusal("max_tool_calls", "A reply makes one call or any number: set it to 1, or drop it")
        return super().options(*budgets, *nested) | own

    def template_variables(self) -> dict[str, Any]:
        reasoning = self.reasoning or Reasoning()
        efforts = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": reasoning.effort,
            "think": self.think if isinstance(self.think, str) else None,
        }
        for field, level in efforts.items():
            check_effort(level, field)
        effort = next(filter(None, efforts.values()), None)
        switches = [
            self.enable_thinking,
            self.think if isinstance(self.think, bool) else None,
            reasoning.enabled,
            self.thinking and self.thinking.type != "disabled",
            effort and effort != "none",
        ]
        variables = {
            "enable_thinking": next((switch for switch in switches if isinstance(switch, bool)), None),
            "reasoning_effort": effort,
            "add_generation_prompt": None if self.continue_final_message else self.add_generation_prompt,
        }
        given = {name: value for name, value in variables.items() if value is not None}
        return given | (self.chat_template_kwargs or {})


class CompletionBody(Body):
    prompt: str | _Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[_Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=_MAX_ALTERNATIVES)
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None

    def options(self, *nested: Setting) -> dict[str, Any]:
        if (self.best_of or 1) > (self.n or 1):
            raise refusal("best_of", "Ask for n choices, with logprobs")
        return super().options(*nested) | {"logprobs": self.logprobs}

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = list(self.prompt) if several else [self.prompt]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"A request may have at most {MAX_CHOICES} choices: prompts times n.", param="prompt")
        return prompts
