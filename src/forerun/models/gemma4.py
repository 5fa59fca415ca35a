"""Gemma 4: Gemma 3 with wider global heads, and optionally shared caches, embeddings for each layer, and experts."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from forerun.backends.graph import (
    KvCache,
    Routing,
    Rows,
    activate,
    attention,
    embed_from_file,
    experts,
    rms_norm,
    split,
)
from forerun.checkpoint.tensor import Tensor
from forerun.models import gemma3, gemma4_gguf
from forerun.models.decoder import LayerMaker
from forerun.models.family import Family
from forerun.models.layers import Mlp, RmsNorm
from forerun.models.moe import ExpertConfig
from forerun.models.rope import Rope
from forerun.models.settings import Settings
from forerun.models.sliding import SlidingLayers
from forerun.models.weights import Weights

Caches: TypeAlias = dict[int, KvCache]  # the latest of each window


def _global_heads(settings: Settings, slides: Sequence[bool]) -> Settings:
    """The sizes in which the layers that see everything differ from the others."""
    if (by_layer := settings.get("per_layer_config")) is None:
        kv_heads = settings.get("num_global_key_value_heads") if settings.flag("attention_k_eq_v") else None
        own = {"head_dim": settings.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
        return Settings(own, settings.source)
    if not isinstance(by_layer, dict):
        raise settings.invalid("per_layer_config", "an object")
    by_index = {str(index).lstrip("0") or "0": sizes for index, sizes in by_layer.items()}
    own = by_index.get(str(len(slides) - 1), {})
    is_known = isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"}
    if not is_known or any(by_index.get(str(i), {}) != ({} if sliding else own) for i, sliding in enumerate(slides)):
        raise settings.unsupported("a per_layer_config with more than one size of head for the global layers")
    return Settings(own, settings.source)


class Config(gemma3.GemmaConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("use_bidirectional_attention", False, "vision")
        self.attention_k_eq_v = settings.flag("attention_k_eq_v")
        self.hidden_size_per_layer_input = settings.size("hidden_size_per_layer_input", 0, least=0)
        self.use_double_wide_mlp = settings.flag("use_double_wide_mlp")
        self.num_kv_shared_layers = settings.size("num_kv_shared_layers", 0, least=0)
        self.first_shared = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        if set(self.sliding_layers.flags[: self.first_shared]) != set(self.sliding_layers.flags):
            raise settings.invalid("num_kv_shared_layers", "few enough that each kind of layer has a cache")
        self.experts = None
        settings.get("num_experts")  # dense models may name some too
        if settings.flag("enable_moe_block"):
            named = settings.with_defaults(num_experts_per_tok=settings.get("top_k_experts"))
            self.experts = ExpertConfig.parse(named, "num_experts", norm_topk_prob=True)

    def parse_sliding_layers(self, settings: Settings) -> SlidingLayers:
        """The last layer sees everything whatever the config says, as in transformers."""
        return SlidingLayers([*super().parse_sliding_layers(settings).flags[:-1], False])

    def parse_rope(self, settings: Settings) -> Rope:
        own = _global_heads(settings, self.parse_sliding_layers(settings).flags)
        self.global_head_dim = dim = own.size("head_dim", self.head_dim)
        self.global_kv_heads = own.size("num_key_value_heads", self.num_key_value_heads)
        if self.num_attention_heads % self.global_kv_heads:
            raise own.invalid("num_key_value_heads", f"a divisor of the {self.num_attention_heads} attention heads")
        if settings.get("rope_type") != "proportional":
            return Rope.parse(settings, dim)
        return Rope.proportional(settings, dim)

    def shares_cache(self, index: int) -> bool:
        return self.first_shared <= index < self.num_hidden_layers

    def kv_heads(self, index: int) -> int:
        return self.num_key_value_heads if index in self.sliding_layers else self.global_kv_heads

    def inner_size(self, index: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_cache(index) else 1)

    def rope_tables(self) -> dict[str, Sequence[float]]:
        return {"rope_divisors": self.rope.divisors or [1.0] * (self.global_head_dim // 2)}

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        if self.num_kv_shared_layers and self.sliding_layers.flags[: self.first_shared][-2:] != [True, False]:
            raise self.not_in_gguf("shares the caches of other layers than the last two that have any")
        layers = range(self.num_hidden_layers + head_layers)
        return super().gguf_settings(head_layers) | {
            gemma4_gguf.KV_HEADS: list(map(self.kv_heads, layers)),
            gemma4_gguf.INNER: list(map(self.inner_size, layers)),
            **dict.fromkeys(("attention.key_length", "attention.value_length"), self.global_head_dim),
            **dict.fromkeys(gemma4_gguf.WINDOWED_HEAD, self.head_dim),
        }


class Attention:
    """Its scores have no scale, and its values have a norm with no gains."""

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        width = config.hidden_size
        self.rope, self.window = config.rope_and_window(index)
        self.head_dim = self.rope.dim
        self.kv_heads = config.kv_heads(index)
        query_width, kv_width = config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        self.q_proj = weights.linear("q_proj", query_width, width)
        self.q_norm = RmsNorm(config, weights.under("q_norm"), self.head_dim)
        self.o_proj = weights.linear("o_proj", width, query_width)
        self.borrows = config.shares_cache(index)
        if self.borrows:
            for unused in ("k_proj", "v_proj", "k_norm"):
                weights.skip(f"{unused}.weight")
            return
        self.k_proj = weights.linear("k_proj", kv_width, width)
        self.k_norm = RmsNorm(config, weights.under("k_norm"), self.head_dim)
        self.v_proj = None if config.attention_k_eq_v and not self.window else weights.linear("v_proj", kv_width, width)
        self.v_gains = Tensor.ones(self.head_dim)

    def __call__(self, x: Rows, caches: Caches) -> Rows:
        q = self.queries(x)
        if not self.borrows:
            k = self.k_proj(x)
            v = rms_norm(self.v_proj(x) if self.v_proj else k, self.v_gains, self.k_norm.epsilon)
            caches[self.window] = KvCache(self.rope(self.k_norm(k), self.head_dim), v, self.kv_heads, self.window)
        return self.o_proj(attention(q, caches[self.window], 1))

    def queries(self, x: Rows) -> Rows:
        return self.rope(self.q_norm(self.q_proj(x)), self.head_dim)


class Experts:
    """They run beside the dense MLP, from the same residual."""

    def __init__(self, config: Config, sizes: ExpertConfig, weights: Weights) -> None:
        count, inner = sizes.num_local_experts, sizes.moe_intermediate_size
        self.epsilon = config.rms_norm_eps
        self.router_gains = weights.take("router.scale", config.hidden_size)
        self.router = weights.linear("router.proj", count, config.hidden_size)
        scales = weights.take("router.per_expert_scale", count)
        self.routing = Routing(sizes.num_experts_per_tok, sigmoid=False, normalize=True, expert_scales=scales)
        mlps = (Mlp(config, weights.under(f"experts.{index}"), inner=inner) for index in range(count))
        self.experts = [mlp.as_expert() for mlp in mlps]
        self.dense_norm = RmsNorm(config, weights.under("post_feedforward_layernorm_1"))
        self.input_norm = RmsNorm(config, weights.under("pre_feedforward_layernorm_2"))
        self.output_norm = RmsNorm(config, weights.under("post_feedforward_layernorm_2"))

    def __call__(self, x: Rows, dense: Rows) -> Rows:
        router_logits = self.router(rms_norm(x, self.router_gains, self.epsilon) / math.sqrt(x.width))
        routed = experts(self.input_norm(x), router_logits, self.experts, self.routing, "gelu_tanh")
        return self.dense_norm(dense) + self.output_norm(routed)


class LayerInput:
    """Adds a layer's own embedding of the token, through a gate."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.gate = weights.linear("per_layer_input_gate", config.hidden_size_per_layer_input, config.hidden_size)
        self.projection = weights.linear("per_layer_projection", config.hidden_size, config.hidden_size_per_layer_input)
        self.norm = RmsNorm(config, weights.under("post_per_layer_input_norm"))

    def __call__(self, x: Rows, embedding: Rows) -> Rows:
        return x + self.norm(self.projection(activate(self.gate(x), "gelu_tanh") * embedding))


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int, mixer: Attention | None = None) -> None:
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = mixer or Attention(config, weights.under("self_attn"), index)
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.pre_feedforward_layernorm = RmsNorm(config, weights.under("pre_feedforward_layernorm"))
        self.mlp = Mlp(config, weights.under("mlp"), inner=config.inner_size(index), activation="gelu_tanh")
        self.experts = Experts(config, config.experts, weights) if config.experts else None
        self.post_feedforward_layernorm = RmsNorm(config, weights.under("post_feedforward_layernorm"))
        has_input = config.hidden_size_per_layer_input and index < config.num_hidden_layers
        self.layer_input = LayerInput(config, weights) if has_input else None
        self.layer_scalar = weights.take("layer_scalar", 1) if weights.peek("layer_scalar") else None

    def __call__(self, x: Rows, caches: Caches | None = None, embedding: Rows | None = None) -> Rows:
        mixed = self.self_attn(self.input_layernorm(x), {} if caches is None else caches)
        x = x + self.post_attention_layernorm(mixed)
        dense = self.mlp(self.pre_feedforward_layernorm(x))
        x = x + self.post_feedforward_layernorm(self.experts(x, dense) if self.experts else dense)
        if self.layer_input and embedding:
            x = self.layer_input(x, embedding)
        return x * float(self.layer_scalar.floats()[0]) if self.layer_scalar else x


