"""gpt-oss (arXiv:2508.10925): attention with sinks, a window in every second layer, and experts with biases."""

from dataclasses import replace
from typing import Any

from forerun.backends.graph import Expert, KvCache, Routing, Rows, attention, experts
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout, with_splitting_rule
from forerun.models import moe
from forerun.models.config import DecoderConfig
from forerun.models.family import Advice, Family
from forerun.models.layers import Attention, RmsNorm
from forerun.models.moe import ExpertConfig
from forerun.models.settings import Settings
from forerun.models.sliding import SlidingLayers
from forerun.models.weights import Weights


class Config(DecoderConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("swiglu_limit", 7)
        settings.refuse_unless("swiglu_alpha", 1.702)
        self.attention_bias = settings.flag("attention_bias", True)
        self.sliding_window = settings.size("sliding_window")
        self.sliding_layers = SlidingLayers.listed(settings) or self._alternating
        settings = settings.with_defaults(moe_intermediate_size=self.intermediate_size)
        self.experts = ExpertConfig.parse(settings, "num_experts", norm_topk_prob=True)

    @property
    def _alternating(self) -> SlidingLayers:
        return SlidingLayers.periodic(self.num_hidden_layers, 2)

    def window(self, index: int) -> int:
        return self.sliding_window if index in self.sliding_layers else 0

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        if self.sliding_layers != self._alternating or not self.attention_bias:
            raise self.not_in_gguf("has other windows or biases than gpt-oss")
        return super().gguf_settings(head_layers)


class AttentionWithSinks(Attention):
    def __init__(self, config: Config, weights: Weights, window: int) -> None:
        bias = config.attention_bias
        super().__init__(config, weights, config.rope, window=window, qkv_bias=bias, output_bias=bias)
        self.sinks = weights.take("sinks", config.num_attention_heads)

    def mix(self, q: Rows, cache: KvCache) -> Rows:
        return attention(q, cache, self.scale, self.sinks)


class BiasedMoe:
    def __init__(self, config: Config, weights: Weights) -> None:
        count, inner, width = config.experts.num_local_experts, config.experts.moe_intermediate_size, config.hidden_size
        shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
        self.gate = weights.linear("gate", count, width, bias=True)
        # A softmax over the best logits is the whole softmax, normalised again.
        self.routing = Routing(config.experts.num_experts_per_tok, sigmoid=False, normalize=True)
        self.experts = [
            Expert(*(weights.take(f"experts.{index}.{role}.weight", *shape) for role, shape in shapes.items()))
            for index in range(count)
        ]
        self.biases = Expert(*(weights.take(f"experts.{role}.bias", count, shape[0]) for role, shape in shapes.items()))

    def __call__(self, x: Rows) -> Rows:
        return experts(x, self.gate(x), self.experts, self.routing, "clamped", self.biases)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = AttentionWithSinks(config, weights.under("self_attn"), config.window(index))
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.mlp = BiasedMoe(config, weights.under("mlp"))

    def __call__(self, x: Rows) -> Rows:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    """Most files are older than the key that says how YaRN's ramp ends."""
    scaling = config["rope_scaling"]
    return {"rope_scaling": scaling | {"truncate": bool(scaling.get("truncate"))}} if scaling else {}


_GGUF = GgufLayout(
    "gpt-oss",
    "gpt_oss",
    keys=moe.GGUF_KEYS | {"attention.sliding_window": "sliding_window"},
    read=_read_gguf,
    tensor_names={"post_attention_norm": "post_attention_layernorm", "attn_sinks.weight": "self_attn.sinks"},
)
_OLLAMA_GGUF = replace(
    _GGUF,
    architecture="gptoss",
    tensor_names={**_GGUF.tensor_names, "attn_sinks": "self_attn.sinks", "attn_out": "self_attn.o_proj"},
    from_ollama=lambda metadata: {"gptoss.rope.scaling.type": "yarn"} | with_splitting_rule(metadata, "gpt-4o"),
)
FAMILIES = [
    Family(
        "gpt_oss",
        Config,
        Layer,
        _GGUF,
        defaults={"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "sliding_window": 128},
        also_reads=[_OLLAMA_GGUF],
        fix_up=lambda checkpoint: checkpoint.renamed({".mlp.router.": ".mlp.gate."}),
        advice=[Advice({"temperature": 1.0})],
    )
]
