"""Qwen3.5, dense and MoE: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.graph import Rows, sigmoid, split
from forerun.checkpoint import mtp
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.tensor import Tensor
from forerun.models import delta_net, moe, recurrent
from forerun.models.config import DecoderConfig
from forerun.models.delta_net import DeltaNetConfig, GatedDeltaNet
from forerun.models.family import Advice, Family
from forerun.models.layers import Attention, Mlp, RmsNorm, with_gains
from forerun.models.moe import ExpertConfig, Moe
from forerun.models.rope import partial_rotary_dim
from forerun.models.settings import Settings
from forerun.models.weights import Weights


class Config(DecoderConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("attn_output_gate", True)
        self.attention_bias = settings.flag("attention_bias")
        self.delta_net = DeltaNetConfig.parse(settings)
        self.experts: ExpertConfig | None = None

    def rotary_dim(self, settings: Settings) -> int:
        return partial_rotary_dim(settings, self.head_dim)

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        keys = super().gguf_settings(head_layers) | self.delta_net.gguf_settings(self, head_layers)
        # The three axes take turns. Text has the same position on all of them.
        sections = [len(range(axis, self.rope.dim // 2, 3)) for axis in range(3)]
        return keys | {"rope.dimension_sections": [*sections, 0]}

    def gguf_tensor(self, tensor: Tensor) -> Tensor:
        return self.delta_net.with_tiled_value_heads(tensor)


class MoeConfig(Config):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("mlp_only_layers", [])
        shared = settings.size("shared_expert_intermediate_size")
        self.experts = ExpertConfig.parse(
            settings, "num_experts", norm_topk_prob=True, shared_expert_intermediate_size=shared
        )


class GatedAttention(Attention):
    """Each head of q_proj gives a query, and a gate for that head's result."""

    def __init__(self, config: Config, weights: Weights) -> None:
        bias = config.attention_bias
        width = 2 * config.num_attention_heads * config.head_dim
        super().__init__(
            config, weights, config.rope, qkv_bias=bias, output_bias=bias, qk_norm=True, q_proj_width=width
        )

    def __call__(self, x: Rows) -> Rows:
        q, gate = split(self.q_proj(x), self.head_dim, self.head_dim)
        return self.o_proj(self.attend(q, self.k_proj(x), self.v_proj(x)) * sigmoid(gate))


class Layer:
    delta_net = GatedDeltaNet

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.mixer = (
            self.delta_net(config, config.delta_net, weights.under("linear_attn"))
            if index in config.delta_net.recurrent_layers
            else GatedAttention(config, weights.under("self_attn"))
        )
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        mlp = weights.under("mlp")
        self.mlp = Moe(config, config.experts, mlp) if config.experts else Mlp(config, mlp)

    def __call__(self, x: Rows) -> Rows:
        x = x + self.mixer(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def _norms(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Those that the original files store raw: as their gain minus 1."""
    names = (name for name in tensors if name.endswith("norm.weight") and ".linear_attn." not in name)
    return [tensors[name] for name in names if len(tensors[name].shape) == 1]


def _with_gains(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return tensors | with_gains(_norms(tensors))


def _looks_raw(norm: Tensor) -> bool:
    """Gains are positive, with few exceptions. Their size says nothing: a real head has one near 0.27."""
    return bool(np.mean(norm.floats() <= 0) > 0.25)


def _has_raw_norms(checkpoint: Checkpoint) -> bool:
    """MLX's conversion adds the 1, and moves the axes of the convolution in the same breath."""
    if checkpoint.is_only_a_head:
        return any(_looks_raw(norm) for norm in _norms(checkpoint.head.tensors) if ".enorm." in norm.name)
    if kernel := next((each for name, each in checkpoint.tensors.items() if name.endswith(".conv1d.weight")), None):
        return kernel.shape[-1:] != (1,)
    return not any(name.startswith("language_model.") for name in checkpoint.stored_names)


def _ollama_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its converter adds the 1 in the head's decoder layer, but not around it. Its loader also expects raw layers."""
    around = [norm for norm in _norms(tensors) if norm.name.endswith(tuple(mtp.SHARED_PARTS.values()))]
    inside = [norm for norm in _norms(tensors) if not norm.name.endswith(tuple(mtp.SHARED_PARTS.values()))]
    return tensors | with_gains(around + inside if any(map(_looks_raw, inside)) else around)


def fix_up(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is not None:
        if checkpoint.head.finding != "mtp.":
            return checkpoint
        return replace(checkpoint, head=replace(checkpoint.head, tensors=_ollama_head(checkpoint.head.tensors)))
    if _has_raw_norms(checkpoint):
        checkpoint = checkpoint.with_tensors(_with_gains)
    elif raw := next(filter(_looks_raw, _norms(checkpoint.head.tensors)), None):
        name = mtp.stored_name(raw.name, checkpoint.head.finding)
        reason = f"{name} is raw (a gain minus 1), among norms that were converted"
        checkpoint = replace(checkpoint, head=mtp.unusable_head(reason))
    return checkpoint.with_tensors(recurrent.from_folder)


def _read_moe_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    keys.take("norm_top_k_prob")  # it always normalises; Ollama wrote False where a config said nothing
    return delta_net.read_gguf(keys, config)


GGUF = GgufLayout(
    "qwen35",
    "qwen3_5",
    keys=delta_net.GGUF_KEYS,
    read=delta_net.read_gguf,
    tensor_names=delta_net.GGUF_NAMES | {"post_attention_norm": "post_attention_layernorm"},
    fused_parts=delta_net.fused_parts,
)
MOE_GGUF = replace(
    GGUF,
    architecture="qwen35moe",
    model_type="qwen3_5_moe",
    keys=delta_net.GGUF_KEYS | moe.GGUF_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    read=_read_moe_gguf,
)
_DENSE = Family(
    "qwen3_5",
    Config,
    Layer,
    GGUF,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
    fix_up=fix_up,
    # Of the card's sets, the one with no presence penalty, which would also bend a reply at temperature 0.
    advice=[Advice({"temperature": 0.6, "top_p": 0.95, "top_k": 20})],
)
FAMILIES = [_DENSE, replace(_DENSE, name="qwen3_5_moe", config=MoeConfig, gguf=MOE_GGUF)]
