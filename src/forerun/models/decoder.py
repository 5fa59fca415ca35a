"""A stack of a family's layers between an embedding and an output head."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from forerun.backends import graph
from forerun.backends.graph import Rows
from forerun.checkpoint.tensor import Tensor
from forerun.models.config import DecoderConfig
from forerun.models.layers import RmsNorm
from forerun.models.weights import Weights


class DecoderLayer(Protocol):
    def __call__(self, x: Rows, /) -> Rows: ...


# Takes the family's config, the layer's weights and its index. A draft head's layers count on from the last.
LayerMaker: TypeAlias = Callable[[Any, Weights, int], DecoderLayer]


class Activations(NamedTuple):
    """Of one pass, for auxiliary networks to tap."""

    stream: list[Rows]  # the residual stream as it enters each layer, and as it leaves the last
    hidden: Rows  # after the final norm
    logits: Rows


class Decoder:
    """A family that scales its embeddings, or scales or caps its logits, overrides those steps."""

    is_causal = True

    def __init__(self, config: DecoderConfig, weights: Weights, new_layer: LayerMaker) -> None:
        self.config = config
        self.new_layer = new_layer
        self.embed_tokens = weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        self.layers = [
            new_layer(config, weights.under(f"model.layers.{index}"), index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = RmsNorm(config, weights.under("model.norm"))
        self.lm_head = output_head(config, weights, self.embed_tokens)
        self.tensors = weights.taken

    def forward(self) -> Activations:
        stream = self.stream(self.embed())
        hidden = self.norm(stream[-1])
        return Activations(stream, hidden, self.logits(hidden))

    def working_bytes(self, context: int) -> int:
        """That grow with the longest text. A decoder reads a text in chunks."""
        return 0

    def embed(self) -> Rows:
        return graph.embed(self.embed_tokens)

    def stream(self, embedded: Rows) -> list[Rows]:
        stream = [embedded]
        for layer in self.layers:
            stream.append(layer(stream[-1]))
        return stream

    def readout(self, hidden: Rows) -> Rows:
        """What the output matrix multiplies."""
        return hidden

    def logits(self, hidden: Rows) -> Rows:
        return graph.logits(self.readout(hidden), self.lm_head)


def output_head(config: DecoderConfig, weights: Weights, embedding: Tensor) -> Tensor:
    stored = weights.peek("lm_head.weight")
    # Some tied checkpoints store a copy; some fine-tunes train a head and leave the config saying "tied".
    if config.tie_word_embeddings and (stored is None or _same_values(stored, embedding)):
        weights.skip("lm_head.weight")
        return embedding
    return weights.take("lm_head.weight", config.vocab_size, config.hidden_size)


def _same_values(a: Tensor, b: Tensor) -> bool:
    a, b = a.as_stored(), b.as_stored()
    return a.shape == b.shape and all(np.array_equal(a.read(rows), b.read(rows)) for rows in a.slabs())