class LayerEmbeddings:
    """Its table is half of a small model's weights, and a token needs one row, so it stays in the file."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.width, self.layers = config.hidden_size_per_layer_input, config.num_hidden_layers
        self.table = weights.take("embed_tokens_per_layer.weight", config.vocab_size, self.layers * self.width)
        self.projection = weights.linear("per_layer_model_projection", self.layers * self.width, config.hidden_size)
        self.norm = RmsNorm(config, weights.under("per_layer_projection_norm"), self.width)

    def __call__(self, embedded: Rows) -> list[Rows]:
        projected = self.norm(self.projection(embedded) / math.sqrt(embedded.width))
        joined = (projected + embed_from_file(self.table) * math.sqrt(self.width)) / math.sqrt(2)
        return split(joined, *[self.width] * self.layers)


class Gemma4(gemma3.Gemma):
    def __init__(self, config: Config, weights: Weights, new_layer: LayerMaker) -> None:
        super().__init__(config, weights, new_layer)
        self.per_layer = LayerEmbeddings(config, weights.under("model")) if config.hidden_size_per_layer_input else None

    def stream(self, embedded: Rows) -> list[Rows]:
        embeddings = self.per_layer(embedded) if self.per_layer else [None] * len(self.layers)
        caches: Caches = {}
        stream = [embedded]
        for layer, embedding in zip(self.layers, embeddings, strict=True):
            assert isinstance(layer, Layer)
            stream.append(layer(stream[-1], caches, embedding))
        return stream


FAMILIES = [
    Family(
        "gemma4",
        Config,
        Layer,
        gemma4_gguf.GGUF,
        defaults=gemma3.DEFAULTS,
        aliases=["gemma4_unified"],
        decoder=Gemma4,
        fix_up=gemma4_gguf.fix_up,
        advice=gemma3.ADVICE,
    )
]
