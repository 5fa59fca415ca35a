"""Ministral 3, Devstral 2 and the text tower of Mistral Small 3.1: Mistral, with queries that grow in long texts."""

from typing import Any

from forerun.backends.graph import KvCache, Rows, position_scale
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout, with_keys_renamed, with_splitting_rule
from forerun.models.config import DecoderConfig
from forerun.models.family import Advice, Family
from forerun.models.layers import Attention, Mlp, RmsNorm
from forerun.models.rope import Yarn
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_BETA = "attention.temperature_scale"
_MSCALE = "rope.scaling.yarn_log_multiplier"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


class Config(DecoderConfig):
    def __init__(self, settings: Settings) -> None:
        settings.refuse_unless("kv_lora_rank")  # Mistral Small 4 has the same model_type
        super().__init__(settings)
        settings.refuse_unless("sliding_window", 0)
        self.beta = settings.positive("llama_4_scaling_beta") if settings.get("llama_4_scaling_beta") else 0
        self.interval = settings.size("original_max_position_embeddings") if self.beta else 0

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        keys = super().gguf_settings(head_layers)
        if self.rope.yarn:
            keys[_MSCALE] = float(self.rope.yarn.mscale_all_dim)
        if self.beta:
            keys |= {_BETA: self.beta, _ORIGINAL_CONTEXT: self.interval}
        return keys

    def gguf_attention_factor(self, yarn: Yarn) -> float:
        return yarn.correction(yarn.factor) / yarn.correction(yarn.factor, yarn.mscale_all_dim)


class ScaledAttention(Attention):
    """Sharper scores make up for the many keys, as in Llama 4."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights, config.rope)
        self.config = config

    def mix(self, q: Rows, cache: KvCache) -> Rows:
        if self.config.beta:
            q = q * position_scale(self.config.interval, self.config.beta)
        return super().mix(q, cache)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = ScaledAttention(config, weights.under("self_attn"))
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.mlp = Mlp(config, weights.under("mlp"))

    def __call__(self, x: Rows) -> Rows:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "llama_4_scaling_beta": keys.number(_BETA),
        "original_max_position_embeddings": keys.given.get(_ORIGINAL_CONTEXT),
        "mscale": keys.number("rope.scaling.mscale", 1),
        "mscale_all_dim": keys.number(_MSCALE),
    }


def _is_zero(value: object) -> bool:
    return isinstance(value, float) and value == 0


def _from_ollama(metadata: dict[str, Any]) -> dict[str, Any]:
    """It writes 0 for what a config leaves out."""
    names = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": _MSCALE,
        "rope.scaling_beta": _BETA,
    }
    unset = {name: None for name in names if _is_zero(metadata.get(f"mistral3.{name}"))}
    return with_splitting_rule(with_keys_renamed(metadata, "mistral3.", names | unset), "tekken")


FAMILIES = [
    Family(
        "mistral3",
        Config,
        Layer,
        GgufLayout("mistral3", "mistral3", read=_read_gguf, adjacent_pairs=True, from_ollama=_from_ollama),
        defaults={"tie_word_embeddings": True},  # a head that is stored is used all the same
        aliases=["ministral3"],
        advice=[Advice({"temperature": 0.7, "top_p": 0.95}, signs=("[THINK]",))],
    )
]
