"""The bodies of Ollama's requests."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from forerun.errors import OptionError
from forerun.options.params import PoolParams
from forerun.service.errors import ApiError
from forerun.service.fields import refusal, warn_once
from forerun.service.openai.body import ChatBody, Objects, Parsed
from forerun.service.retrieval.handlers import Texts


def keep_alive_in(fields: Mapping[str, Any]) -> float | None:
    """In seconds."""
    given = fields.get("keep_alive")
    try:
        seconds: float | None = PoolParams.check("keep_alive", None if given == "" else given)
    except OptionError as error:
        raise ApiError(400, f"keep_alive {error.complaint}", param="keep_alive") from None
    return seconds


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    """Its clients leave out what is empty, and name a result's tool in place of its call."""
    turn = {"content": "", **message}
    if isinstance(role := turn.get("role"), str):
        turn["role"] = role.lower()
    if name := turn.pop("tool_name", None):
        turn["name"] = name
    return turn


class _Body(Parsed):
    stream: bool | None = None
    format: dict[str, Any] | Literal["json", ""] | None = None
    think: bool | str | None = None
    options: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def _sampling(self) -> dict[str, Any]:
        """The options that set up Ollama's runner, such as num_ctx, are passed over as unknown fields are."""
        options = dict(self.options or {})
        if options.get("num_predict") in (0, -2):  # two more of its ways to set no limit
            del options["num_predict"]
        if (window := options.pop("repeat_last_n", None)) == 0:
            options["repeat_penalty"] = 1
        elif window not in (None, -1) and options.get("repeat_penalty", 1) != 1:
            warn_once("repeat_last_n is passed over: the repetition penalty covers the whole text.")
        return options

    def _as_chat(self, messages: list[dict[str, Any]], **more: object) -> ChatBody:
        schema = {"type": "object"} if self.format == "json" else self.format or None
        own = {"messages": messages, "stream": self.stream is not False, "think": self.think, "json_schema": schema}
        scores = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs if self.logprobs else None}
        given = {name: value for name, value in (own | scores | more).items() if value is not None}
        return ChatBody.of(self.extra | self._sampling() | given | {"n": 1})


class OllamaChatBody(_Body):
    messages: Objects | None = None
    tools: list[Any] | None = None

    def as_chat(self) -> ChatBody:
        turns = list(map(_turn, self.messages or ()))
        last = turns[-1]
        goes_on = last.get("role") == "assistant" and bool(last["content"]) and not last.get("tool_calls")
        return self._as_chat(turns, tools=self.tools or None, continue_final_message=goes_on or None)


class GenerateBody(_Body):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    template: str | None = None
    context: Annotated[list[StrictInt], Field(fail_fast=True)] | None = None

    def as_chat(self) -> ChatBody:
        if self.template:
            raise refusal("template", "A request cannot supply one: write the prompt yourself, and set raw")
        if self.raw and (self.system or self.context):
            raise ApiError(400, "With raw there is no template, so system and context cannot work.", param="raw")
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return self._as_chat([*opening, {"role": "user", "content": self.prompt or ""}])


class EmbedBody(Parsed):
    input: str | Texts | None = None


class OldEmbedBody(Parsed):
    prompt: str | None = None
