"""A stack of layers in which each token sees its whole text. It has no cache, and predicts no tokens."""

import functools
from dataclasses import replace
from typing import Any

from forerun.backends import graph
from forerun.backends.graph import Rows, full_attention, layer_norm
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.pipeline import Pipeline, folder_settings
from forerun.checkpoint.types import Floats
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Activations, Decoder, LayerMaker
from forerun.models.rope import Rope
from forerun.models.settings import Settings
from forerun.models.weights import Weights

GGUF_KEYS = {"attention.layer_norm_epsilon": "layer_norm_eps"}
GGUF_NAMES = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
GGUF_OUTER_NAMES = {
    "token_embd_norm": "model.embed_norm",
    "token_types": "model.embed_types",
    "position_embd": "model.embed_positions",
}
# The names that folders have for those.
EMBEDDING_NAMES = {
    "embeddings.word_embeddings.": "model.embed_tokens.",
    "embeddings.token_type_embeddings.": "model.embed_types.",
    "embeddings.position_embeddings.": "model.embed_positions.",
    "embeddings.LayerNorm.": "model.embed_norm.",
}


class EncoderConfig(DecoderConfig):
    learns_positions = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("is_decoder", False)
        settings.refuse_unless("add_cross_attention", False)
        settings.refuse_unless("num_key_value_heads", self.num_attention_heads)
        self.layer_norm_eps = settings.positive("layer_norm_eps", 1e-12)

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        return {"attention.causal": False}


class LayerNorm:
    def __init__(self, config: EncoderConfig, weights: Weights) -> None:
        self.weight = weights.take("weight", config.hidden_size)
        self.bias = weights.take("bias", config.hidden_size)
        self.epsilon = config.layer_norm_eps

    def __call__(self, x: Rows) -> Rows:
        return layer_norm(x, self.weight, self.bias, self.epsilon)


class Attention:
    def __init__(self, config: EncoderConfig, weights: Weights, rope: Rope | None, *, bias: bool) -> None:
        self.rope = rope
        self.heads = config.num_attention_heads
        width = self.heads * config.head_dim
        self.q_proj = weights.linear("q_proj", width, config.hidden_size, bias)
        self.k_proj = weights.linear("k_proj", width, config.hidden_size, bias)
        self.v_proj = weights.linear("v_proj", width, config.hidden_size, bias)
        self.o_proj = weights.linear("o_proj", config.hidden_size, width, bias)

    def __call__(self, x: Rows) -> Rows:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.rope:
            q, k = self.rope(q, self.rope.dim), self.rope(k, self.rope.dim)
        return self.o_proj(full_attention(q, k, v, self.heads))


class Encoder(Decoder):
    """The rest of Forerun loads it as it does a decoder, and hands it each text in one piece."""

    is_causal = False

    def __init__(self, config: EncoderConfig, weights: Weights, new_layer: LayerMaker) -> None:
        model, width = weights.under("model"), config.hidden_size
        self.config = config
        self.embed_tokens = self.lm_head = model.take("embed_tokens.weight", config.vocab_size, width)
        types = model.peek("embed_types.weight")
        self.embed_types = model.take("embed_types.weight", types.shape[0] if types else 1, width)
        self.embed_positions = None
        if config.learns_positions:
            self.embed_positions = model.take("embed_positions.weight", config.max_position_embeddings, width)
        self.embed_norm = LayerNorm(config, model.under("embed_norm"))
        self.layers = [
            new_layer(config, model.under(f"layers.{index}"), index) for index in range(config.num_hidden_layers)
        ]
        self.tensors = weights.taken

    def forward(self) -> Activations:
        embedded = graph.embed(self.embed_tokens) + graph.features(self.config.hidden_size)
        stream = self.stream(self.embed_norm(embedded))
        return Activations(stream, hidden=stream[-1], logits=stream[-1])

    def features(self, first: int, second: int = 0) -> Floats:
        """The embeddings of the types and positions of so many tokens: of one text, or of a pair."""
        types, positions = self._tables
        rows = types.take([0, 1], axis=0, mode="clip").repeat([first, second], axis=0)  # RoBERTa has one type
        return rows if positions is None else rows + positions[: len(rows)]

    def working_bytes(self, context: int) -> int:
        return 4 * context * (2 * self.config.intermediate_size + 10 * self.config.hidden_size)

    @functools.cached_property
    def _tables(self) -> tuple[Floats, Floats | None]:
        return self.embed_types.floats(), self.embed_positions.floats() if self.embed_positions else None


def with_default_pipeline(checkpoint: Checkpoint) -> Checkpoint:
    """sentence-transformers takes the mean for a model that names no pooling."""
    if checkpoint.pipeline:
        return checkpoint
    if checkpoint.gguf_metadata is None:
        return replace(checkpoint, pipeline=Pipeline(folder_settings(checkpoint.path, checkpoint.config)))
    return replace(checkpoint, pipeline=Pipeline().with_settings(normalize=True))
