"""The record of all that is particular to one family of models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Decoder, LayerMaker


class Advice(NamedTuple):
    """What a model's maker says about sampling, for files that say nothing.

    Models of several makers share an architecture, so each is known by what its chat template has.
    """

    sampling: Mapping[str, float]  # by the names of our options
    signs: tuple[str, ...] = ()  # with none, it is for any model of the family

    def fits(self, chat_template: str) -> bool:
        return all(sign in chat_template for sign in self.signs)


class Judge(NamedTuple):
    """How a decoder is asked whether a document answers a query. Its score is the odds of the next token."""

    opening: str
    pair: str  # with {instruction}, {query} and {document}
    closing: str
    instruction: str
    answers: tuple[str, str]  # yes, and no


@dataclass(frozen=True)
class Family:
    name: str  # config.json's model_type
    config: type[DecoderConfig]
    layer: LayerMaker
    gguf: GgufLayout
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for settings that a config leaves out
    aliases: Sequence[str] = ()  # other values of model_type
    also_reads: Sequence[GgufLayout] = ()  # other architectures, whose text towers are this one
    # Where two families have one model_type, the first in the table that claims a config gets it.
    claims: Callable[[Mapping[str, Any]], bool] = lambda config: True
    decoder: type[Decoder] = Decoder
    # Brings tensors to the names and values that the layer takes, whichever format they came in.
    fix_up: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    # For a model whose arithmetic depends on the context that it is loaded for: settings to add to its config.
    for_context: Callable[[Mapping[str, Any], int], Mapping[str, Any]] = lambda config, ctx_size: {}
    tool_format: str | None = None  # a key of OF_FAMILIES in replies/formats.py, for a template that shows no call
    advice: Sequence[Advice] = ()  # the first that fits counts
    judge: Judge | None = None  # if the family has rerankers
