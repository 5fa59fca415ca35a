"""The bodies of llama-server's requests."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from forerun.service.fields import call_options, warn_once
from forerun.service.openai.body import Parsed

_USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


class SamplingBody(Parsed):
    stream: bool | None = None
    n_probs: int | None = Field(None, ge=0, le=20)
    n_indent: int | None = Field(None, ge=0, le=1000)
    t_max_predict_ms: float | None = None
    t_max_prompt_ms: float | None = None  # llama-server does not read it either
    return_tokens: bool | None = None
    response_fields: Annotated[list[str], Field(fail_fast=True)] | None = None
    logit_bias: Any = None

    def options(self) -> dict[str, Any]:
        fields = self.extra | {"logit_bias": self._biases()}
        if fields.get("samplers") == _USUAL_SAMPLERS:
            del fields["samplers"]
        return call_options(fields) | {"logprobs": self.n_probs or None}

    def _biases(self) -> object:
        """They may be pairs, with false for a ban."""
        biases = self.logit_bias
        if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
            return {str(token): -math.inf if bias is False else bias for token, bias in biases} or None
        return biases


class CompletionBody(SamplingBody):
    prompt: str | Annotated[list[StrictInt | str], Field(fail_fast=True)]


class _Chunk(BaseModel):
    filename: str = "tmp"
    text: str


class InfillBody(SamplingBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Annotated[list[_Chunk], Field(fail_fast=True)] | None = None
    prompt: str | None = None  # the line that is being typed
    samplers: Any = None

    def options(self) -> dict[str, Any]:
        if self.samplers:
            warn_once("/infill passes over samplers: it samples with temperature, top_k, top_p and min_p.")
        return super().options()


class TokenizeBody(Parsed):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Parsed):
    tokens: Annotated[list[StrictInt], Field(fail_fast=True, default_factory=list)]
