"""What a call returns."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeAlias

from forerun.notebook import reply_html

FinishReason: TypeAlias = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Timings:
    """llama.cpp's fields, and evicted_n. Times are those of the steps that the request took part in."""

    prompt_n: int  # tokens that were computed
    prompt_ms: float  # up to the first token of the reply
    predicted_n: int
    predicted_ms: float  # from the first token to the last, so it covers predicted_n - 1 tokens
    draft_n: int
    draft_n_accepted: int
    cache_n: int = 0  # those before them, which came from the prompt cache
    evicted_n: int = 0  # tokens of the text that a KV budget has dropped from each head

    @property
    def prompt_per_second(self) -> float:
        return 1000 * self.prompt_n / self.prompt_ms if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        return 1000 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_ms else 0.0

    @property
    def prompt_per_token_ms(self) -> float:
        return self.prompt_ms / max(1, self.prompt_n)

    @property
    def predicted_per_token_ms(self) -> float:
        return self.predicted_ms / max(1, self.predicted_n - 1)

    def to_dict(self) -> dict[str, float]:
        rates = ("prompt_per_second", "prompt_per_token_ms", "predicted_per_second", "predicted_per_token_ms")
        return asdict(self) | {name: getattr(self, name) for name in rates}


@dataclass(frozen=True)
class TokenLogprobs:
    """Under the model's own distribution, before any sampling option."""

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # by token id, likeliest first


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int] = field(repr=False)  # with the token that ended the reply, whose text is left out
    finish_reason: FinishReason
    timings: Timings = field(repr=False)
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    # The same text as a turn of the chat, in OpenAI's form: its reasoning, content and tool calls apart.
    message: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    _parse: Callable[[str], Any] | None = field(default=None, repr=False, compare=False)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each has an id and a function, with its name and its arguments as JSON text."""
        return list((self.message or {}).get("tool_calls", ()))

    @property
    def parsed(self) -> Any:
        """The answer, as the type that json_schema named or as plain data. None if there is no whole answer."""
        return self._parse(self.message["content"]) if self._parse and self.message else None

    def to_dict(self) -> dict[str, Any]:
        public = asdict(replace(self, message=None, _parse=None))
        fields = {name: value for name, value in public.items() if value is not None}
        return fields | {"timings": self.timings.to_dict()}

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        message = self.message or {"content": self.text}
        calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in self.tool_calls]
        answer = "\n".join(filter(None, [message["content"], *calls]))
        timings = self.timings
        footer = f"{self.finish_reason} · {timings.predicted_n} tokens · {timings.predicted_per_second:.1f} tokens/s"
        return reply_html(answer, message.get("reasoning_content"), footer)
