"""A stack of pre-norm layers between an embedding and an output head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from forerun.backends.ops import Linear, Ops, Rows
from forerun.checkpoint.gguf_names import ROPE_FACTORS
from forerun.checkpoint.tensor import Floats, Tensor
from forerun.models.config import DecoderConfig
from forerun.models.layers import Attention, Mlp, RmsNorm
from forerun.models.moe import Moe
from forerun.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    input_layernorm: RmsNorm
    self_attn: Attention
    post_attention_layernorm: RmsNorm
    mlp: Mlp | Moe


class Decoder:
    outputs = ("logits",)

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        attention: Callable[[DecoderConfig, Weights, str], Attention],
        mlp: Callable[[DecoderConfig, Weights, str], Mlp] = Mlp,
    ) -> None:
        def feed_forward(index: int) -> Mlp | Moe:
            name, moe = f"model.layers.{index}.mlp", config.experts
            return (
                Moe(config, moe, weights, name)
                if moe and index >= moe.first_k_dense_replace
                else mlp(config, weights, name)
            )

        self.config = config
        self.embed_tokens = weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        self.layers = [
            Layer(
                RmsNorm(config, weights, f"model.layers.{i}.input_layernorm"),
                attention(config, weights, f"model.layers.{i}.self_attn"),
                RmsNorm(config, weights, f"model.layers.{i}.post_attention_layernorm"),
                feed_forward(i),
            )
            for i in range(config.num_hidden_layers)
        ]
        self.norm = RmsNorm(config, weights, "model.norm")
        self.lm_head = _output_head(config, weights, self.embed_tokens)
        self.rope_divisors = _rope_divisors(config, weights)
        self.tensors = weights.taken

    def forward(self, ops: Ops[Rows]) -> Mapping[str, Rows]:
        x = ops.embed(self.embed_tokens)
        angles = ops.rope_angles(self._frequencies())
        for layer in self.layers:
            x = layer.self_attn(ops, layer.input_layernorm(ops, x), angles, residual=x)
            if layer is self.layers[-1]:
                x = ops.select(x, "logits")  # the other rows have now left all their keys and values
            x = layer.mlp(ops, layer.post_attention_layernorm(ops, x), residual=x)
        return {"logits": ops.linear(self.norm(ops, x), self.lm_head)}

    def kv_values_per_token(self) -> int:
        return sum(2 * layer.self_attn.kv_heads * layer.self_attn.head_dim for layer in self.layers)

    def _frequencies(self) -> Floats:
        rope = self.config.rope
        frequencies = rope.frequencies(self.config.rotary_dim) / np.float32(rope.linear_factor)
        return frequencies if self.rope_divisors is None else frequencies / self.rope_divisors


def _output_head(config: DecoderConfig, weights: Weights, embedding: Tensor) -> Linear:
    stored = weights.peek("lm_head.weight")
    # Some tied checkpoints store a copy; some fine-tunes train a head and leave the config saying "tied".
    if config.tie_word_embeddings and (stored is None or _same_values(stored, embedding)):
        weights.skip("lm_head.weight")
        return Linear(embedding)
    return weights.linear("lm_head", config.vocab_size, config.hidden_size)


def _same_values(a: Tensor, b: Tensor) -> bool:
    a, b = a.as_stored(), b.as_stored()
    return a.shape == b.shape and all(np.array_equal(a.read(rows), b.read(rows)) for rows in a.slabs())


def _rope_divisors(config: DecoderConfig, weights: Weights) -> Floats | None:
    if weights.peek(ROPE_FACTORS):
        return weights.take(ROPE_FACTORS, config.rotary_dim // 2).floats()
    return config.rope.llama3_divisors(config.rotary_dim)
