"""The response of /api/chat and /api/generate."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from forerun.engine.generation import Generation
from forerun.service.errors import ApiError
from forerun.service.openai.body import ChatBody
from forerun.service.openai.choices import scored_token
from forerun.service.reply import Event, Json, StreamableReply
from forerun.service.served import Client
from forerun.text.messages import decoded


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def as_message(text: str = "", **more: object) -> Json:
    return {"message": {"role": "assistant", "content": text, **more}}


def as_response(text: str = "", **more: object) -> Json:
    return {"response": text, **more}


def envelope(model: str) -> Json:
    return {"model": model, "created_at": timestamp()}


class OllamaReply(StreamableReply):
    """`worded` is as_message or as_response. With `with_context`, the last object has all of the tokens."""

    is_json_lines = True

    def __init__(
        self,
        request: Generation,
        chat: ChatBody,
        client: Client,
        model: str,
        worded: Callable[..., Json],
        *,
        with_context: bool = False,
    ) -> None:
        super().__init__([request], streamed=bool(chat.stream))
        self._request = request
        self._reader = request.shape.reader()
        self._model = model
        self._worded = worded
        self._with_context = with_context
        self._asked_at = client.asked_at
        self._load_seconds = time.monotonic() - client.asked_at
        self._taken = 0
        self._calls_sent = 0

    def whole(self) -> Json:
        return self._object(self._news() or self._worded()) | self._ending()

    def events(self) -> tuple[list[Event], bool]:
        done = self._request.done  # first: the engine may add pieces at any time
        objects = [self._object(news)] if (news := self._news()) else []
        if done:
            objects.append(self._object(self._worded()) | self._ending())
        return list(map(Event, objects)), done

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error_body(error))]

    def keep_alive(self) -> list[Event]:
        return [Event(self._object(self._worded()))]

    def _object(self, news: Json) -> Json:
        return envelope(self._model) | news | {"done": False}

    def _news(self) -> Json | None:
        start, self._taken = self._taken, len(self._request.pieces)
        gains = self._reader.push(self._request.sections(start, self._taken))
        text, thinking = ("".join(new for block, new in gains if block.kind == kind) for kind in ("text", "reasoning"))
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", self._new_calls())) if value}
        tokenizer = self._request.shape.tokenizer
        scores = [scored_token(tokenizer, score) for score in self._request.logprobs(start, self._taken) or ()]
        if not (text or more or scores):
            return None
        return self._worded(text, **more) | ({"logprobs": scores} if scores else {})

    def _new_calls(self) -> list[Json]:
        """Arguments are an object here, so a call is sent once it is whole."""
        whole = list(enumerate(block for block in self._reader.calls if block.whole))[self._calls_sent :]
        self._calls_sent += len(whole)
        return [
            {"id": call.call_id, "function": {"index": index, "name": call.name, "arguments": decoded(call.text)}}
            for index, call in whole
        ]

    def _ending(self) -> Json:
        completion = self._request.completion()
        is_cut = completion.finish_reason != "stop" or self._reader.is_cut_off
        return {
            "done": True,
            "done_reason": "length" if is_cut else "stop",
            **({"context": self._request.tokens.tolist()} if self._with_context else {}),
            "total_duration": nanoseconds(time.monotonic() - self._asked_at),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": self._request.prompt_length,
            "prompt_eval_duration": nanoseconds(completion.timings.prompt_ms / 1000),
            "eval_count": completion.timings.predicted_n,
            "eval_duration": max(1, nanoseconds(completion.timings.predicted_ms / 1000)),  # clients divide by it
        }
