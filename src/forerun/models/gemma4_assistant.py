"""Gemma 4's assistants: a few narrow layers that have only queries, and attend to the target's caches.

A step joins a token with the state before it, and gives logits and the next state. All steps of a draft are at
the position of the pending token, and see only what the target has cached.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import Rows, concat, features, logits, past_attention
from forerun.backends.recorder import Recording
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError
from forerun.models import gemma3, gemma4, gemma4_gguf
from forerun.models.auxiliary import DraftHead
from forerun.models.decoder import Decoder, output_head
from forerun.models.layers import RmsNorm
from forerun.models.settings import Settings
from forerun.models.weights import Weights

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
ORDERING = "masked_embedding.token_ordering"
_UNSHARED = {"num_kv_shared_layers": 0}  # the setting is about layers of one model

GGUF = replace(
    gemma4_gguf.GGUF,
    architecture="gemma4-assistant",
    model_type=MODEL_TYPES[0],
    keys={**gemma4_gguf.GGUF.keys, "embedding_length_out": "backbone_hidden_size"},
    read=lambda keys, config: gemma4_gguf.GGUF.read(keys, config | _UNSHARED),
    outer_names={
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
        "masked_embd_centroids": "masked_embedding.centroids",
        "masked_embd_ordering": ORDERING,
        "masked_embd_ordering.weight": ORDERING,
    },
)


class Config(gemma4.Config):
    def shares_cache(self, index: int) -> bool:
        return True


class Attention(gemma4.Attention):
    def __init__(self, config: Config, weights: Weights, index: int, target: gemma4.Config) -> None:
        super().__init__(config, weights, index)
        slides = index in config.sliding_layers
        alike = [each for each in range(target.first_shared) if (each in target.sliding_layers) == slides]
        if not alike:
            raise ModelError("it needs the cache of a windowed layer, and the model has none.")
        self.lender = alike[-1]
        head_dim, kv_heads = target.rope_and_window(self.lender)[0].dim, target.kv_heads(self.lender)
        if head_dim != self.head_dim or config.num_attention_heads % kv_heads:
            raise ModelError(
                f"its {config.num_attention_heads} heads of {self.head_dim} do not fit {kv_heads} of {head_dim}."
            )

    def __call__(self, x: Rows, caches: gemma4.Caches) -> Rows:
        return self.o_proj(past_attention(self.queries(x), self.lender, 1))


class Clusters:
    """Equal runs of the reordered vocabulary. Only the tokens of those with the best centroids are scored."""

    def __init__(self, settings: Settings, weights: Weights, table: Tensor, tokens: NDArray[np.int64]) -> None:
        stored = weights.peek("masked_embedding.centroids.weight")
        count = stored.shape[0] if stored else 1
        self.centroids = weights.linear("masked_embedding.centroids", count, table.shape[1])
        if len(tokens) != table.shape[0] or len(tokens) % count or not 0 <= tokens.min() <= tokens.max() < len(tokens):
            raise ModelError(f"its token_ordering does not sort {table.shape[0]:,} tokens into {count:,} clusters.")
        self.tokens, self.size = tokens, len(tokens) // count
        self.kept = min(count, settings.size("centroid_intermediate_top_k", 32))
        self.table = table.shuffled(tokens)


class Assistant(DraftHead):
    name = "assistant"
    spec_type = "draft-mtp"

    def __init__(
        self, target: Decoder, settings: Settings, weights: Weights, ordering: NDArray[np.int64] | None
    ) -> None:
        if not isinstance(target.config, gemma4.Config):
            raise ModelError(f"it is for Gemma 4, not {target.config.model_type}.")
        self._target = target
        config = self.config = Config.parse(settings.with_defaults(**gemma3.DEFAULTS))
        width, state_width = config.hidden_size, target.config.hidden_size
        if (expected := settings.size("backbone_hidden_size", state_width)) != state_width:
            raise ModelError(f"it reads states of width {expected}, not {state_width}.")
        if config.vocab_size > target.config.vocab_size:
            raise ModelError(f"it has {config.vocab_size:,} tokens, not {target.config.vocab_size:,}.")
        self.pre_projection = weights.linear("pre_projection", width, 2 * state_width)
        self.layers = []
        for index in range(config.num_hidden_layers):
            own = weights.under(f"model.layers.{index}")
            mixer = Attention(config, own.under("self_attn"), index, target.config)
            self.layers.append(gemma4.Layer(config, own, index, mixer))
        self.norm = RmsNorm(config, weights.under("model.norm"))
        self.post_projection = weights.linear("post_projection", state_width, width)
        embedding = weights.take("model.embed_tokens.weight", config.vocab_size, width)
        self.lm_head = output_head(config, weights, embedding)
        self.clusters = None if ordering is None else Clusters(settings, weights, self.lm_head, ordering)
        others = [tensor for tensor in weights.taken if tensor not in (embedding, self.lm_head)]
        self.tensors = [*others, self.clusters.table if self.clusters else self.lm_head]

    @functools.cached_property
    def guests(self) -> Sequence[Recording]:
        x = self.pre_projection(concat(self._target.embed(), features(self._target.config.hidden_size)))
        for layer in self.layers:
            x = layer(x)
        final = self.norm(x)
        hidden = self.post_projection(final)
        if not self.clusters:
            return [Recording({"hidden": hidden, "logits": logits(final, self.lm_head)})]
        return [
            Recording({"hidden": hidden, "final": final, "clusters": self.clusters.centroids(final)}),
            Recording({"logits": logits(features(final.width), self.clusters.table)}),
        ]


def is_assistant(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in MODEL_TYPES


def read_assistant(checkpoint: Checkpoint) -> tuple[Checkpoint, NDArray[np.int64] | None]:
    """The head, and its tokens cluster by cluster if it has any."""
    tensors = dict(checkpoint.tensors)
    ordering = tensors.pop(ORDERING).ids() if ORDERING in tensors else None
    return replace(checkpoint, config=checkpoint.config | _UNSHARED, tensors=tensors), ordering
