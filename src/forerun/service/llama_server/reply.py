"""The response of /completion and /infill."""

from forerun.engine.suggestion import Suggestion
from forerun.service.errors import ApiError
from forerun.service.llama_server.body import SamplingBody
from forerun.service.openai.choices import scored_token
from forerun.service.openai.errors import error_body
from forerun.service.reply import Event, Json, StreamableReply


def _picked(body: Json, paths: list[str]) -> Json:
    """A path such as timings/prompt_n becomes one key."""
    picked = {}
    for path in paths:
        value: object = body
        for key in path.split("/", 4):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked


class SuggestionReply(StreamableReply):
    """`settings` are echoed. With `only_reads`, the one token that reading the prompt made is left out."""

    def __init__(self, request: Suggestion, body: SamplingBody, settings: Json, *, only_reads: bool) -> None:
        super().__init__([request], streamed=bool(body.stream))
        self._request = request
        self._body = body
        self._settings = settings
        self._only_reads = only_reads
        self._taken = 0

    def whole(self) -> Json:
        return self._last(self._news(with_tokens=bool(self._body.return_tokens)))

    def events(self) -> tuple[list[Event], bool]:
        done = self._request.done  # first: the engine may add pieces at any time
        news = self._news(with_tokens=True)
        objects = [news] if news["tokens"] else []
        if done:
            objects.append(self._last(self._news(with_tokens=True)))
        return list(map(Event, objects)), done

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error_body(error))]

    def _news(self, *, with_tokens: bool) -> Json:
        request, start = self._request, self._taken
        self._taken = end = 0 if self._only_reads else len(request.pieces)
        first = request.prompt_length
        news = {
            "index": 0,
            "content": "".join(request.pieces[start:end]),
            "tokens": request.tokens[first + start : first + end].tolist() if with_tokens else [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": end,
            "tokens_evaluated": first,
        }
        if scores := request.logprobs(start, end):
            tokenizer = request.shape.tokenizer
            news["completion_probabilities"] = [scored_token(tokenizer, score, with_ids=True) for score in scores]
        return news

    def _last(self, news: Json) -> Json:
        request, completion = self._request, self._request.completion()
        has_ended = completion.finish_reason == "stop" and not request.is_cut and not self._only_reads
        body = news | {
            "stop": True,
            "model": self._settings["model"],
            "generation_settings": self._settings,
            "prompt": request.shape.tokenizer.written(request.tokens[: request.prompt_length]),
            "has_new_line": "\n" in completion.text,
            "truncated": False,
            "stop_type": "word" if request.stop_string else "eos" if has_ended else "limit",
            "stopping_word": request.stop_string or "",
            "tokens_cached": completion.timings.cache_n,
            "timings": completion.timings.to_dict(),
        }
        return _picked(body, self._body.response_fields) if self._body.response_fields else body
