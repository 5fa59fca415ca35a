"""Phi-3 and Phi-4 (arXiv:2404.14219): Llama with fused projections, and LongRoPE (arXiv:2402.13753)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.graph import Rows, silu
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout, with_splitting_rule
from forerun.models.config import DecoderConfig
from forerun.models.family import Family
from forerun.models.layers import Attention, RmsNorm, unfused
from forerun.models.rope import Rope, listed_divisors, partial_rotary_dim
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_ORIGINAL = "original_max_position_embeddings"
_IS_SHORT = "use_short_factor"
_DEFAULTS = {"partial_rotary_factor": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, _ORIGINAL: 4096}


class Config(DecoderConfig):
    def __init__(self, settings: Settings) -> None:
        self.original_max_position_embeddings = settings.size(_ORIGINAL)
        self.factors: dict[str, Sequence[float]] = {}
        super().__init__(settings)
        window = settings.size("sliding_window", 0, least=0)
        self.sliding_window = window if window < self.max_position_embeddings else 0

    def rotary_dim(self, settings: Settings) -> int:
        return partial_rotary_dim(settings, self.head_dim)

    def parse_rope(self, settings: Settings) -> Rope:
        if settings.get("long_factor") is None:
            return super().parse_rope(settings)
        settings.refuse_unless("rope_type", "longrope", "su", "yarn")  # transformers takes all three as LongRoPE
        plain = Rope.plain(settings, self.rotary_dim(settings))
        long, short = (listed_divisors(settings, key, plain.dim) for key in ("long_factor", "short_factor"))
        self.factors = {"long_factor": long, "short_factor": short}
        original = max(2, self.original_max_position_embeddings)
        stretch = settings.positive("factor", self.max_position_embeddings / original)
        magnitude = settings.positive("attention_factor", math.sqrt(1 + math.log(max(stretch, 1), original)))
        is_short = settings.flag(_IS_SHORT) or self.max_position_embeddings <= original
        return replace(plain, divisors=short if is_short else long, magnitude=float(np.float32(magnitude)))

    def rope_tables(self) -> dict[str, Sequence[float]]:
        return self.factors or super().rope_tables()

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        return super().gguf_settings(head_layers) | {"rope.scaling.attn_factor": float(self.rope.magnitude)}


class FusedMlp:
    def __init__(self, config: Config, weights: Weights) -> None:
        inner, width = config.intermediate_size, config.hidden_size
        self.gate_proj, self.up_proj = unfused(weights.linear("gate_up_proj", 2 * inner, width), inner, inner)
        self.down_proj = weights.linear("down_proj", width, inner)

    def __call__(self, x: Rows) -> Rows:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = Attention(config, weights.under("self_attn"), config.rope, window=config.sliding_window)
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.mlp = FusedMlp(config, weights.under("mlp"))

    def __call__(self, x: Rows) -> Rows:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def _for_context(config: Mapping[str, Any], ctx_size: int) -> dict[str, Any]:
    """transformers changes factors when the longest text of a batch grows long, so there one text bends another."""
    settings = Settings(config, "The model").with_rope_of("rope_parameters").with_rope_of("rope_scaling")
    return {_IS_SHORT: ctx_size <= settings.size(_ORIGINAL, 4096)}


def _with_rotary_part(checkpoint: Checkpoint) -> dict[str, Any]:
    """Ollama says that all of a head is rotated. The number of LongRoPE's factors tells how much is."""
    config = checkpoint.config
    factors, head_dim = config.get("long_factor"), config.get("head_dim")
    is_whole = checkpoint.gguf_metadata is not None and config.get("partial_rotary_factor") == 1
    if is_whole and factors and isinstance(head_dim, int) and 2 * len(factors) < head_dim:
        return {**config, "partial_rotary_factor": 2 * len(factors) / head_dim}
    return dict(config)


def _fix_up(checkpoint: Checkpoint) -> Checkpoint:
    """Cuts up qkv_proj. One that does not fit the config is left whole, for the model to refuse."""
    settings = Settings(checkpoint.config, checkpoint.name)
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".qkv_proj.weight") and tensor.shape[0] % (heads + 2 * kv_heads) == 0:
            head_dim = tensors.pop(name).shape[0] // (heads + 2 * kv_heads)
            for role, first, count in (("q", 0, heads), ("k", heads, kv_heads), ("v", heads + kv_heads, kv_heads)):
                part = tensor.rows(first * head_dim, count * head_dim).renamed(name.replace(".qkv_", f".{role}_"))
                tensors[part.name] = part
    return replace(checkpoint, config=_with_rotary_part(checkpoint), tensors=tensors)


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    return {"attention_factor": keys.number("rope.scaling.attn_factor", 1)}


_GGUF = GgufLayout(
    "phi3",
    "phi3",
    keys={"attention.sliding_window": "sliding_window", "rope.scaling.original_context_length": _ORIGINAL},
    read=_read_gguf,
    tensor_names={"ffn_up": "mlp.gate_up_proj"},
    from_ollama=lambda metadata: with_splitting_rule(metadata, "gpt-4o"),  # Phi-4-mini's; it knows the others
)
FAMILIES = [Family("phi3", Config, Layer, _GGUF, defaults=_DEFAULTS, fix_up=_fix_up, for_context=_for_context)]
