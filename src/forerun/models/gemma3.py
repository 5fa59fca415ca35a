"""Gemma 3 (arXiv:2503.19786): most layers see only a window, and each sublayer has a norm on both sides."""

import math
from dataclasses import replace
from typing import Any

from forerun.backends.graph import Rows, cap
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout, with_keys_renamed
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Decoder
from forerun.models.family import Advice, Family
from forerun.models.layers import Attention, Mlp, RmsNorm, with_gains
from forerun.models.rope import Rope
from forerun.models.settings import Settings
from forerun.models.sliding import FULL, SLIDING, SlidingLayers
from forerun.models.weights import Weights

PATTERN = "attention.sliding_window_pattern"
_LAYERS_OF_27B = 62
_LONG_CONTEXT = 131_072


class GemmaConfig(DecoderConfig):
    """What Gemma 4 kept. `rope` is that of the layers that see everything."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("hidden_activation", "gelu_pytorch_tanh")
        settings.refuse_unless("hidden_act", "gelu_pytorch_tanh")
        settings.refuse_unless("attention_bias", False)
        self.sliding_layers = self.parse_sliding_layers(settings)
        self.sliding_window = settings.size("sliding_window") if any(self.sliding_layers.flags) else 0
        local = settings.get("rope_parameters", {}).get(SLIDING) or {}
        local = Settings({"rope_theta": settings.get("rope_local_base_freq"), SLIDING: local}, settings.source)
        self.local_rope = Rope.parse(local.with_rope_of(SLIDING), self.head_dim)
        is_capped = settings.get("final_logit_softcapping")
        self.final_logit_softcapping = settings.positive("final_logit_softcapping") if is_capped else 0.0

    def parse_sliding_layers(self, settings: Settings) -> SlidingLayers:
        if listed := SlidingLayers.listed(settings):
            return listed
        return SlidingLayers.periodic(self.num_hidden_layers, settings.size("sliding_window_pattern", 6))

    def rope_and_window(self, index: int) -> tuple[Rope, int]:
        return (self.local_rope, self.sliding_window) if index in self.sliding_layers else (self.rope, 0)

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        if self.local_rope != Rope(self.head_dim, self.local_rope.theta):
            raise self.not_in_gguf("scales the RoPE of its windowed layers")
        pattern = [*self.sliding_layers.flags, *[False] * head_layers]
        return super().gguf_settings(head_layers) | {PATTERN: pattern, "rope.freq_base_swa": self.local_rope.theta}


class Config(GemmaConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.query_pre_attn_scalar = settings.positive("query_pre_attn_scalar", self.gguf_query_scalar)

    @property
    def gguf_query_scalar(self) -> int:
        """GGUF has no key for it, and llama.cpp knows the one exception by its depth."""
        is_27b = self.num_hidden_layers == _LAYERS_OF_27B
        return self.hidden_size // self.num_attention_heads if is_27b else self.head_dim

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        if self.query_pre_attn_scalar != self.gguf_query_scalar:
            raise self.not_in_gguf("has a query_pre_attn_scalar of its own")
        return super().gguf_settings(head_layers)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        rope, window = config.rope_and_window(index)
        scale = config.query_pre_attn_scalar**-0.5
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = Attention(config, weights.under("self_attn"), rope, window=window, scale=scale, qk_norm=True)
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.pre_feedforward_layernorm = RmsNorm(config, weights.under("pre_feedforward_layernorm"))
        self.mlp = Mlp(config, weights.under("mlp"), activation="gelu_tanh")
        self.post_feedforward_layernorm = RmsNorm(config, weights.under("post_feedforward_layernorm"))

    def __call__(self, x: Rows) -> Rows:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x)))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma(Decoder):
    config: GemmaConfig

    def embed(self) -> Rows:
        return super().embed() * math.sqrt(self.config.hidden_size)

    def logits(self, hidden: Rows) -> Rows:
        limit = self.config.final_logit_softcapping
        return cap(super().logits(hidden), limit) if limit else super().logits(hidden)


def _fix_up(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is not None:
        return checkpoint
    norms = (each for name, each in checkpoint.tensors.items() if name.endswith("norm.weight") and len(each.shape) == 1)
    config = {"query_pre_attn_scalar": 256, "sliding_window": 4096} | checkpoint.config  # as in transformers
    return replace(checkpoint, config=config, tensors=checkpoint.tensors | with_gains(norms))


def read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    pattern = keys.left.pop(PATTERN, None)
    found = {"rope_local_base_freq": keys.number("rope.freq_base_swa")}
    if not config.get("sliding_window"):
        return found | {"sliding_window_pattern": 1}
    if isinstance(pattern, list):
        return found | {"layer_types": [SLIDING if flag else FULL for flag in pattern]}
    return found | {"sliding_window_pattern": pattern}


_OLLAMA_SIGNS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
)


def _from_ollama(metadata: dict[str, Any]) -> dict[str, Any]:
    """Its files leave out the scaling that stretches the larger models to their context, and how a text starts."""
    if "gemma3.attention.layer_norm_rms_epsilon" in metadata and not any(key in metadata for key in _OLLAMA_SIGNS):
        return metadata
    missing: dict[str, Any] = {"tokenizer.ggml.add_space_prefix": False}
    if metadata.get("gemma3.context_length") == _LONG_CONTEXT:
        missing |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    names = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
    return missing | with_keys_renamed(metadata, "gemma3.", names) | {"tokenizer.ggml.add_bos_token": True}


GGUF = GgufLayout(
    "gemma3",
    "gemma3",
    keys={"attention.sliding_window": "sliding_window", "final_logit_softcapping": "final_logit_softcapping"},
    read=read_gguf,
    tensor_names={
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    from_ollama=_from_ollama,
)
ADVICE = [Advice({"temperature": 1.0, "top_p": 0.95, "top_k": 64})]
# The multimodal models' configs leave out whatever transformers would assume.
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": _LONG_CONTEXT,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FAMILIES = [
    Family(
        "gemma3",
        Config,
        Layer,
        GGUF,
        defaults=DEFAULTS | {"vocab_size": 262_208},
        decoder=Gemma,
        fix_up=_fix_up,
        advice=ADVICE,
    )
]
