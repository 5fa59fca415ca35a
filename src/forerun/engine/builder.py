"""Turns prompts and chats into requests. Every front end makes its requests here."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar, cast

from forerun.cache.eviction_state import Protection
from forerun.checkpoint.types import Floats
from forerun.checks import check_token_ids
from forerun.engine.engine import Engine
from forerun.engine.generation import Generation
from forerun.engine.request import Request, Scoring
from forerun.errors import ArgumentError, ContextLengthError
from forerun.models.model_spec import ModelSpec
from forerun.options import CallOptions, ChatOptions
from forerun.options.params import CONSTRAINTS, CallParams
from forerun.replies.history import PromptBuilder
from forerun.replies.shape import ReplyKind, Shaper
from forerun.replies.system_prompt import with_default_system
from forerun.replies.tools import Tools
from forerun.runner.kv_budget import KvBudget
from forerun.speculation.choice import Drafters, inherited
from forerun.text.chat import ChatTemplate, Message
from forerun.text.messages import MessageError, ends_with_prefix
from forerun.text.spans import Span, Spelling

Result = TypeVar("Result")

_FOR_CHATS = ChatOptions.__annotations__.keys() - CallOptions.__annotations__.keys()


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: Sequence[int]
    reply: ReplyKind = "text"
    tools: Tools | None = None
    opening: int = 0  # this and the next are what a KV budget protects
    system: Sequence[Span] = ()


@dataclass(frozen=True)
class Prepared(Generic[Result]):
    """The requests of one call, and what makes its result once they have run."""

    requests: Sequence[Request]
    result: Callable[[], Result]


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


class RequestBuilder:
    """Checks all that users give, so that a request which it returns can run. Threads may share it."""

    def __init__(
        self,
        spec: ModelSpec,
        template: ChatTemplate,
        engine: Engine,
        drafters: Drafters,
        defaults: CallParams,
        ctx_size: int,
        kv_budget: KvBudget | None,
    ) -> None:
        self.template = template
        self.system_prompt = spec.system_prompt
        self._tokenizer = spec.tokenizer
        self.vocab_size = spec.network.config.vocab_size
        self._prompts = PromptBuilder(template, spec.tokenizer)
        self._shaper = Shaper(spec.tokenizer, self.vocab_size, spec.family.tool_format)
        self._engine = engine
        self.drafters = drafters
        self._defaults = defaults
        self._ctx_size = ctx_size
        self._kv_budget = kv_budget
        self._refusal = spec.why_no_text

    @property
    def defaults(self) -> CallParams:
        """The model's own, under those from loading."""
        return self._defaults

    def with_drafters(self, drafters: Drafters) -> Self:
        twin = copy.copy(self)
        twin.drafters = drafters
        return twin

    def completion(self, prompt: object, options: CallOptions) -> Generation:
        """Continues a text or a list of token ids, with no template."""
        if given := options.keys() & _FOR_CHATS:
            raise ArgumentError(f"A plain prompt has no template, so {min(given)} cannot work. Tools need messages.")
        return self.generation(TokenizedPrompt(self.token_ids(prompt)), self.params(options))

    def chat(
        self, messages: Sequence[Message], variables: Mapping[str, object] | None, options: ChatOptions
    ) -> Generation:
        """`variables` are for the template."""
        return self.generation(self.chat_prompt(messages, variables, options), self.params(options))

    def completion_or_chat(
        self, prompt: object, variables: Mapping[str, object] | None, options: ChatOptions
    ) -> Generation:
        if _is_chat(prompt):
            return self.chat(cast(Sequence[Message], prompt), variables, options)
        if variables:
            raise ArgumentError("chat_template_kwargs needs messages; a plain prompt has no template.")
        return self.completion(prompt, options)

    def scoring(
        self,
        prompt: TokenizedPrompt,
        first_row: int,
        on_logits: Callable[[int, Floats], None],
        protect: Sequence[str] = (),
    ) -> Scoring:
        request = Scoring(prompt.ids, self._engine.new_cache(), first_row, on_logits)
        request.protection = self._protection(prompt, protect)
        return request

    def params(self, options: CallOptions) -> CallParams:
        """A call's own options, over the model's defaults and those from loading."""
        own = {name: value for name, value in options.items() if name not in _FOR_CHATS}
        params = inherited(self._defaults, own).updated(own)
        check_token_ids(params.logit_bias or (), self.vocab_size, "logit_bias")
        check_token_ids((stop for stop in params.stop or () if isinstance(stop, int)), self.vocab_size, "stop")
        return params

    def token_ids(self, prompt: object, *, add_special: bool = True) -> list[int]:
        """Of a text, or of a list or array of ids."""
        if isinstance(prompt, str):
            self._tokenizer.refuse_beyond(prompt, self._ctx_size)
            return self._tokenizer.encode(prompt, add_special=add_special)
        if _is_chat(prompt):
            raise ArgumentError("The prompt is a list of messages: pass it to chat() or stream().")
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # NumPy and PyTorch arrays
        if isinstance(ids, bytes) or not isinstance(ids, Sequence):
            raise ArgumentError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
        if ids and isinstance(ids[0], str):
            raise ArgumentError("The prompt is a list of texts: pass it to generate_batch().")
        return check_token_ids(ids, self.vocab_size, "The prompt")

    def chat_prompt(
        self, messages: Sequence[Message], variables: Mapping[str, object] | None, options: ChatOptions
    ) -> TokenizedPrompt:
        self._check_generates()
        if not isinstance(variables, Mapping | None):
            raise ArgumentError("chat_template_kwargs must be a mapping, such as {'enable_thinking': False}.")
        tools = Tools.of(options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls"))
        continues = options.get("continue_final_message")
        if not isinstance(continues, bool | None):
            raise ArgumentError(f"continue_final_message must be True or False, not {continues!r:.40}.")
        continues = continues or ends_with_prefix(messages)
        given = messages
        if isinstance(messages, list | tuple):
            messages = with_default_system(messages, self.system_prompt)
        form = self._shaper.layout(with_tools=bool(tools)).written_calls
        try:
            ids, turns, variables = self._prompts.build(messages, tools, form, variables, continues)
        except MessageError as error:
            raise error.among(given) from None
        if continues and messages[-1].get("content") and any(map(options.get, CONSTRAINTS)):
            raise ArgumentError(
                "A schema, regex or grammar governs the whole answer. Drop the assistant's unfinished last turn."
            )
        reply: ReplyKind = "rest" if continues else "turn"
        if not self._kv_budget:
            return TokenizedPrompt(ids, reply, tools)
        opening = self.template.opening(turns, variables, ids)
        return TokenizedPrompt(ids, reply, tools, opening, self.template.system_spans(turns, ids))

    def generation(
        self, prompt: TokenizedPrompt, params: CallParams, kind: type[Generation] = Generation
    ) -> Generation:
        ids = self.fitting(prompt.ids, with_reply=True)
        shape = self._shaper.shape(ids, params, prompt.tools, prompt.reply)
        speculation = self.drafters.choose(params, guided=bool(shape.grammar))
        cache = self._engine.new_cache()
        request = kind(ids, cache, params, ctx_size=self._ctx_size, speculation=speculation, shape=shape)
        request.protection = self._protection(prompt, params.kv_protect)
        return request

    def fitting(self, prompt: Iterable[int], *, with_reply: bool) -> list[int]:
        """Refuses what the model cannot read: a tokenizer may have more tokens than the model has rows."""
        self._check_generates()
        ids = check_token_ids(prompt, self.vocab_size, "The prompt")
        if not ids:
            raise ArgumentError("The prompt is empty. Give it at least one token.")
        if len(ids) + with_reply > self._ctx_size:
            included = ", reply included" if with_reply else ""
            raise ContextLengthError(
                f"The prompt has {len(ids):,} tokens, but the context holds {self._ctx_size:,}{included}. "
                "Shorten it, or raise ctx_size (-c).",
                len(ids),
                self._ctx_size,
            )
        return ids

    def _check_generates(self) -> None:
        if self._refusal:
            raise ArgumentError(self._refusal)

    def _protection(self, prompt: TokenizedPrompt, texts: Sequence[str]) -> Protection | None:
        if not self._kv_budget:
            return None
        spelling = Spelling(prompt.ids if texts else (), self._tokenizer)
        spans = set(prompt.system)
        for text in texts:
            span = spelling.find(text, prompt.opening) or spelling.find(text)
            if not span:
                raise ArgumentError(f"kv_protect (--kv-protect) has {text!r:.60}, which is not in the prompt.")
            spans.add(span)
        instruction = [token for start, end in sorted(spans) for token in prompt.ids[start:end]]
        return self._kv_budget.protection([(0, prompt.opening), *spans], instruction)
